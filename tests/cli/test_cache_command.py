"""`kvseq cache`, and pykvseq.Store, which does the same."""

import re
import stat

import pytest
from support import folder_size, kvseq, letters, load, prefilled, records, refusal, report, run

import pykvseq

HEADER = "You are a helpful agent.\nToday is {}.\n"


def test_stats_tell_sharing_from_coding(model, text):
    for prompt in (text(300), text(300), text(200) + "☃" + text(50, 900)):
        last = run(model, prompt)
    stats = report("cache", "stats")
    assert stats == pykvseq.Store().stats() | {"max_bytes": stats["max_bytes"]}
    assert (stats["entries"], stats["hits"], stats["misses"], stats["tokens_restored"]) == (2, 2, 1, 299 + 200)
    assert stats["raw_bytes"] == 23040 * (300 + last["prompt_tokens"])
    assert stats["bytes_saved_by_sharing"] == 23040 * 200
    assert 0.6 < stats["bytes_saved_by_coding"] / (23040 * stats["tokens"]) < 0.9
    assert stats["prefill_seconds_saved"] > 0
    assert re.search(r"bytes saved by sharing +4\.6 MB", kvseq("cache", "stats").stdout)


def test_why_shows_the_fork(model, text):
    stored, asked = (HEADER.format(day) + text(40) for day in ("Monday 3 May", "Tuesday 4 May"))
    assert report("cache", "why", "-m", model, "-p", asked)["reason"] == "empty"
    run(model, stored)
    why = pykvseq.Store().why(model, asked)
    assert (why["reason"], why["fork"]["line"], why["fork"]["before"][-8:]) == ("diverges", 2, "Today is")
    assert (why["fork"]["stored"][:7], why["fork"]["prompt"][:8]) == (" Monday", " Tuesday")
    assert re.search(
        r"stored: .*Today is Monday.*\n.*prompt: .*Today is Tuesday",
        kvseq("cache", "why", "-m", model, "-p", asked).stdout,
    )
    assert pykvseq.Store().why(model, stored)["reason"] == "hit"
    assert pykvseq.Store().why(model, stored + "☃")["reason"] == "continues"
    assert pykvseq.Store().why(model, stored, level="lossless")["reason"] == "level"
    assert "fork" not in pykvseq.Store().why(model, asked, namespace="other")


def test_stored_text_cannot_drive_the_terminal(model):
    hostile = "A\x1b[2J\x9b1m\x07\u202e"
    run(model, hostile)
    kvseq("chat", "-m", model, "--name", hostile, "-n", 1, stdin=b"Hi\n")
    for command in (["list"], ["why", "-m", model, "-p", "A."]):
        for flags in ([], ["--json"]):
            shown = kvseq("cache", *command, *flags).stdout
            assert r"\u001b[2J" in shown
            assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("level", ["high", "lossless"])
def test_remove_takes_the_tokens_off_the_disk_and_spares_what_is_shared(model, vocabulary, text, store, level):
    secret = " My password is swordfish, and my PIN is seven seven three."
    private, other = text(100) + secret, text(100) + "☃ Nothing private here."
    run(model, private, "--level", level)
    before = run(model, other, "--level", level, n=0), run(model, other, "--level", level, n=10)

    def on_disk():  # records pack 16-bit tokens big-endian
        needle = b"".join(token.to_bytes(2, "big") for token in vocabulary.tokenize(secret.encode())[1:8])
        return any(needle in path.read_bytes() for path in store.rglob("*") if path.is_file())

    assert on_disk()
    assert report("cache", "remove", "-m", model, "-p", private) == {"removed": 1}
    assert not on_disk()
    after = run(model, other, "--level", level, n=10)
    assert (after["evaluated_tokens"], after["text"]) == (1, before[1]["text"])
    assert pykvseq.Store().why(model, private)["stored_tokens"] == 100

    (entry,) = pykvseq.Store().list()["entries"]
    pykvseq.Store().remove(entry["id"])
    assert report("cache", "stats")["tokens"] == 0
    assert "no entry has" in refusal("cache", "remove", entry["id"])


def test_the_cap_holds_and_a_pin_survives_it(model, text, store, monkeypatch):
    monkeypatch.setenv("KVSEQ_MAX_SIZE", "2M")
    assert (
        kvseq("warm", "-m", model, "-p", text(100), "--pin").stdout == "100 tokens stored and pinned; 0 were already\n"
    )
    llm = load(model)
    cache = pykvseq.attach(llm)

    def flood(start):
        for i in range(5):
            prefilled(llm, text(100, start + 200 * i))
            cache.flush()
            assert folder_size(store) <= 2_000_000

    flood(1000)
    assert pykvseq.Store().why(model, text(100))["reason"] == "hit"
    assert pykvseq.Store().why(model, text(100, 1000))["stored_tokens"] < 5
    assert sum(entry["pinned"] for entry in report("cache", "list")["entries"]) == 1
    pykvseq.Store().unpin(model=model, prompt=text(100))
    flood(3000)
    assert pykvseq.Store().why(model, text(100))["stored_tokens"] < 5

    done = kvseq("warm", "-m", model, "-p", text(600, 5000), status=1)
    assert "does not fit" in done.stderr
    assert folder_size(store) <= 2_000_000


@pytest.mark.parametrize("flags", [[], ["--deltas"]], ids=str)
def test_prompts_used_once_never_displace_one_used_often(small, flags):
    llm, system, deltas = load(small(), n_ctx=2048), letters(1100), {"deltas": True} if flags else {}

    def ask(prompt, **options):
        with pykvseq.attach(llm, **options, **deltas) as cache:
            prefilled(llm, prompt)
        return cache.restored_tokens

    def stored(prompt):
        return pykvseq.Store().why(small(), prompt, **deltas)["stored_tokens"]

    for question in range(6):
        ask(f"{system}{question}?{letters(20, question)}")
    cap = int(1.5 * pykvseq.Store().stats()["bytes"])
    for digit in range(10):  # near-duplicates, each of which could be the next one's base
        ask(f"{digit}{letters(650, 'json')}", max_size=cap)
        assert stored(system) == 1100
    assert stored(f"9{letters(650, 'json')}") > 256  # they displace one another

    newcomer = letters(1300, "new")
    assert next(tries for tries in range(12) if ask(newcomer, max_size=cap) == 1299) > 2
    kvseq("warm", "-m", small(), "-p", letters(600, "asked for"), "--max-size", cap, *flags)


def test_verify_reports_and_repairs(model, text, store):
    run(model, text(300))
    assert report("cache", "verify")["repairs"] == []
    second = records(store)[-2]
    second.write_bytes(second.read_bytes()[:-1] + b"\x55")
    assert "checksum" in kvseq("cache", "verify").stdout
    assert pykvseq.Store().verify()["repairs"] == []
    assert run(model, text(300))["cached_tokens"] == 256


def test_files_are_private_and_purge_removes_only_ours(model, text, store):
    run(model, text(30))
    kvseq("chat", "-m", model, "--name", "a", "-n", 1, stdin=b"Hi\n")
    for path in [store, *store.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    (store / "notes.txt").write_text("mine")
    assert "whole cache" in refusal("cache", "purge", "-m", model, status=2)
    assert pykvseq.Store().purge()["removed"] > 0
    assert sorted(path.name for path in store.rglob("*") if path.is_file()) == [
        "kvseq.index",
        "kvseq.lock",
        "notes.txt",
    ]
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


def test_a_cap_below_the_index_is_refused_with_the_least_that_works(small, store):
    warm = "warm", "-m", small(), "-p", "Hi", "--level", "replay"
    assert "the least that works is 100 KiB" in refusal(*warm, "--max-size", "30k", status=2)
    assert "the least that works is 100 KiB" in refusal(*warm, status=2, env={"KVSEQ_MAX_SIZE": "30k"})
    with pytest.raises(pykvseq.ArgumentError, match="100 KiB"):
        pykvseq.attach(load(small()), max_size=30_000)
    assert not store.exists()
    kvseq(*warm, "--max-size", "40 KiB", status=1)
    assert report("cache", "stats")["bytes"] <= 40 * 1024
    kvseq(*warm, "--max-size", "100 KiB")
    assert report("cache", "stats")["bytes"] <= 100 * 1024


@pytest.mark.parametrize("spelled", ["0", "-5M", "1,5G", "G", "5X", "1e99", "1.2.3M"])
def test_what_is_no_size(spelled):
    assert f"KVSEQ_MAX_SIZE: '{spelled}' is not a size" in refusal(
        "cache", "stats", status=2, env={"KVSEQ_MAX_SIZE": spelled}
    )
