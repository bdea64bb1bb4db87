"""Nothing waits for a stalled disk or a held lock. No test here is timed: the stall lasts until the call returns."""

import pytest
from disk import locked
from llama_server import serving, wait_until
from support.command import kvseq, restored, restored_and_warnings, run
from support.llama import load, prefilled
from support.marks import in_full
from support.processes import python
from support.store import open_index, stored_tokens
from support.texts import letters

import pykvseq

HUNG_SECONDS = 120
# A writer gives up on the lock after 30 seconds, so what ends sooner did not wait that out.
UNDER_THE_LOCK_TIMEOUT = 29

# Only a new process can have the interposer. This starts each such program.
PRELUDE = """
import os, pathlib, sys, numpy as np, pykvseq
from disk import Disk, locked
from pykvseq._native import ffi, lib
from support.llama import load, prefilled
from support.store import stored_tokens
from support.texts import PROSE, letters

disk = Disk(os.environ["RULE"])
store = pathlib.Path(os.environ["KVSEQ_DIR"])
llm = load(sys.argv[1], n_ctx=4096)
cache = pykvseq.attach(llm, reuse_edits=True)
handle = cache._session._handle
step = ffi.new("kvseq_step *")
"""

# The last one begins as the first does, so a cache that waited for the first one's save would reuse it.
FOUR_PROMPTS = [letters(200) + "first", letters(200, 1), letters(200, 2), letters(200) + "last"]


def in_child(program, model, *arguments):
    return python(PRELUDE + program, model, *arguments, timeout=HUNG_SECONDS)


def test_requests_do_not_wait_for_a_save_that_hangs(small, disk):
    program = """
with disk.hanging("sync", "/"):
    for prompt in sys.argv[2:]:
        assert prefilled(llm, prompt) > 190
    assert stored_tokens() == 0
"""
    in_child(program, small(), *FOUR_PROMPTS)
    assert restored(small(), FOUR_PROMPTS[-1]) == 203  # the saves went on afterwards


def test_saves_that_pile_up_are_kept_as_far_as_memory_allows(model, disk):
    program = """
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
        for prompt in FOUR_PROMPTS:
            assert prefilled(llm, prompt) > 190
        assert "another process holds" not in caplog.text  # so the writer has not timed out yet
        assert stored_tokens() == 0
    assert restored(small(), FOUR_PROMPTS[-1]) == 203


def test_the_command_ends_though_the_lock_is_held(small, store):
    run(small(), letters(100))
    with locked(store):
        n_restored, warnings = restored_and_warnings(small(), letters(200), timeout=UNDER_THE_LOCK_TIMEOUT)
        kvseq("chat", "-m", small(), "-n", 1, stdin=b"One\nTwo\n", timeout=UNDER_THE_LOCK_TIMEOUT)
    assert n_restored == 100
    assert "another process holds" in warnings


def test_requests_do_not_wait_for_a_locked_index(small, store, caplog):
    run(small(), letters(200))
    llm = load(small())
    with pykvseq.attach(llm), open_index(store) as index:
        index.execute("BEGIN EXCLUSIVE")
        assert prefilled(llm, letters(200)) == 200
    assert "slower to read than the prompt is to prefill" in caplog.text


@pytest.mark.parametrize("stall", ["lock", "sync"])
def test_a_flush_keeps_its_limit_and_closing_does_not_wait_again(small, disk, stall):
    program = """
with locked(store) if sys.argv[2] == "lock" else disk.hanging("sync", "/"):
    prefilled(llm, letters(200))
    assert lib.kvseq_flush(handle, 0.1) == lib.KVSEQ_OK
    cache.close()
    assert stored_tokens() == 0
"""
    assert "another process holds" not in in_child(program, small(), stall).stderr


def test_a_thread_that_is_left_behind_survives_closing_the_library(small, disk):
    """Python closes the library as it exits, which can be before a thread has ended.

    glibc keeps a library loaded anyway if it is the first in C++, or a thread has used the lossy codec's buffers. So
    llama_cpp is imported first, and the level is `lossless`.
    """
    program = """
import llama_cpp, os, sys, pykvseq
from disk import Disk
from llama_server import wait_until
from pykvseq._native import ffi, lib
from support.llama import load, prefilled
from support.texts import letters

llm = load(sys.argv[1])
cache = pykvseq.attach(llm, level="lossless")
cache.flush()
threads = lambda: set(os.listdir("/proc/self/task"))
earlier = threads()
with Disk(os.environ["RULE"]).hanging("sync", "/"):
    prefilled(llm, letters(200))
    lib.kvseq_flush(cache._session._handle, 0.5)
    cache.close()
    assert threads() - earlier
    ffi.dlclose(lib)
wait_until(lambda: not threads() - earlier)
"""
    python(program, small(), timeout=HUNG_SECONDS)


@pytest.mark.parametrize("stall", [*in_full("lock"), "sync"])
def test_sigterm_ends_the_server_whatever_holds_a_save(small, store, disk, stall):
    stalled = locked(store) if stall == "lock" else disk.hanging("sync", store)
    with serving(small()) as server, stalled:
        server.complete(letters(200))
        server.process.terminate()
        assert server.process.wait(UNDER_THE_LOCK_TIMEOUT) == 0
    assert stored_tokens() == 0


@pytest.mark.parametrize("part", ["kvseq.index", ".rec"])
def test_a_read_that_hangs_is_a_miss(small, disk, part):
    run(small(), letters(200))
    program = """
with disk.hanging("read", sys.argv[2]):
    assert prefilled(llm, letters(200)) == 200
    assert prefilled(llm, letters(10, 1)) == 6
    lib.kvseq_store_size(handle)  # which must return too
cache.close()
llm.reset()
with pykvseq.attach(llm):
    assert prefilled(llm, letters(200)) == 1
"""
    assert "slower to read" in in_child(program, small(), part).stderr


def test_advancing_and_cancelling_do_not_wait_for_the_decoder(small, disk):
    run(small(), letters(600))
    program = """
tokens = np.array(llm.tokenize(letters(600).encode()), np.int32)
with disk.hanging("read", ".rec"):
    cache._session.begin(tokens, 0)
    assert lib.kvseq_advance(handle, 0, 0, 0.002, step) == lib.KVSEQ_OK
    assert step.is_restoring
    assert lib.kvseq_begin(handle, 0, ffi.NULL, ffi.NULL, 0, 0) == lib.KVSEQ_OK  # an empty prompt cancels
"""
    in_child(program, small())


def test_reusing_an_edit_decodes_on_another_thread(model, text, disk):
    run(model, f"It is Monday.\n{text(400)}")
    program = """
tokens = np.array(llm.tokenize(sys.argv[2].encode()), np.int32)
cache._session.begin(tokens, 0)
first = cache._session.advance(0)
llm.n_tokens = first.n_ready
type(llm).eval(llm, tokens[first.n_ready : first.stop].tolist())  # the edit itself, without the cache's hook

with disk.hanging("read", ".rec"):
    lib.kvseq_advance(handle, 0, first.stop, 0.002, step)
    assert step.is_restoring
    assert step.n_ready == first.stop
assert cache._session.advance(first.stop).n_ready > 380
"""
    in_child(program, model, f"It is Friday.\n{text(400)}")


def test_a_cancelled_lookup_leaves_the_slot_what_it_held(model, text, disk):
    with serving(model, "-np", 1, "--cache-ram", 0) as server:
        server.complete(text(100))
        wait_until(lambda: stored_tokens() == 100)
        with disk.hanging("read", ".rec"):
            server.stream(text(3000), 1).close()
            wait_until(lambda: "cancel task" in server.log)
            assert server.complete(text(110))["cache_n"] >= 100


def test_a_shared_store_gets_no_longer_than_a_prefill(small, tmp_path, disk):
    run(small(), letters(300, 1))  # which measures how long a prefill takes
    mount = tmp_path / "mount"
    kvseq("warm", "-m", small(), "-p", letters(300), "--shared", mount, "--dir", tmp_path / "other")
    with disk.hanging("open", mount):
        flags = "--shared", mount, "--shared-timeout", 10 * HUNG_SECONDS
        assert restored(small(), letters(300), *flags, timeout=HUNG_SECONDS) < 10
