"""How long the cache holds up its host: when the store is slow or locked, when it is large, and between batches.

It uses the tests' tiny model and their stand-in for a slow disk, which needs Linux. The last table is of SmolLM2.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import models
import numpy as np
from common import PROSE, ROOT, Rows, empty_cache, kvseq, print_table

import pykvseq
from pykvseq._native import ffi, lib

sys.path.append(str(ROOT / "tests"))
builds, disk, variants = (importlib.import_module(name) for name in ("builds", "disk", "tiny_models"))


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return 1e3 * (time.perf_counter() - began)


def load(model: Path) -> llama_cpp.Llama:
    return llama_cpp.Llama(str(model), n_ctx=4608, n_threads=os.cpu_count(), verbose=False)


def ask(llm: llama_cpp.Llama, *prompts: list[int]) -> None:
    for prompt in prompts:
        next(llm.generate(prompt))


def stalls(model: Path, scratch: Path) -> Rows:
    """Four prompts, of which the first and last share 200 tokens; and then a flush that is given one second"""
    shared, second, third = np.random.default_rng(0).integers(3, 259, (3, 200)).tolist()
    prompts, llm = ([*shared, 3, 4], second, third, [*shared, 5, 6]), load(model)
    ask(llm, second)
    rows: Rows = [{"store": "no cache", "prompts ms": milliseconds(ask, llm, *prompts), "flush ms": None}]
    cases: dict[str, Callable[[Path], Any]] = {
        "sound": contextlib.nullcontext,
        "fsync takes 0.5 s": lambda folder: disk.Disk(os.environ["RULE"]).slow("sync", 500, folder),
        "locked": disk.locked,
    }
    for name, stall in cases.items():
        folder = empty_cache(scratch, calibrated=False)
        with pykvseq.attach(llm, folder) as cache, stall(folder):
            assert cache._session
            rows.append({"store": name, "prompts ms": milliseconds(ask, llm, *prompts)})
            rows[-1]["flush ms"] = milliseconds(lib.kvseq_flush, cache._session._handle, 1)
    return rows


def turns(model: Path, scratch: Path) -> Rows:
    """A chat in turns of 16 tokens: each one's time, with its save, less that of the same turn with no cache"""
    tokens = np.random.default_rng(0).integers(3, 259, 16 * 280).tolist()

    def times(flush: Callable[[], object]) -> list[float]:
        llm.reset()
        return [milliseconds(ask, llm, tokens[:end]) + milliseconds(flush) for end in range(16, len(tokens) + 1, 16)]

    llm, plain, cached = load(model), [], []
    for _ in range(5):
        plain.append(times(int))
        with pykvseq.attach(llm, empty_cache(scratch, calibrated=False)) as cache:
            cached.append(times(cache.flush))
    added = np.median(cached, axis=0) - np.median(plain, axis=0)
    return [{"turn": turn, "ms": float(np.median(added[turn - 5 : turn + 4]))} for turn in (16, 128, 248, 272)]


def listing(model: Path, scratch: Path) -> Rows:
    """`cache list`, with prompts that part after the same 12 tokens"""
    llm, folder, rows = load(model), empty_cache(scratch, calibrated=False), []
    with pykvseq.attach(llm, folder) as cache:
        for first, last in [(0, 300), (300, 3000)]:
            for number in range(first, last):
                ask(llm, [3] * 12 + [3 + number % 250, 3 + number // 250, 3])
            cache.flush()
            taken = min(milliseconds(kvseq, "cache", "list", "--dir", folder) for _ in range(3))
            rows.append({"entries": last, "ms": taken, "ms for each": taken / last})
    return rows


def steps(model: Path, scratch: Path) -> Rows:
    """1,000 tokens, for a host that allows 2 ms at a time: its longest call"""
    llm, folder, step = load(model), empty_cache(scratch, calibrated=False), ffi.new("kvseq_step *")
    stored, edited = (llm.tokenize(f"It is {day}.\n{PROSE}".encode())[:1000] for day in ("Monday", "Friday"))
    with pykvseq.attach(llm, folder):
        ask(llm, stored)

    def longest_call(prompt: list[int], cancels: bool, step: Any) -> float:
        with pykvseq.attach(llm, folder, reuse_edits=True) as cache:
            assert cache._session
            handle, calls, n_held = cache._session._handle, [0.0], 0
            lib.kvseq_begin(handle, 0, ffi.NULL, prompt, len(prompt), 0)
            while n_held < 900:
                calls.append(milliseconds(lib.kvseq_advance, handle, 0, n_held, 0.002, step))
                if cancels and len(calls) > 5:
                    return milliseconds(lib.kvseq_begin, handle, 0, ffi.NULL, ffi.NULL, 0, 0)
                llm.n_tokens = n_held = step.n_ready
                if not step.is_restoring and n_held < 900:
                    llama_cpp.Llama.eval(llm, prompt[n_held : step.stop])
                    n_held = step.stop
            llm.n_tokens = 0
        return max(calls)

    cases = {"a restore": (stored, False), "cancelling it": (stored, True), "reusing an edit": (edited, False)}
    return [
        {"during": name, "ms": float(np.median([longest_call(*case, step) for _ in range(5)]))}
        for name, case in cases.items()
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "RULE" not in os.environ:  # the disk must be there when the process starts
            builds.shared_library(scratch / "disk.so", disk.INTERPOSER, "-D_GNU_SOURCE")
            added = {"LD_PRELOAD": str(scratch / "disk.so"), "RULE": str(scratch / "rule")}
            subprocess.run([sys.executable, __file__], env=os.environ | added, check=True)
        tiny = variants.tiny(scratch / "tiny.gguf", "llama")
        tables = [(turns, tiny), (listing, tiny), (steps, models.fetch())]
        for table, model in [(stalls, tiny)] if "RULE" in os.environ else tables:
            print(f"\n{table.__doc__}:\n", flush=True)
            print_table(table(model, scratch))


if __name__ == "__main__":
    main()
