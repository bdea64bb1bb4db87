"""How long the cache holds up its host: when the store is slow or locked, when it is large, and between batches.

The stand-in for a slow disk is a preloaded library, which needs Linux.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import disk
import llama_cpp
import numpy as np
import tiny_models
from harness.bench import Bench
from harness.commands import kvseq_report, run_module, seconds_to
from harness.machine import N_CORES
from harness.texts import Text
from report.results import BenchError, Rows, Table, Tables

import pykvseq
from pykvseq._library import ffi, lib

N_CTX = 4608
# The tiny model's vocabulary is three special tokens, and then one for each byte.
FIRST_BYTE_TOKEN = 3
N_BYTE_TOKENS = 256
N_PER_TURN = 16
# The last two turns that are reported lie on either side of 4,096 tokens, where prediction starts afresh.
REPORTED_TURNS = (16, 128, 248, 272)
# A reported turn is the median of itself and this many turns on each side.
N_NEIGHBOUR_TURNS = 4
FLUSH_TIMEOUT_SECONDS = 1
STEP_SECONDS = 0.002
# A restore is cancelled after this many calls, when it is well under way.
N_CALLS_BEFORE_CANCELLING = 5


def _milliseconds_to(work: Callable[..., object], *arguments: object) -> float:
    return 1e3 * seconds_to(work, *arguments)


def _load(model: Path) -> llama_cpp.Llama:
    return llama_cpp.Llama(str(model), n_ctx=N_CTX, n_threads=N_CORES, verbose=False)


def _ask(llm: llama_cpp.Llama, *prompts: list[int]) -> None:
    for prompt in prompts:
        next(llm.generate(prompt))


def _random_tokens(count: int) -> list[int]:
    tokens: list[int] = (FIRST_BYTE_TOKEN + np.random.default_rng(0).integers(N_BYTE_TOKENS, size=count)).tolist()
    return tokens


def _native_handle(cache: pykvseq.Cache) -> Any:
    """Return the `kvseq_cache` pointer, for the calls of kvseq.h whose timeouts Python does not expose."""
    if cache._session is None:
        raise BenchError("kvseq could not attach to the model")
    return cache._session._handle


def _slow_disk(folder: Path) -> AbstractContextManager[object]:
    return disk.Disk(os.environ["RULE"]).slow("sync", 500, folder)


def measure_stalled_stores(model: Path, scratch: Path) -> Rows:
    """Time four prompts, of which the first and the last share 200 tokens, and then a flush.

    The process must have been started with the interposer of `disk`.
    """
    tokens = _random_tokens(600)
    shared = tokens[:200]
    prompts = [[*shared, 3, 4], tokens[200:400], tokens[400:], [*shared, 5, 6]]
    llm = _load(model)
    _ask(llm, prompts[1])  # The first evaluation is slower than the others.
    rows: Rows = [{"store": "none", "four prompts ms": _milliseconds_to(_ask, llm, *prompts)}]
    conditions: dict[str, Callable[[Path], AbstractContextManager[object]]] = {
        "healthy": contextlib.nullcontext,
        "each fsync takes 0.5 s": _slow_disk,
        "locked by another process": disk.locked,
    }
    for number, (name, condition) in enumerate(conditions.items()):
        folder = scratch / f"cache-{number}"
        with pykvseq.attach(llm, folder) as cache, condition(folder):
            prompts_ms = _milliseconds_to(_ask, llm, *prompts)
            flush_ms = _milliseconds_to(lib.kvseq_flush, _native_handle(cache), FLUSH_TIMEOUT_SECONDS)
        rows.append({"store": name, "four prompts ms": prompts_ms, "flush ms": flush_ms})
    return rows


def _measure_stalled_stores_in_a_new_process(bench: Bench, model: Path) -> Rows:
    interposer = bench.scratch / "interposer.so"
    disk.build_interposer(interposer)
    variables = {"LD_PRELOAD": str(interposer), "RULE": str(bench.scratch / "rule")}
    rows: Rows = run_module(__name__, model, bench.scratch, variables=variables).report
    return rows


def _measure_turns(bench: Bench, model: Path) -> Rows:
    """Return the time that the cache adds to a chat's turn, with the turn's save on disk."""
    reported_turns = bench.size(list(REPORTED_TURNS), quick=[8])
    tokens = _random_tokens(N_PER_TURN * (reported_turns[-1] + N_NEIGHBOUR_TURNS))
    llm = _load(model)

    def time_each_turn(cache: pykvseq.Cache | None) -> list[float]:
        llm.reset()
        times = []
        for end in range(N_PER_TURN, len(tokens) + 1, N_PER_TURN):
            milliseconds = _milliseconds_to(_ask, llm, tokens[:end])
            if cache:
                milliseconds += _milliseconds_to(cache.flush)
            times.append(milliseconds)
        return times

    uncached = []
    cached = []
    for _ in range(bench.size(5, quick=1)):
        uncached.append(time_each_turn(None))
        with pykvseq.attach(llm, bench.uncalibrated_cache()) as cache:
            cached.append(time_each_turn(cache))
    added = np.median(cached, axis=0) - np.median(uncached, axis=0)

    rows = []
    for turn in reported_turns:
        neighbourhood = added[turn - 1 - N_NEIGHBOUR_TURNS : turn + N_NEIGHBOUR_TURNS]
        rows.append({"turn": turn, "tokens so far": turn * N_PER_TURN, "added ms": float(np.median(neighbourhood))})
    return rows


def _measure_listing(bench: Bench, model: Path) -> Rows:
    """Time `cache list` on prompts that part after the same 12 tokens."""
    llm = _load(model)
    folder = bench.uncalibrated_cache()
    shared = [FIRST_BYTE_TOKEN] * 12
    rows = []
    n_stored = 0
    with pykvseq.attach(llm, folder) as cache:
        for n_entries in bench.size([300, 3000], quick=[10]):
            for number in range(n_stored, n_entries):
                high, low = divmod(number, N_BYTE_TOKENS)
                _ask(llm, [*shared, FIRST_BYTE_TOKEN + low, FIRST_BYTE_TOKEN + high, FIRST_BYTE_TOKEN])
            n_stored = n_entries
            cache.flush()
            times = [_milliseconds_to(kvseq_report, "cache", "list", "--dir", folder) for _ in range(3)]
            rows.append({"entries": n_entries, "listing ms": min(times)})
    return rows


class SteppingHost:
    """A host that calls kvseq.h itself, and allows each call `STEP_SECONDS`, as a server with other slots would."""

    def __init__(self, llm: llama_cpp.Llama, folder: Path) -> None:
        self._llm = llm
        self._folder = folder
        self._step: Any = ffi.new("kvseq_step *")

    def longest_call_ms(self, prompt: list[int]) -> float:
        """Restore most of the prompt, evaluating only what kvseq asks for."""
        n_wanted = len(prompt) * 9 // 10
        times = []
        with pykvseq.attach(self._llm, self._folder, reuse_edits=True) as cache:
            handle = self._begin(cache, prompt)
            n_held = 0
            while n_held < n_wanted:
                times.append(_milliseconds_to(lib.kvseq_advance, handle, 0, n_held, STEP_SECONDS, self._step))
                n_held = self._step.n_ready
                if not self._step.is_restoring and n_held < n_wanted:
                    self._llm.n_tokens = n_held
                    # The class's own method goes past the hook that `attach` put on the instance.
                    llama_cpp.Llama.eval(self._llm, prompt[n_held : self._step.stop])
                    n_held = self._step.stop
            self._llm.n_tokens = 0  # Closing the cache then saves nothing.
        return max(times)

    def cancellation_ms(self, prompt: list[int]) -> float:
        """Start to restore the prompt, and then begin an empty one in its place."""
        with pykvseq.attach(self._llm, self._folder) as cache:
            handle = self._begin(cache, prompt)
            n_held = 0
            for _ in range(N_CALLS_BEFORE_CANCELLING):
                lib.kvseq_advance(handle, 0, n_held, STEP_SECONDS, self._step)
                n_held = self._step.n_ready
            return _milliseconds_to(lib.kvseq_begin, handle, 0, ffi.NULL, ffi.NULL, 0, 0)

    @staticmethod
    def _begin(cache: pykvseq.Cache, prompt: list[int]) -> Any:
        handle = _native_handle(cache)
        lib.kvseq_begin(handle, 0, ffi.NULL, prompt, len(prompt), 0)
        return handle


def _measure_steps(bench: Bench) -> Rows:
    def prompt_for(day: str) -> list[int]:
        text = Text(bench.text.name, f"It is {day}.\n{bench.text.content}")
        return text.tokens(bench.model)[: bench.size(1000, quick=300)]

    llm = _load(bench.model)
    folder = bench.uncalibrated_cache()
    stored = prompt_for("Monday")
    edited = prompt_for("Friday")
    with pykvseq.attach(llm, folder):
        _ask(llm, stored)

    host = SteppingHost(llm, folder)
    cases: dict[str, Callable[[], float]] = {
        "a restore": lambda: host.longest_call_ms(stored),
        "cancelling a restore": lambda: host.cancellation_ms(stored),
        "reusing an edit": lambda: host.longest_call_ms(edited),
    }
    n_runs = bench.size(5, quick=1)
    return [
        {"during": name, "longest call ms": statistics.median(run() for _ in range(n_runs))}
        for name, run in cases.items()
    ]


def measure(bench: Bench) -> Tables:
    tiny = bench.scratch / "tiny.gguf"
    tiny_models.tiny(tiny, "llama")
    tiny_name = "tiny, with random weights"
    return {
        "waits_stalled_store": Table(_measure_stalled_stores_in_a_new_process(bench, tiny), tiny_name),
        "waits_turns": Table(_measure_turns(bench, tiny), tiny_name),
        "waits_listing": Table(_measure_listing(bench, tiny), tiny_name),
        "waits_steps": bench.table(_measure_steps(bench)),
    }


if __name__ == "__main__":
    print(json.dumps(measure_stalled_stores(model=Path(sys.argv[1]), scratch=Path(sys.argv[2]))))
