"""Missing, unreadable, unsupported and damaged are four outcomes, and only the last removes anything."""

import errno
import os
import shutil

import pytest
import xxhash
from llama_server import serving
from support.command import LOSSLESS, kvseq, refusal, report, restored, restored_and_warnings, run
from support.llama import load, prefilled
from support.processes import python
from support.records import Record, stored
from support.server import LOSSLESS_SERVER, ONLY_LETTERS, post
from support.store import all_files, contents, index_file, open_index
from support.texts import letters

import pykvseq

PINNED = letters(600)


def n_pinned():
    return sum(entry["pinned"] for entry in report("cache", "list")["entries"])


def check_pinned_prompt_hits(model):
    assert restored_and_warnings(model, PINNED) == (599, "")
    assert n_pinned() == 1


@pytest.fixture
def files(small, small_profile, store, no_raw_tier):
    """Store and pin PINNED with a profile, and return a file of each kind that it needs."""
    kvseq("warm", "-m", small(), "-p", PINNED, "--pin")
    return {
        "chunk": stored(store)[0].path,
        "root": stored(store, Record.ROOT)[0].path,
        "profile": small_profile,
        "index": index_file(store),
    }


@pytest.mark.parametrize(
    ("victim", "call", "error"),
    [
        ("chunk", "open", errno.EACCES),
        ("chunk", "open", errno.EMFILE),
        ("chunk", "open", errno.ENOMEM),
        ("chunk", "read", errno.EIO),
        ("root", "open", errno.EACCES),
        ("root", "read", errno.EIO),
        ("profile", "open", errno.EACCES),
        ("profile", "read", errno.EIO),
        ("index", "read-far", errno.EIO),  # past the first page, where SQLite calls it corruption
    ],
)
def test_what_cannot_be_read_is_a_miss_and_stays(small, files, disk, store, victim, call, error):
    before = contents(store)
    with disk.failing(call, error, files[victim].name):
        n_restored, warnings = restored_and_warnings(small(), letters(50))
        assert n_restored == 0
        assert os.strerror(error) in warnings
        if victim != "index":
            verdict = report("cache", "verify")
            assert verdict["repairs"] == []
            assert os.strerror(error) in verdict["skipped"][0]
            kvseq("cache", "list")
    assert contents(store) == before
    # Storing the prompt was one miss. The second is counted in the index, if that could be read.
    assert report("cache", "stats")["misses"] == (1 if victim == "index" else 2)
    check_pinned_prompt_hits(small())


def test_an_index_that_is_rebuilt_meanwhile_loses_nothing(small, files, disk, store):
    before = contents(store)
    files["index"].unlink()
    with disk.failing("open", errno.EIO, files["chunk"].name):
        assert report("cache", "verify")["skipped"] != []
    assert contents(store) == before
    kvseq("warm", "-m", small(), "-p", "Hi")  # the next writer looks again
    check_pinned_prompt_hits(small())


def test_a_missing_profile_may_come_back(small, files, tmp_path):
    moved = shutil.move(files["profile"], tmp_path)
    n_restored, warnings = restored_and_warnings(small(), letters(50))
    assert n_restored == 0
    assert "is missing" in warnings
    assert report("cache", "verify")["repairs"] == []
    assert restored(small(), letters(50)) == 49  # it was stored again, without a profile
    shutil.move(moved, files["profile"])
    check_pinned_prompt_hits(small())


def test_a_conversation_that_cannot_be_read_is_not_replaced(small, disk, store):
    words = "chat", "-m", small(), "--name", "diary", "-n", 1
    kvseq(*words, stdin=b"One\nTwo\n")
    (conversation,) = stored(store, Record.CONVERSATION)
    with disk.failing("open", errno.EACCES, conversation.path.name):
        assert "cannot resume 'diary'" in refusal(*words, stdin=b"Three\n")
    assert report("cache", "list")["conversations"][0]["messages"] == 4


def cut_last_byte(payload):
    return payload[:-1]


def blank_last_stream(payload):
    return payload[:-40] + bytes(40)


@pytest.mark.parametrize("finder", ["verify", "run"])
@pytest.mark.parametrize(("level", "damage"), [("lossless", cut_last_byte), ("high", blank_last_stream)])
@pytest.mark.usefixtures("no_raw_tier")
def test_a_chunk_that_does_not_decode_goes_alone(small, store, finder, level, damage):
    pinned, *siblings, victim = [letters(100) + digit + letters(63, digit) for digit in "12345"]
    warm = "warm", "-m", small(), "--level", level, "-p"
    kvseq(*warm, pinned, "--pin")
    for prompt in siblings:
        kvseq(*warm, prompt)
    others = contents(store)
    kvseq(*warm, victim)
    (chunk,) = (record for record in stored(store) if record.path not in others)
    chunk.payload = damage(chunk.payload)
    chunk.write()

    if finder == "verify":
        (repair,) = report("cache", "verify")["repairs"]
        assert f"removed record {chunk.path.stem} and the 0 that needed it" in repair
    assert restored(small(), victim, "--level", level) == 100
    assert restored(small(), victim, "--level", level) == 159
    assert others.items() <= contents(store).items()
    assert report("cache", "verify")["repairs"] == []
    assert n_pinned() == 1


def test_a_checkpoint_that_does_not_decode_goes_alone(small, store):
    model = small("lfm2")
    run(model, letters(100))
    run(model, letters(200))
    checkpoint = next(record for record in stored(store, Record.CHECKPOINT) if record.begin == 199)
    checkpoint.payload = cut_last_byte(checkpoint.payload)
    checkpoint.write()
    assert restored(model, letters(200)) == 100
    assert restored(model, letters(200)) == 199


@pytest.mark.parametrize("family", ["lfm2", "gemma3"])
def test_a_restore_that_fails_midway_leaves_the_slot_what_it_held(small, store, disk, family):
    def ask(server, count):
        """Return how many tokens were reused, and the log probability of the likeliest next one."""
        request = {"prompt": letters(count), "n_predict": 1, "n_probs": 1, "grammar": ONLY_LETTERS}
        reply = post(server, "/completion", request)
        return reply["timings"]["cache_n"], reply["completion_probabilities"][0]["top_logprobs"][0]["logprob"]

    # The server restores 4,096 tokens at a time, so it has written some by the time that it fails.
    flags = "-c", 8192, "-np", 1, *LOSSLESS_SERVER
    with serving(small(family), *flags) as server:
        _, expected = ask(server, 4500)
    late_chunk = stored(store)[-2]
    with disk.failing("read-far", errno.EIO, late_chunk.path.name), serving(small(family), *flags) as server:
        ask(server, 100)
        n_reused, logprob = ask(server, 4500)
    assert n_reused == 100
    assert logprob == pytest.approx(expected, abs=0.01)


# Each of these makes one file look like a later release's, and returns the words that name what is unsupported.


def newer_chunk(files):
    record = Record(files["chunk"])
    record.version = 2
    record.write()
    return "record version 2"


def newer_root(files):
    return newer_chunk({"chunk": files["root"]})


def newer_method(files):
    record = Record(files["chunk"])
    record.payload = b"\x04" + record.payload[1:]
    record.write()
    return "coding method 4"


def newer_profile(files):
    key_and_type = b"kvseq.version\x04\0\0\0"
    body = files["profile"].read_bytes()[:-32].replace(key_and_type + b"\x02", key_and_type + b"\x03")
    files["profile"].write_bytes(body + xxhash.xxh3_128_digest(body) + bytes(16))  # a profile ends with its id
    return "profile version 3"


@pytest.mark.parametrize("make_newer", [newer_chunk, newer_root, newer_method, newer_profile])
def test_a_newer_format_is_a_miss_and_stays(small, files, store, make_newer):
    unsupported = make_newer(files)
    before = contents(store)
    n_restored, warnings = restored_and_warnings(small(), PINNED)
    assert n_restored == 0
    assert unsupported in warnings
    assert restored(small(), PINNED) == 599  # this version has stored its own beside it

    def check_verify_leaves_it():
        assert unsupported in report("cache", "verify")["skipped"][0]
        assert before.items() <= contents(store).items()

    check_verify_leaves_it()
    files["index"].unlink()
    check_verify_leaves_it()
    files["index"].unlink()
    kvseq("cache", "purge")
    assert list(contents(store)) == [files["profile"]]


def test_a_newer_index_is_left_alone(small, files, store):
    def set_version(number):
        with open_index(store) as index:
            index.execute(f"PRAGMA user_version = {number}")

    def everything():
        return {path: path.read_bytes() for path in all_files(store / "store")}

    set_version(2)
    before = everything()
    n_restored, warnings = restored_and_warnings(small(), PINNED)
    assert n_restored == 0
    assert "index version 2" in warnings
    assert "index version 2" in report("cache", "verify")["skipped"][0]
    assert "index version 2" in refusal("cache", "stats")
    assert everything() == before

    set_version(1)
    check_pinned_prompt_hits(small())
    assert report("cache", "stats")["misses"] == 1


@pytest.fixture
def stored_prompts(small):
    """Twelve prompts that are in the cache, losslessly."""
    prompts = [letters(300, seed) for seed in range(12)]
    llm = load(small())
    with pykvseq.attach(llm, level="lossless") as cache:
        for prompt in prompts:
            prefilled(llm, prompt)
            cache.flush()
    return prompts


@pytest.mark.parametrize("free", [0, 1_200_000])
def test_a_full_disk_stores_nothing_and_evicts_nothing(small, stored_prompts, disk, free):
    with disk.with_free(free):
        for seed in range(100, 103):
            _, warnings = restored_and_warnings(small(), letters(300, seed), *LOSSLESS)
            assert "the disk is full" in warnings
        assert restored(small(), stored_prompts[0], *LOSSLESS) == 299
    assert len(report("cache", "list")["entries"]) == len(stored_prompts)
    for prompt in stored_prompts:
        assert pykvseq.Store().why(small(), prompt)["reason"] == "hit"


def test_the_default_cap_does_not_shrink_with_the_store(small, stored_prompts, disk):
    size = report("cache", "stats")["bytes"]
    with disk.with_free(2.1 * size):  # a quarter of the room is now less than the store holds
        for seed in range(100, 106):
            assert restored(small(), letters(300, seed), *LOSSLESS) <= 5  # the opening that all prompts have
            assert restored(small(), letters(300, seed), *LOSSLESS) == 299
        stats = report("cache", "stats")
    assert 0.85 * size < stats["bytes"] <= stats["max_bytes"] == pytest.approx(size, rel=0.01)


# Closing any descriptor of a file drops all of the process's POSIX locks on it, SQLite's too. So here a reader starts
# while a pin waits for its last sync, and once the pin has closed the index, another process tries to lock it.
READS_DURING_A_PIN = """
import os, sqlite3, subprocess, sys, threading, pykvseq
from disk import Disk
from llama_server import wait_until

index = os.environ["KVSEQ_DIR"] + "/store/2/kvseq.index"
store = pykvseq.Store()
pin = threading.Thread(target=store.pin, args=[store.list()["entries"][0]["id"]])
with Disk(os.environ["RULE"]).hanging("sync", "kvseq.index"):
    pin.start()
    wait_until(lambda: store.list()["entries"][0]["pinned"])
    reader = sqlite3.connect(index)
    reader.executescript("BEGIN; SELECT count(*) FROM records")
    assert pin.is_alive()
pin.join()
lock = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN EXCLUSIVE')"
print(subprocess.run([sys.executable, "-c", lock, index], capture_output=True, text=True).stderr)
"""


def test_a_writer_does_not_drop_a_readers_lock(small, disk):
    run(small(), letters(50))
    assert "database is locked" in python(READS_DURING_A_PIN).stdout
