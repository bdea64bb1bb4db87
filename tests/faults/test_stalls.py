"""Nothing waits for a stalled disk or a held lock. No test here is timed: the stall lasts until the call returns."""

import json
import sqlite3

import pytest
from disk import locked
from llama_server import serving, wait_until
from support import kvseq, letters, load, prefilled, python, run

import pykvseq

HANG = 120  # seconds after which a test counts as hung

PRELUDE = """
import os, sys, numpy as np, pykvseq
from disk import Disk
from pykvseq._native import ffi, lib
from support import letters, load, prefilled
disk, llm = Disk(os.environ["RULE"]), load(sys.argv[1], n_ctx=4096)
cache = pykvseq.attach(llm, reuse_edits=True)
handle, step = cache._session._handle, ffi.new("kvseq_step *")
"""


def in_child(program, model):
    return python(PRELUDE + program, model, timeout=HANG)


def four_prompts():
    return [letters(200) + "first", letters(200, 1), letters(200, 2), letters(200) + "last"]


def test_requests_do_not_wait_for_a_save_that_hangs(small, disk):
    program = f"""
with disk.hanging("sync", "/"):
    print([prefilled(llm, prompt) > 190 for prompt in {four_prompts()}])
"""
    assert in_child(program, small()).stdout == "[True, True, True, True]\n"
    assert run(small(), four_prompts()[3])["cached_tokens"] == 203  # the saves went on afterwards


def test_saves_that_pile_up_are_kept_as_far_as_memory_allows(model, disk):
    program = """
from support import PROSE
tokens = llm.tokenize(PROSE.encode())[:1000]
with disk.hanging("sync", "/"):
    for ending in range(1000, 1016):  # each is a state of 23 MB, and 256 MiB may wait
        next(llm.generate([*tokens, ending, 5]))
"""
    assert "earlier saves are still being written" in in_child(program, model).stderr
    assert len(pykvseq.Store().list()["entries"]) in (11, 12)  # one more if a save was running, and not waiting


def test_requests_do_not_wait_for_a_lock(small, store, caplog):
    llm = load(small())
    with pykvseq.attach(llm), locked(store):
        assert all(prefilled(llm, prompt) > 190 for prompt in four_prompts())
        assert "another process holds" not in caplog.text  # so the writer's patience has not run out yet
    assert run(small(), four_prompts()[3])["cached_tokens"] == 203


def test_the_command_ends_though_the_lock_is_held(small, store):
    run(small(), letters(100))
    with locked(store):  # one wait of a writer's full patience would take 30 seconds
        done = kvseq("run", "-m", small(), "-p", letters(200), "-n", 1, "--json", timeout=29)
        kvseq("chat", "-m", small(), "-n", 1, stdin=b"One\nTwo\n", timeout=29)
    assert (json.loads(done.stdout)["cached_tokens"], "another process holds" in done.stderr) == (100, True)


def test_requests_do_not_wait_for_a_locked_index(small, store, caplog):
    run(small(), letters(200))
    llm = load(small())
    with pykvseq.attach(llm):
        index = sqlite3.connect(store / "store" / "kvseq.index")
        index.execute("BEGIN EXCLUSIVE")
        assert prefilled(llm, letters(200)) == 200
        index.close()
    assert "slower to read than the prompt is to prefill" in caplog.text


@pytest.mark.parametrize("stall", ['disk.hanging("sync", "/")', 'locked(Path(os.environ["KVSEQ_DIR"]))'])
def test_a_flush_keeps_its_limit_and_closing_does_not_wait_again(small, disk, stall):
    program = f"""
from pathlib import Path
from disk import locked
with {stall}:
    prefilled(llm, letters(200))
    assert lib.kvseq_flush(handle, 0.1) == lib.KVSEQ_OK
    cache.close()
"""
    assert "another process holds" not in in_child(program, small()).stderr


@pytest.mark.parametrize("stall", ["lock", "sync"])
def test_sigterm_ends_the_server_whatever_holds_a_save(small, store, disk, stall):
    with serving(small()) as server, locked(store) if stall == "lock" else disk.hanging("sync", store):
        server.complete(letters(200))
        server.process.terminate()
        assert server.process.wait(29) == 0


@pytest.mark.parametrize("part", ["kvseq.index", ".rec"])
def test_a_read_that_hangs_is_a_miss(small, disk, part):
    run(small(), letters(200))
    program = f"""
with disk.hanging("read", "{part}"):
    print(prefilled(llm, letters(200)), prefilled(llm, letters(10, 1)), lib.kvseq_store_size(handle) >= 0)
cache.close()
llm.reset()
with pykvseq.attach(llm):
    print(prefilled(llm, letters(200)))
"""
    done = in_child(program, small())
    assert (done.stdout, "slower to read" in done.stderr) == ("200 6 True\n1\n", True)


def test_advancing_and_cancelling_do_not_wait_for_the_decoder(small, disk, store):
    run(small(), letters(600))
    program = """
tokens = np.array(llm.tokenize(letters(600).encode()), np.int32)
with disk.hanging("read", ".rec"):
    cache._session.begin(tokens, 0)
    assert lib.kvseq_advance(handle, 0, 0, 0.002, step) == lib.KVSEQ_OK
    print(step.is_restoring, lib.kvseq_begin(handle, 0, ffi.NULL, ffi.NULL, 0, 0))
"""
    assert in_child(program, small()).stdout == "1 0\n"


def test_reusing_an_edit_decodes_on_another_thread(model, text, disk):
    stored, edited = (f"It is {day}.\n{text(400)}" for day in ("Monday", "Friday"))
    run(model, stored)
    program = f"""
tokens = np.array(llm.tokenize({edited.encode()}), np.int32)
cache._session.begin(tokens, 0)
n_ready, _, stop = cache._session.advance(0)
llm.n_tokens = n_ready
type(llm).eval(llm, tokens[n_ready:stop].tolist())
with disk.hanging("read", ".rec"):
    lib.kvseq_advance(handle, 0, stop, 0.002, step)
    print(step.is_restoring, step.n_ready == stop)
print(cache._session.advance(stop).n_ready > 380)
"""
    assert in_child(program, model).stdout == "1 True\nTrue\n"


def test_a_cancelled_lookup_leaves_the_slot_what_it_held(model, text, disk):
    with serving(model, "-np", 1, "--cache-ram", 0) as server:
        server.complete(text(100))
        wait_until(lambda: pykvseq.Store().stats()["tokens"] == 100)
        with disk.hanging("read", ".rec"):
            server.stream(text(3000), 1).close()
            wait_until(lambda: "cancel task" in server.log)
            assert server.complete(text(110))["cache_n"] >= 100


def test_a_shared_store_gets_no_longer_than_a_prefill(small, store, tmp_path, disk):
    run(small(), letters(300, 1))  # which measures one
    with disk.hanging("open", "mount"):
        kvseq("warm", "-m", small(), "-p", letters(300), "--shared", tmp_path / "team", "--dir", tmp_path / "other")
        (tmp_path / "team").rename(tmp_path / "mount")
        flags = "--shared", tmp_path / "mount", "--shared-timeout", 10 * HANG
        assert run(small(), letters(300), *flags, timeout=HANG)["cached_tokens"] < 10
