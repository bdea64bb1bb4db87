"""The program that test_fault_sweep.py runs, with fault_sweep.c preloaded.

It runs an operation on a store once, to list its file calls. A case is then one of those calls and one fault: the
operation runs again on a fresh copy of the store, that call meets that fault, and the answer and the store are checked.
"""

import collections
import contextlib
import ctypes
import errno
import functools
import json
import logging
import os
import random
import re
import shutil
import signal
import sqlite3
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.llama import load, sequence_buffer
from support.records import stored
from support.store import (
    all_files,
    change_marker,
    contents,
    folder_size,
    index_file,
    install_profile,
    open_index,
    record_files,
)
from support.texts import letters

import pykvseq
from pykvseq._llama_session import open_session

# A fault is a number, as sweep_arm in fault_sweep.c takes it.
KILL = 0
# A record is read again before it is removed, so only an error that lasts shows what is made of that second read.
LASTING_EIO = -errno.EIO
FAULT_NAMES = {
    errno.EIO: "EIO",
    errno.EACCES: "EACCES",
    errno.EMFILE: "EMFILE",
    errno.ENOMEM: "ENOMEM",
    errno.ENOSPC: "ENOSPC",
    KILL: "SIGKILL",
    LASTING_EIO: "lasting EIO",
}
NO_CALL = -1

# With a profile, a prompt whose last chunk has fewer tokens than this may evaluate some stored ones again.
N_LAST_TOKENS = 32
# The first has two chunks and is pinned, the second forks from it, and the third stands apart.
STORED_PROMPTS = letters(256 + N_LAST_TOKENS), letters(40) + "1" * N_LAST_TOKENS, "2" + letters(40, 2)
NEW_PROMPT = letters(30) + "3" * N_LAST_TOKENS
PROMPTS_TO_FIT_ON = [letters(1250, f"fit {number}") for number in range(6)]
MAX_QUANTIZATION_ERROR = 0.5  # The values of other tokens would be off by more than 1.
INDEX_GROWTH_BYTES = 12 * 4096  # what a writer keeps free for the index

interposer = ctypes.CDLL(None)
interposer.sweep_call.restype = ctypes.c_char_p


class Restored(NamedTuple):
    n_tokens: int
    state: bytes


class Host:
    """Uses the cache as a host does, but lets each write end before it goes on, so that calls come in one order."""

    def __init__(self, model, level, hot_size):
        self.llm = load(model, n_ctx=2048, n_threads=1, n_threads_batch=1)
        self.level = level
        self.hot_size = hot_size

    def tokens(self, prompt):
        return tuple(self.llm.tokenize(prompt.encode()))

    @contextlib.contextmanager
    def attached(self, folder, max_size=None):
        self.llm._ctx.kv_cache_clear()
        settings = {"directory": folder, "level": self.level, "max_size": max_size, "hot_size": self.hot_size}
        with contextlib.closing(open_session(self.llm, **settings)) as cache:
            cache.note_prefill(1000, 1000)  # a second for each token, so that no restore is skipped or timed out
            cache.flush()
            yield cache

    def restore(self, cache, prompt):
        step = self._begin(cache, prompt)
        return Restored(step.n_ready, sequence_buffer(self.llm))

    def save(self, cache, prompt):
        """Restore what is stored of a prompt, prefill the remainder, and save. Return what was restored."""
        step = self._begin(cache, prompt)
        restored = Restored(step.n_ready, sequence_buffer(self.llm))
        cache.flush()
        while step.n_ready < len(prompt):
            self.llm.n_tokens = step.n_ready
            self.llm.eval(prompt[step.n_ready : step.stop])
            step = cache.advance(step.stop)
        cache.save(np.array(prompt, np.int32))
        cache.flush()
        return restored

    def _begin(self, cache, prompt):
        self.llm._ctx.kv_cache_clear()
        cache.begin(np.array(prompt, np.int32), 0)
        return cache.advance(0)


class Scenario:
    """One operation, and the store that it starts from."""

    def __init__(self, host, filled, operation):
        self.host = host
        self.operation = operation
        self.action = operation.split()[0]  # save, evict, compact, calibrate, restore, verify or list
        self.filled = filled  # has the stored prompts, and never changes
        self.start = filled.with_name("start")  # is what each case starts from
        self.folder = filled.with_name("cache")  # is where each case runs
        self.stored_prompts = [host.tokens(prompt) for prompt in STORED_PROMPTS]
        self.new_prompt = host.tokens(NEW_PROMPT)
        self.max_size = None
        self._prepare_start()

        # A fault may cost no more than the operation removes without one.
        self.faultless_answer, self.calls = self._run(NO_CALL, KILL)
        files_before = files(self.start)
        files_after = files(self.folder)
        self.kept_files = dict(files_before.items() & files_after.items())
        self.compresses = self.action in ("compact", "calibrate") or operation == "save beside raw chunks"
        assert (self.kept_files != files_before) == (self.compresses or operation in ("evict", "verify damaged"))
        if self.compresses:
            assert files_before.keys() <= files_after.keys(), "an entry was evicted"
            assert (self.action == "calibrate") == any(
                name.endswith(".gguf") for name in files_after - files_before.keys()
            )
        self.min_restored = {
            prompt: restored_from_a_copy(host, self.folder, prompt).n_tokens for prompt in self.stored_prompts
        }

    def check(self, nth, fault):
        """Run the case in which call number `nth` meets that fault."""
        if fault == KILL:
            self._run_until_killed(nth)
        else:
            answer, calls = self._run(nth, fault)
            assert nth < len(calls), "that call was not reached"
            assert without_ids(calls[nth]) == without_ids(self.calls[nth]), "another call failed"
            self._check_answer(answer)
        if self.max_size:
            assert folder_size(self.folder / "store") <= self.max_size, "the cap was exceeded"
        self._check_prompts_restore()
        if self.compresses:  # A chunk that cannot be read is left raw, and another is compressed in its place.
            assert files(self.start).keys() <= files(self.folder).keys(), "a file was removed"
        else:
            assert self.kept_files.items() <= files(self.folder).items(), "a file was removed or changed"
        self._check_index(may_be_torn=fault == KILL or (fault == LASTING_EIO and "pwrite" in self.calls[nth]))

    def _prepare_start(self):
        copy(self.filled, self.start)
        if self.operation == "evict":
            self.max_size = pykvseq.Store(self.start).stats()["bytes"] + INDEX_GROWTH_BYTES
        elif self.operation in ("compact", "save beside raw chunks"):  # That save must compress some.
            self.max_size = least_cap_for_raw_chunks(self.start)
        elif self.operation == "calibrate":
            with self.host.attached(self.start) as cache:
                for prompt in PROMPTS_TO_FIT_ON:
                    self.host.save(cache, self.host.tokens(prompt))
            self.max_size = least_cap_for_raw_chunks(self.start)
        elif self.operation == "verify damaged":
            chunk = stored(self.start)[-1].path
            chunk.write_bytes(chunk.read_bytes()[:-1])
        elif self.operation == "restore after a crash":  # between a save's last record and its commit
            with self.host.attached(self.start) as cache:
                self.host.save(cache, self.new_prompt)
            shutil.copyfile(index_file(self.filled), index_file(self.start))
            change_marker(self.start).touch()
        elif self.operation == "verify without index":
            index_file(self.start).unlink()

    def _operate(self):
        if self.action in ("verify", "list", "compact", "calibrate"):
            store = pykvseq.Store(self.folder, self.max_size)
            try:
                if self.action in ("compact", "calibrate"):
                    return store.compact(threads=1)
                return store.verify() if self.action == "verify" else store.list()
            except pykvseq.StorageError as error:
                return error
        with self.host.attached(self.folder, self.max_size) as cache:
            if self.action == "restore":
                return self.host.restore(cache, self.stored_prompts[0])
            return self.host.save(cache, self.new_prompt)

    def _run(self, nth, fault):
        """Return the operation's answer, and its calls."""
        copy(self.start, self.folder)
        interposer.sweep_arm(bytes(self.folder), nth, fault)
        try:
            answer = self._operate()
        finally:
            n_calls = interposer.sweep_disarm()
        return answer, [interposer.sweep_call(n).decode() for n in range(n_calls)]

    def _run_until_killed(self, nth):
        child = os.fork()
        if child == 0:
            try:
                self._run(nth, KILL)
            finally:
                os._exit(1)
        _, status = os.waitpid(child, 0)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, "it was not killed"

    def _check_answer(self, answer):
        if isinstance(answer, pykvseq.StorageError):
            return
        if self.action == "list":
            self._check_entries(answer["entries"], self.faultless_answer["entries"])
        elif self.action == "restore":
            self._check_bytes(self.stored_prompts[0], answer)
        elif self.action in ("save", "evict"):
            self._check_bytes(self.new_prompt, answer)
        elif self.operation == "verify":
            assert answer["repairs"] == [], "an intact store was repaired"
            assert answer["records"] == self.faultless_answer["records"], "records were left out"

    @staticmethod
    def _check_entries(entries, expected_entries):
        assert len(entries) == len(expected_entries), "an entry is not listed"
        for entry, expected in zip(entries, expected_entries, strict=True):
            assert entry["text"] in (expected["text"], None), "a wrong text is listed"
            for key in ("id", "tokens", "bytes", "pinned"):
                assert entry[key] == expected[key], f"a wrong value of {key} is listed"

    def _check_bytes(self, prompt, restored):
        # A prompt that forks there gets exactly as many tokens from the intact store.
        unstored = self.host.tokens("4")[-1:] * N_LAST_TOKENS
        expected = faultless_restore(self.host, self.filled, prompt[: restored.n_tokens] + unstored)
        if self.compresses:  # Each value is then as it was, or quantized.
            assert restored.n_tokens == expected.n_tokens
            assert relative_error(restored.state, expected.state) < MAX_QUANTIZATION_ERROR, "wrong values"
        else:
            assert restored == expected, "wrong bytes were restored"

    def _check_prompts_restore(self):
        with self.host.attached(self.folder) as cache:
            if self.operation == "verify without index":  # a record that it skipped is entered by the next writer
                self.host.restore(cache, self.new_prompt)
                cache.flush()
            for prompt, min_tokens in self.min_restored.items():
                restored = self.host.restore(cache, prompt)
                assert restored.n_tokens >= min_tokens, f"only {restored.n_tokens} of {min_tokens} tokens were restored"
                self._check_bytes(prompt, restored)
            if self.action in ("save", "evict"):
                self.host.save(cache, self.new_prompt)
                restored = self.host.restore(cache, self.new_prompt)
                assert restored.n_tokens == len(self.new_prompt) - 1, "the save cannot be repeated"
        if self.action in ("compact", "calibrate"):
            assert pykvseq.Store(self.folder).compact()["hot_bytes"] == 0, "the compaction cannot be finished"
            assert pykvseq.Store(self.folder).verify()["repairs"] == []

    def _check_index(self, may_be_torn):
        with open_index(self.folder) as index:
            rows = index.execute("SELECT lower(hex(id)), bytes, pinned FROM records").fetchall()
            counters = dict(index.execute("SELECT name, value FROM numbers"))
        indexed_sizes = {}
        for name, size, is_pinned in rows:
            indexed_sizes[f"{name}.rec"] = size
            if is_pinned:
                indexed_sizes[f"{name}.pin"] = 0
        sizes = {path.name: path.stat().st_size for path in all_files(self.folder / "store")}
        del sizes["kvseq.index"]
        del sizes["kvseq.lock"]
        assert sizes == indexed_sizes, "the index and the folder differ"

        if not may_be_torn and self.operation != "verify without index":
            assert counters.get("misses", 0) > 0, "an intact index was rebuilt"  # which loses the counters


def least_cap_for_raw_chunks(folder):
    """Return a cap that leaves room to replace the largest chunk, and no more."""
    return pykvseq.Store(folder).stats()["bytes"] + record_files(folder)[-1].stat().st_size + 2 * INDEX_GROWTH_BYTES


def relative_error(state, expected_state):
    """Return the error of the values in which two f16 states differ. All but their values is the same."""
    bits, expected_bits = (np.frombuffer(buffer, np.uint16) for buffer in (state, expected_state))
    values, expected = (array[bits != expected_bits].view(np.float16).astype(float) for array in (bits, expected_bits))
    return np.linalg.norm(values - expected) / np.linalg.norm(expected) if len(values) else 0


def without_ids(call):
    """Return a call without the names of records and temporary files, which differ from run to run."""
    return re.sub(r"[0-9a-f]{32}|(?<=tmp-).*", "*", call)


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=shutil.copyfile)


def files(folder):
    return {path.name: content for path, content in contents(folder).items()}


def restored_from_a_copy(host, folder, prompt):
    scratch = folder.with_name("scratch")
    copy(folder, scratch)
    with host.attached(scratch) as cache:
        return host.restore(cache, prompt)


@functools.cache
def faultless_restore(host, folder, prompt):
    """Restore on another host like this one, since this one may have a cache attached."""
    return restored_from_a_copy(Host(host.llm.model_path, host.level, host.hot_size), folder, prompt)


def fill(host, folder, profile):
    if profile:
        install_profile(profile, folder)
    prompts = [host.tokens(prompt) for prompt in STORED_PROMPTS]
    with host.attached(folder) as cache:
        for prompt in prompts:
            host.save(cache, prompt)
        for prompt in prompts:
            assert host.restore(cache, prompt).n_tokens == len(prompt) - 1
    store = pykvseq.Store(folder)
    longest = max(store.list()["entries"], key=lambda entry: entry["tokens"])
    store.pin(longest["id"])


def sweep(folder, model, level, hot_size, profile, operations, sample_size):
    """Run every case of each operation, or a sample of them. Return how many cases each call had, and the failures."""
    logging.getLogger("pykvseq").setLevel(logging.ERROR)
    host = Host(model, level, hot_size)
    filled = Path(folder).resolve() / "filled"
    fill(host, filled, profile)

    counts = collections.Counter()
    failures = []
    for operation in operations:
        scenario = Scenario(host, filled, operation)
        cases = [(nth, fault) for nth in range(len(scenario.calls)) for fault in FAULT_NAMES]
        if sample_size:
            cases = random.Random(operation).sample(cases, sample_size)
        for nth, fault in cases:
            call = without_ids(scenario.calls[nth])
            case = f"{operation}, {FAULT_NAMES[fault]} at call {nth}, {call}"
            print(case, file=sys.stderr)  # the last line tells where a crash was
            counts[call] += 1
            try:
                scenario.check(nth, fault)
            except (AssertionError, pykvseq.KvseqError, MemoryError, sqlite3.Error) as error:
                failures.append(f"{case}: {error!r}")
    return {"counts": counts, "failures": failures}


if __name__ == "__main__":
    print(json.dumps(sweep(**json.loads(sys.argv[1]))))
