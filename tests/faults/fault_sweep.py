"""The program that test_fault_sweep.py runs, with fault_sweep.c preloaded: one model, and a fault in each case."""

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
import time
from pathlib import Path

import numpy as np
from stored_records import contents, stored
from support import letters, load, sequence_buffer

import pykvseq
from pykvseq._session import Session

# A record is read again before it is removed, so only an error that lasts shows what is made of that second read.
KILL, LASTING = 0, -errno.EIO
FAULTS = {getattr(errno, name): name for name in ("EIO", "EACCES", "EMFILE", "ENOMEM", "ENOSPC")}
FAULTS |= {KILL: "SIGKILL", LASTING: "lasting EIO"}

PROMPTS = letters(270), letters(40) + "1" + letters(23, 1), "2" + letters(40, 2)
NEW = letters(30) + "3" + letters(23, 3)
GROWTH = 12 * 4096  # what a writer keeps free for the index

interposer = ctypes.CDLL(None)
interposer.sweep_call.restype = ctypes.c_char_p


class Host:
    """Uses the cache as a host does, but lets each write end before it goes on, so that calls come in one order."""

    def __init__(self, model, level):
        self.llm, self.level = load(model, n_ctx=512, n_threads=1, n_threads_batch=1), level

    def tokens(self, prompt):
        return tuple(self.llm.tokenize(prompt.encode()))

    @contextlib.contextmanager
    def attached(self, folder, max_size=None):
        self.llm._ctx.kv_cache_clear()
        with contextlib.closing(Session(self.llm, directory=folder, level=self.level, max_size=max_size)) as cache:
            cache.note_prefill(1000, 1000)  # so slow that no restore is skipped or given up on
            cache.flush()
            yield cache

    def restore(self, cache, prompt):
        """Return how many tokens were restored, and the sequence's state."""
        self.llm._ctx.kv_cache_clear()
        cache.begin(np.array(prompt, np.int32), 0)
        self.step = cache.advance(0)
        return self.step.n_ready, sequence_buffer(self.llm)

    def save(self, cache, prompt):
        """Restore, prefill the rest and save. Return what `restore` did."""
        restored = self.restore(cache, prompt)
        cache.flush()
        while self.step.n_ready < len(prompt):
            self.llm.n_tokens = self.step.n_ready
            self.llm.eval(prompt[self.step.n_ready : self.step.stop])
            self.step = cache.advance(self.step.stop)
        cache.save(np.array(prompt, np.int32))
        cache.flush()
        return restored


class Scenario:
    """A store with a pinned prompt of two chunks, one that forks from it and one apart; and an operation on it."""

    def __init__(self, host, filled, operation):
        self.host, self.operation = host, operation
        self.filled, self.start, self.folder = filled, filled.with_name("start"), filled.with_name("cache")
        self.prompts = [host.tokens(prompt) for prompt in PROMPTS]
        self.new = host.tokens(NEW)
        copy(filled, self.start)
        self.max_size = pykvseq.Store(self.start).stats()["bytes"] + GROWTH if operation == "evict" else None
        if operation == "verify damaged":
            chunk = stored(self.start)[-1].path
            chunk.write_bytes(chunk.read_bytes()[:-1])
        if operation == "restore after a crash":  # between a save's last record and its commit
            with host.attached(self.start) as cache:
                host.save(cache, self.new)
            shutil.copyfile(filled / "store" / "kvseq.index", self.start / "store" / "kvseq.index")
            (self.start / "store" / "kvseq.changing").touch()
        if operation == "verify without index":
            (self.start / "store" / "kvseq.index").unlink()

        # A fault may cost no more than the operation removes without one.
        self.answer, self.calls = self.run(-1, KILL)
        self.kept = {name: content for name, content in files(self.start).items() if name in files(self.folder)}
        assert (self.kept != files(self.start)) == (operation in ("evict", "verify damaged"))
        self.least = {prompt: restored_from(host, self.folder, prompt)[0] for prompt in self.prompts}

    def operate(self):
        if self.operation.startswith(("verify", "list")):
            try:
                return getattr(pykvseq.Store(self.folder), self.operation.split()[0])()
            except pykvseq.StorageError as error:
                return error
        with self.host.attached(self.folder, self.max_size) as cache:
            if self.operation.startswith("restore"):
                return self.host.restore(cache, self.prompts[0])
            return self.host.save(cache, self.new)

    def run(self, nth, fault):
        """Return the operation's answer, and its calls."""
        copy(self.start, self.folder)
        interposer.sweep_arm(bytes(self.folder), nth, fault)
        try:
            answer = self.operate()
        finally:
            n_calls = interposer.sweep_disarm()
        return answer, [interposer.sweep_call(n).decode() for n in range(n_calls)]

    def run_killed(self, nth):
        if (child := os.fork()) == 0:
            try:
                self.run(nth, KILL)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, "it was not killed"

    def check(self, nth, fault):
        if fault == KILL:
            self.run_killed(nth)
        else:
            answer, calls = self.run(nth, fault)
            assert kinds(calls[nth : nth + 1]) == kinds([self.calls[nth]]), "that call did not fail"
            self.check_answer(answer)
        self.check_store(may_tear_index=fault == KILL or (fault == LASTING and "pwrite" in self.calls[nth]))

    def check_restored(self, prompt, n_tokens, state):
        expected = expected_state(self.host, self.filled, prompt[: n_tokens + 1])
        assert (n_tokens, state) == expected, "wrong bytes were restored"

    def check_answer(self, answer):
        if isinstance(answer, pykvseq.StorageError):
            return
        if self.operation == "list":
            assert len(answer["entries"]) == len(self.answer["entries"]), "an entry is not listed"
            for entry, expected in zip(answer["entries"], self.answer["entries"], strict=True):
                assert entry["text"] in (expected["text"], None), "a wrong text is listed"
                assert all(entry[key] == expected[key] for key in ("id", "tokens", "bytes", "pinned"))
        elif self.operation == "verify":
            assert answer["repairs"] == [], "a sound store was repaired"
            assert answer["records"] == self.answer["records"], "records were left out"
        elif not self.operation.startswith("verify"):
            self.check_restored(self.prompts[0] if self.operation.startswith("restore") else self.new, *answer)

    def check_store(self, may_tear_index):
        with self.host.attached(self.folder) as cache:
            if self.operation == "verify without index":  # a record that it skipped is entered by the next writer
                self.host.restore(cache, self.new)
                cache.flush()
            for prompt, least in self.least.items():
                n_tokens, state = self.host.restore(cache, prompt)
                assert n_tokens >= least, "stored tokens were not restored"
                self.check_restored(prompt, n_tokens, state)
            if self.operation in ("save", "evict"):
                self.host.save(cache, self.new)
                assert self.host.restore(cache, self.new)[0] == len(self.new) - 1, "the save cannot be repeated"
        assert self.kept.items() <= files(self.folder).items(), "a file was removed or changed"
        with contextlib.closing(sqlite3.connect(self.folder / "store" / "kvseq.index")) as index:
            rows = index.execute("SELECT lower(hex(id)), bytes, pinned FROM records").fetchall()
            numbers = dict(index.execute("SELECT name, value FROM numbers"))
        sizes = {path.name: path.stat().st_size for path in (self.folder / "store").iterdir()}
        del sizes["kvseq.index"], sizes["kvseq.lock"]
        indexed = {f"{name}.rec": size for name, size, _ in rows} | {f"{name}.pin": 0 for name, _, pin in rows if pin}
        assert sizes == indexed, "the index and the folder differ"
        if not may_tear_index and self.operation != "verify without index":
            assert numbers.get("misses", 0) > 0, "a sound index was rebuilt"


def kinds(calls):
    """Without the names of records, which depend on their content."""
    return [re.sub(r"[0-9a-f]{32}|(?<=tmp-).*", "*", call) for call in calls]


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=shutil.copyfile)


def files(folder):
    return {path.name: content for path, content in contents(folder).items()}


def restored_from(host, folder, prompt):
    copy(folder, scratch := folder.with_name("scratch"))
    with host.attached(scratch) as cache:
        return host.restore(cache, prompt)


@functools.cache
def expected_state(host, folder, prompt):
    """On a host of its own, since the caller's has a cache attached."""
    return restored_from(Host(host.llm.model_path, host.level), folder, prompt)


def fill(host, folder, profile):
    if profile:
        (folder / "profiles").mkdir(parents=True)
        shutil.copy(profile, folder / "profiles")
    store = pykvseq.Store(folder)
    with host.attached(folder) as cache:
        for prompt in PROMPTS:
            host.save(cache, host.tokens(prompt))
        for prompt in map(host.tokens, PROMPTS):
            assert host.restore(cache, prompt)[0] == len(prompt) - 1
    store.pin(max(store.list()["entries"], key=lambda entry: entry["tokens"])["id"])


def sweep(folder, model, level, profile, operations, sample):
    """Run every case of each operation, or a sample of that many. Return the calls that failed, and what went wrong."""
    logging.getLogger("pykvseq").setLevel(logging.ERROR)
    # The digest of a file that changed in the last two seconds is not remembered, which would change the calls.
    time.sleep(max(0, Path(model).stat().st_ctime + 3 - time.time()))
    host, filled = Host(model, level), Path(folder).resolve() / "filled"
    fill(host, filled, profile)
    counts, failures = collections.Counter(), []
    for operation in operations:
        scenario = Scenario(host, filled, operation)
        cases = [(nth, fault) for nth in range(len(scenario.calls)) for fault in FAULTS]
        for nth, fault in random.Random(operation).sample(cases, sample) if sample else cases:
            (call,) = kinds([scenario.calls[nth]])
            case = f"{operation}, {FAULTS[fault]} at call {nth}, {call}"
            print(case, file=sys.stderr)  # the last line tells where a crash was
            counts[call] += 1
            try:
                scenario.check(nth, fault)
            except (AssertionError, pykvseq.KvseqError, MemoryError, sqlite3.Error) as error:
                failures.append(f"{case}: {error!r}")
    return {"counts": counts, "failures": failures}


if __name__ == "__main__":
    print(json.dumps(sweep(**json.loads(sys.argv[1]))))
