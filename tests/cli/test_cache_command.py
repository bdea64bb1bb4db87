"""`kvseq cache` and pykvseq.Store show what is stored, explain a miss, remove entries, and keep to the cap."""

import re
import stat

import pytest
from support.command import USAGE_ERROR, kvseq, refusal, report, restored, run
from support.llama import load, prefilled
from support.records import stored
from support.store import all_files, folder_size, record_files, stats
from support.texts import letters

import pykvseq

# SmolLM2-135M keeps K and V of 192 f16 values in each of 30 layers.
BYTES_PER_TOKEN = 2 * 192 * 2 * 30


def why(model, prompt, **options):
    return pykvseq.Store().why(model, prompt, **options)


@pytest.mark.usefixtures("no_raw_tier")
def test_stats_tell_sharing_from_coding(model, text):
    run(model, text(300))
    run(model, text(300))
    fork = run(model, text(200) + "☃" + text(50, 900))
    shown = report("cache", "stats")
    assert shown == stats() | {"max_bytes": shown["max_bytes"]}  # the default cap follows the disk's free space
    assert shown.items() >= {"entries": 2, "hits": 2, "misses": 1, "tokens_restored": 299 + 200}.items()
    assert shown["raw_bytes"] == BYTES_PER_TOKEN * (300 + fork["prompt_tokens"])
    assert shown["bytes_saved_by_sharing"] == BYTES_PER_TOKEN * 200
    assert 0.6 < shown["bytes_saved_by_coding"] / (BYTES_PER_TOKEN * shown["tokens"]) < 0.9
    assert shown["prefill_seconds_saved"] > 0
    assert re.search(r"bytes saved by sharing +4\.6 MB", kvseq("cache", "stats").stdout)


def test_why_shows_the_fork(tiny, text):
    model = tiny()
    monday = f"You are a helpful agent.\nToday is Monday 3 May.\n{text(40)}"
    tuesday = monday.replace("Monday 3", "Tuesday 4")
    assert report("cache", "why", "-m", model, "-p", tuesday)["reason"] == "empty"
    run(model, monday)

    miss = why(model, tuesday)
    assert miss["reason"] == "diverges"
    assert miss["fork"]["line"] == 2
    assert miss["fork"]["before"].endswith("Today is")
    assert miss["fork"]["stored"].startswith(" Monday")
    assert miss["fork"]["prompt"].startswith(" Tuesday")
    shown = kvseq("cache", "why", "-m", model, "-p", tuesday).stdout
    assert re.search(r"stored: .*Today is Monday.*\n.*prompt: .*Today is Tuesday", shown)

    assert why(model, monday)["reason"] == "hit"
    assert why(model, monday + "☃")["reason"] == "continues"
    assert why(model, monday, level="lossless")["reason"] == "level"
    assert "fork" not in why(model, tuesday, namespace="other")


def test_the_trie_gives_probabilities(any_model, text):
    for ending in (" one", " one", " one", " two"):
        run(any_model, text(40) + ending * 30, "--level", "replay")
    common = report("cache", "why", "-m", any_model, "-p", text(40) + "☃")
    assert common["probability"] == 1
    assert common["prefix_bits"] == 0
    rare = report("cache", "why", "-m", any_model, "-p", text(40) + " two" * 30)
    assert rare["probability"] < 0.5
    assert rare["prefix_bits"] > 1
    assert sum(entry["probability"] for entry in report("cache", "list")["entries"]) == pytest.approx(1)


def test_stored_text_cannot_drive_the_terminal(tiny):
    escapes = "A\x1b[2J\x9b1m\x07\u202e"
    run(tiny(), escapes)
    kvseq("chat", "-m", tiny(), "--name", escapes, "-n", 1, stdin=b"Hi\n")
    for command in (["list"], ["why", "-m", tiny(), "-p", "A."]):
        for flags in ([], ["--json"]):
            shown = kvseq("cache", *command, *flags).stdout
            assert r"\u001b[2J" in shown
            assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("level", ["high", "lossless"])
def test_remove_takes_the_tokens_off_the_disk_and_spares_what_is_shared(model, vocabulary, text, store, level):
    secret = " My password is swordfish, and my PIN is seven seven three."
    private = text(100) + secret
    public = text(100) + "☃ Nothing private here."
    run(model, private, "--level", level)
    run(model, public, "--level", level, n=0)
    before = run(model, public, "--level", level, n=10)

    def is_secret_on_disk():
        # A record packs these tokens in 16 bits each, with the high byte first.
        packed = b"".join(token.to_bytes(2, "big") for token in vocabulary.tokenize(secret.encode())[1:8])
        return any(packed in path.read_bytes() for path in all_files(store))

    assert is_secret_on_disk()
    assert report("cache", "remove", "-m", model, "-p", private) == {"removed": 1}
    assert not is_secret_on_disk()
    after = run(model, public, "--level", level, n=10)
    assert after["evaluated_tokens"] == 1
    assert after["text"] == before["text"]
    assert why(model, private)["stored_tokens"] == 100

    (entry,) = pykvseq.Store().list()["entries"]
    pykvseq.Store().remove(entry["id"])
    assert report("cache", "stats")["tokens"] == 0
    assert "no entry has" in refusal("cache", "remove", entry["id"])


@pytest.mark.usefixtures("no_raw_tier")
def test_the_cap_holds_and_a_pin_survives_it(any_model, text, store, monkeypatch):
    model = any_model
    pinned = text(100)
    warmed = kvseq("warm", "-m", model, "-p", pinned, "--pin")
    assert warmed.stdout == "100 tokens stored and pinned; 0 were already stored\n"
    entry_bytes = record_files(store)[-1].stat().st_size
    cap = 100_000 + 3 * entry_bytes  # the index, its room to grow, and a few entries
    monkeypatch.setenv("KVSEQ_MAX_SIZE", str(cap))
    n_to_overflow = cap // entry_bytes + 2
    llm = load(model)
    cache = pykvseq.attach(llm)

    def flood(start):
        for i in range(n_to_overflow):
            prefilled(llm, text(100, start + 200 * i))
            cache.flush()
            assert folder_size(store) <= cap

    flood(1000)
    assert why(model, pinned)["reason"] == "hit"
    assert why(model, text(100, 1000))["stored_tokens"] < 5
    assert sum(entry["pinned"] for entry in report("cache", "list")["entries"]) == 1

    pykvseq.Store().unpin(model=model, prompt=pinned)
    flood(4000)
    assert why(model, pinned)["stored_tokens"] < 5

    too_long = text(150 * n_to_overflow, 7000)
    assert "does not fit" in kvseq("warm", "-m", model, "-p", too_long, status=1).stderr
    assert folder_size(store) <= cap


@pytest.mark.parametrize("flags", [[], ["--deltas"]], ids=str)
@pytest.mark.usefixtures("no_raw_tier")
def test_prompts_used_once_never_displace_one_used_often(small, flags):
    deltas = "--deltas" in flags
    llm = load(small(), n_ctx=2048)
    system = letters(1100)

    def ask(prompt, max_size=None):
        with pykvseq.attach(llm, max_size=max_size, deltas=deltas) as cache:
            prefilled(llm, prompt)
        return cache.restored_tokens

    def n_stored(prompt):
        return why(small(), prompt, deltas=deltas)["stored_tokens"]

    for question in range(6):
        ask(f"{system}{question}?{letters(20, question)}")
    cap = int(1.5 * stats()["bytes"])
    near_duplicates = [f"{digit}{letters(650, 'json')}" for digit in range(10)]
    for prompt in near_duplicates:  # each could be the next one's delta reference
        ask(prompt, cap)
        assert n_stored(system) == 1100
    assert n_stored(near_duplicates[-1]) >= 256  # they displace one another, so the last has a chunk at least

    # A newcomer gets in once it has been asked for often enough, or at once with `warm`.
    newcomer = letters(1300, "new")
    n_misses = next(tries for tries in range(12) if ask(newcomer, cap) == 1299)
    assert n_misses > 2
    kvseq("warm", "-m", small(), "-p", letters(600, "asked for"), "--max-size", cap, *flags)


@pytest.mark.usefixtures("either_tier")
def test_verify_reports_and_repairs(any_model, text, store):
    run(any_model, text(300))
    assert report("cache", "verify")["repairs"] == []
    second_chunk = stored(store)[1].path
    content = bytearray(second_chunk.read_bytes())
    content[-1] ^= 0x55
    second_chunk.write_bytes(content)
    assert "checksum" in kvseq("cache", "verify").stdout
    assert pykvseq.Store().verify()["repairs"] == []
    assert restored(any_model, text(300)) == 256


def test_files_are_private_and_purge_removes_only_ours(small, store):
    run(small(), letters(30))
    kvseq("chat", "-m", small(), "--name", "a", "-n", 1, stdin=b"Hi\n")
    for path in [store, *store.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & (stat.S_IRWXG | stat.S_IRWXO) == 0, path

    (store / "notes.txt").write_text("mine")
    assert "whole cache" in refusal("cache", "purge", "-m", small(), status=USAGE_ERROR)
    assert pykvseq.Store().purge()["removed"] > 0
    assert {path.name for path in all_files(store)} == {"kvseq.index", "kvseq.lock", "notes.txt"}
    assert report("cache", "list") == {"entries": [], "conversations": []}


def test_looking_at_an_absent_store_creates_nothing(store):
    for action in ("stats", "list", "verify", "purge"):
        kvseq("cache", action)
    assert not store.exists()


@pytest.mark.parametrize(
    ("spelled", "size"),
    [("500M", 500e6), ("500MB", 500e6), ("1.5 GiB", 1.5 * 2**30), ("2g", 2e9), (" 64 kib ", 65536), ("123456", 123456)],
)
def test_sizes(spelled, size):
    assert report("cache", "stats", env={"KVSEQ_MAX_SIZE": spelled})["max_bytes"] == size
    assert report("cache", "stats", "--max-size", spelled, env={"KVSEQ_MAX_SIZE": "1"})["max_bytes"] == size


@pytest.mark.parametrize("spelled", ["0", "-5M", "1,5G", "G", "5X", "1e99", "1.2.3M"])
def test_what_is_no_size(spelled):
    line = refusal("cache", "stats", status=USAGE_ERROR, env={"KVSEQ_MAX_SIZE": spelled})
    assert f"KVSEQ_MAX_SIZE: '{spelled}' is not a size" in line


def test_a_cap_below_the_index_is_refused_with_the_least_that_works(small, store):
    warm = "warm", "-m", small(), "-p", "Hi", "--level", "replay"
    advice = "give at least 100 KiB"
    assert advice in refusal(*warm, "--max-size", "30k", status=USAGE_ERROR)
    assert advice in refusal(*warm, status=USAGE_ERROR, env={"KVSEQ_MAX_SIZE": "30k"})
    with pytest.raises(pykvseq.ArgumentError, match="100 KiB"):
        pykvseq.attach(load(small()), max_size=30_000)
    assert not store.exists()

    kvseq(*warm, "--max-size", "40 KiB", status=1)  # the index fits, and the entry does not
    assert report("cache", "stats")["bytes"] <= 40 * 1024
    kvseq(*warm, "--max-size", "100 KiB")
    assert report("cache", "stats")["bytes"] <= 100 * 1024
