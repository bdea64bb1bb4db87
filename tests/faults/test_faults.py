"""Missing, unreadable, unsupported and damaged are four outcomes, and only the last removes anything."""

import contextlib
import errno
import json
import os
import shutil
import sqlite3

import pytest
import xxhash
from llama_server import serving
from stored_records import Record, contents, stored
from support import kvseq, letters, load, prefilled, python, refusal, report, run

import pykvseq


def cached(model, prompt, *flags):
    """Return the tokens restored, and the warnings."""
    done = kvseq("run", "-m", model, "-p", prompt, "-n", 1, "--json", *flags)
    return json.loads(done.stdout)["cached_tokens"], done.stderr


def pins():
    return sum(entry["pinned"] for entry in report("cache", "list")["entries"])


@pytest.fixture(scope="module")
def small_profile(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return report("calibrate", "-m", small(), "-c", 512, "--tokens", 2048, "--dir", folder)["profile"]


@pytest.fixture
def files(small, small_profile, store):
    """Store and pin 600 tokens with a profile, and return a file of each kind that they need."""
    (store / "profiles").mkdir(parents=True)
    shutil.copy(small_profile, store / "profiles")
    kvseq("warm", "-m", small(), "-p", letters(600), "--pin")
    return {
        "chunk": stored(store)[0].path,
        "root": stored(store, Record.ROOT)[0].path,
        "profile": next(store.glob("profiles/*")),
        "index": store / "store" / "kvseq.index",
    }


@pytest.mark.parametrize(
    ("victim", "call", "error"),
    [
        *(("chunk", "open", error) for error in (errno.EACCES, errno.EMFILE, errno.ENOMEM)),
        *((victim, "read", errno.EIO) for victim in ("chunk", "root", "profile")),
        ("index", "read-far", errno.EIO),  # past the first page, where SQLite calls it corruption
        *((victim, "open", errno.EACCES) for victim in ("root", "profile")),
    ],
)
def test_what_cannot_be_read_is_a_miss_and_stays(small, files, disk, store, victim, call, error):
    before = contents(store)
    with disk.failing(call, error, files[victim].name):
        restored, warnings = cached(small(), letters(50))
        assert (restored, os.strerror(error) in warnings) == (0, True)
        if victim != "index":
            verdict = report("cache", "verify")
            assert (verdict["repairs"], os.strerror(error) in verdict["skipped"][0]) == ([], True)
            kvseq("cache", "list")
    assert contents(store) == before
    assert (pins(), report("cache", "stats")["misses"]) == (1, 1 if victim == "index" else 2)
    assert cached(small(), letters(600)) == (599, "")


def test_an_index_that_is_rebuilt_meanwhile_loses_nothing(small, files, disk, store):
    before = contents(store)
    files["index"].unlink()
    with disk.failing("open", errno.EIO, files["chunk"].name):
        assert report("cache", "verify")["skipped"] != []
    assert contents(store) == before
    kvseq("warm", "-m", small(), "-p", "Hi")  # the next writer looks again
    assert (cached(small(), letters(600)), pins()) == ((599, ""), 1)


def test_a_missing_profile_may_come_back(small, files, tmp_path):
    moved = shutil.move(files["profile"], tmp_path)
    restored, warnings = cached(small(), letters(50))
    assert (restored, "is missing" in warnings) == (0, True)
    assert report("cache", "verify")["repairs"] == []
    assert cached(small(), letters(50))[0] == 49  # stored again, without one
    shutil.move(moved, files["profile"])
    assert (cached(small(), letters(600)), pins()) == ((599, ""), 1)


def test_a_conversation_that_cannot_be_read_is_not_replaced(small, disk, store):
    words = "chat", "-m", small(), "--name", "diary", "-n", 1
    kvseq(*words, stdin=b"One\nTwo\n")
    with disk.failing("open", errno.EACCES, stored(store, Record.CONVERSATION)[0].path.name):
        assert "cannot resume 'diary'" in refusal(*words, stdin=b"Three\n")
    assert report("cache", "list")["conversations"][0]["messages"] == 4


def cut_last_byte(payload):
    return payload[:-1]


def blank_last_stream(payload):
    return payload[:-40] + bytes(40)


@pytest.mark.parametrize("finder", ["verify", "run"])
@pytest.mark.parametrize(("level", "damage"), [("lossless", cut_last_byte), ("high", blank_last_stream)])
def test_a_chunk_that_does_not_decode_goes_alone(small, store, finder, level, damage):
    prompts = [letters(100) + digit + letters(63, digit) for digit in "12345"]
    for prompt in prompts[:4]:
        kvseq("warm", "-m", small(), "-p", prompt, "--level", level, *["--pin"] * (prompt == prompts[0]))
    others = contents(store)
    kvseq("warm", "-m", small(), "-p", prompts[4], "--level", level)
    (fifth,) = (record for record in stored(store) if record.path not in others)
    fifth.payload = damage(fifth.payload)
    fifth.write()

    if finder == "verify":
        (repair,) = report("cache", "verify")["repairs"]
        assert f"removed record {fifth.path.stem} and the 0 that needed it" in repair
    assert [cached(small(), prompts[4], "--level", level)[0] for _ in range(2)] == [100, 159]
    assert others.items() <= contents(store).items()
    assert (report("cache", "verify")["repairs"], pins()) == ([], 1)


def test_a_checkpoint_that_does_not_decode_goes_alone(small, store):
    model = small("lfm2")
    run(model, letters(100))
    run(model, letters(200))
    damaged = next(record for record in stored(store, Record.CHECKPOINT) if record.begin == 199)
    damaged.payload = cut_last_byte(damaged.payload)
    damaged.write()
    assert [cached(model, letters(200))[0] for _ in range(2)] == [100, 199]


@pytest.mark.parametrize("family", ["lfm2", "gemma3"])
def test_a_restore_that_fails_midway_leaves_the_slot_what_it_held(small, store, disk, family):
    def ask(server, count):
        request = {"prompt": letters(count), "n_predict": 1, "n_probs": 1, "grammar": "root ::= [a-z]+"}
        reply = server.http.post("/completion", json=request).json()
        return reply["timings"]["cache_n"], reply["completion_probabilities"][0]["top_logprobs"][0]["logprob"]

    flags = "-c", 8192, "-np", 1, "--kvseq-level", "lossless"
    with serving(small(family), *flags) as server:
        _, expected = ask(server, 4500)
    with disk.failing("read-far", errno.EIO, stored(store)[-2].path.name), serving(small(family), *flags) as server:
        ask(server, 100)
        assert ask(server, 4500) == (100, pytest.approx(expected, abs=0.01))


def raise_record(files):
    record = Record(files["chunk"])
    record.version = 2
    record.write()
    return "record version 2"


def raise_root(files):
    return raise_record({"chunk": files["root"]})


def raise_method(files):
    record = Record(files["chunk"])
    record.payload = b"\x03" + record.payload[1:]
    record.write()
    return "coding method 3"


def raise_profile(files):
    key = b"kvseq.version\x04\0\0\0"
    body = files["profile"].read_bytes()[:-32].replace(key + b"\x01", key + b"\x02")
    files["profile"].write_bytes(body + xxhash.xxh3_128_digest(body) + bytes(16))
    return "profile version 2"


@pytest.mark.parametrize("raise_one", [raise_record, raise_root, raise_method, raise_profile])
def test_a_newer_format_is_a_miss_and_stays(small, files, store, raise_one):
    name = raise_one(files)
    before = contents(store)
    restored, warnings = cached(small(), letters(600))
    assert (restored, name in warnings) == (0, True)
    assert cached(small(), letters(600))[0] == 599  # this version has stored its own beside it
    for _ in ("with the index", "and with one that is rebuilt"):
        verdict = report("cache", "verify")
        assert name in verdict["skipped"][0]
        assert before.items() <= contents(store).items()
        files["index"].unlink()
    kvseq("cache", "purge")
    assert list(contents(store)) == [files["profile"]]


def test_a_newer_index_is_left_alone(small, files, store):
    def set_version(number):
        with contextlib.closing(sqlite3.connect(files["index"])) as index:
            index.execute(f"PRAGMA user_version = {number}")

    def everything():
        return {path: path.read_bytes() for path in (store / "store").iterdir()}

    set_version(2)
    before = everything()
    restored, warnings = cached(small(), letters(600))
    assert (restored, "index version 2" in warnings) == (0, True)
    assert "index version 2" in report("cache", "verify")["skipped"][0]
    assert "index version 2" in refusal("cache", "stats")
    assert everything() == before
    set_version(1)
    assert (cached(small(), letters(600)), report("cache", "stats")["misses"]) == ((599, ""), 1)


@pytest.fixture
def twelve(small):
    prompts, llm = [letters(300, seed) for seed in range(12)], load(small())
    with pykvseq.attach(llm, level="lossless") as cache:
        for prompt in prompts:
            prefilled(llm, prompt)
            cache.flush()
    return prompts


@pytest.mark.parametrize("free", [0, 1_200_000])
def test_a_full_disk_stores_nothing_and_evicts_nothing(small, twelve, disk, free):
    with disk.with_free(free):
        for seed in range(100, 103):
            assert "the disk is full" in cached(small(), letters(300, seed), "--level", "lossless")[1]
        assert cached(small(), twelve[0], "--level", "lossless")[0] == 299
    assert all(pykvseq.Store().why(small(), prompt)["reason"] == "hit" for prompt in twelve)


def test_the_default_cap_does_not_shrink_with_the_store(small, twelve, disk):
    size = report("cache", "stats")["bytes"]
    with disk.with_free(2.1 * size):  # a quarter of the room is now less than the store holds
        for seed in range(100, 106):
            assert [cached(small(), letters(300, seed), "--level", "lossless")[0] > 5 for _ in "12"] == [False, True]
        stats = report("cache", "stats")
    assert 0.85 * size < stats["bytes"] <= stats["max_bytes"] == pytest.approx(size, rel=0.01)


# A reader of SQLite's starts while a pin waits for its last sync. Another process then tries to lock the index.
READS_DURING_A_PIN = """
import os, sqlite3, subprocess, sys, threading, pykvseq
from disk import Disk
from llama_server import wait_until
path, store = os.environ["KVSEQ_DIR"] + "/store/kvseq.index", pykvseq.Store()
pin = threading.Thread(target=store.pin, args=[store.list()["entries"][0]["id"]])
with Disk(os.environ["RULE"]).hanging("sync", "kvseq.index"):
    pin.start()
    wait_until(lambda: store.list()["entries"][0]["pinned"])
    reader = sqlite3.connect(path)
    reader.executescript("BEGIN; SELECT count(*) FROM records")
pin.join()
write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN EXCLUSIVE')"
print(subprocess.run([sys.executable, "-c", write, path], capture_output=True, text=True).stderr)
"""


def test_a_writer_does_not_drop_a_readers_lock(small, disk):
    run(small(), letters(50))
    assert "database is locked" in python(READS_DURING_A_PIN).stdout
