"""Calibration with no `kvseq calibrate`: what it costs, what it gives on new text, and how soon it yields."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from harness import texts
from harness.bench import Bench
from harness.commands import kvseq, seconds_to
from harness.host import Host
from llama_server import PROGRAM, proxying, wait_until
from report.headline import BASELINE_OF_LEVEL
from report.results import Row, Table, Tables

import pykvseq
from codec.fidelity import Prompt, summarize

N_PROMPT_TOKENS = 2000
MAX_CALIBRATION_SECONDS = 3600
# The host counts as idle after 3 s, so this leaves each spell of work about 3 s.
SECONDS_BETWEEN_REQUESTS = 6
WATCH_SECONDS = 0.5
TICK_SECONDS = 0.005


def _has_profile(cache: Path) -> bool:
    return any(cache.glob("profiles/*/*.gguf"))


def _store_traffic(bench: Bench, cache: Path) -> tuple[int, float]:
    """Send the prompts through `kvseq serve`. Return their tokens, and the tokens that it prefilled in a second."""
    with proxying(PROGRAM, bench.model, "--dir", cache, "--auto-calibrate", "off") as server:
        timings = [server.complete(text.tokens(bench.model)[:N_PROMPT_TOKENS]) for text in texts.mixed_traffic()]
    n_tokens = sum(timing["prompt_n"] for timing in timings)
    return n_tokens, 1e3 * n_tokens / sum(timing["prompt_ms"] for timing in timings)


def _seconds_idle_under_serve(bench: Bench, cache: Path) -> float:
    with proxying(PROGRAM, bench.model, "--dir", cache):
        return seconds_to(wait_until, lambda: _has_profile(cache), MAX_CALIBRATION_SECONDS)


def _seconds_until_quiet() -> float:
    """Return for how long the other threads of this process go on using the CPU."""
    began = last_busy = time.perf_counter()
    while time.perf_counter() < began + WATCH_SECONDS:
        before = time.process_time()
        time.sleep(TICK_SECONDS)
        if time.process_time() - before > TICK_SECONDS / 2:
            last_busy = time.perf_counter()
    return last_busy - began


def _measure_yielding(bench: Bench, cache: Path) -> Row:
    """Tell an idle host of a request every few seconds, throughout a calibration."""
    host = Host(bench.model, N_PROMPT_TOKENS)
    delays = []
    with pykvseq.attach(host.llm, cache) as attached:
        for _ in range(MAX_CALIBRATION_SECONDS // SECONDS_BETWEEN_REQUESTS):
            time.sleep(SECONDS_BETWEEN_REQUESTS)
            with attached._busy():
                delays.append(1e3 * _seconds_until_quiet())
            if _has_profile(cache):
                break
    return {"requests": len(delays), "mean ms": sum(delays) / len(delays), "longest ms": max(delays)}


def _measure_levels(bench: Bench, cache: Path) -> Table:
    n_tokens = bench.size(2048, quick=160)
    documents = bench.documents()
    samples = []
    for text in documents:
        prompt = Prompt(bench, bench.model, text, n_tokens)
        sample = {}
        for level, baseline in BASELINE_OF_LEVEL.items():
            sample[level] = prompt.round_trip(level, cache)
            sample[baseline] = prompt.round_to(baseline)
        samples.append(sample)
    rows = [{"method": method} | summarize([sample[method] for sample in samples]) for method in samples[0]]
    return Table(rows, bench.model.stem, texts.names_of(documents), note=f"Prompts of {n_tokens:,} tokens.")


def measure(bench: Bench) -> Tables:
    filled = bench.uncalibrated_cache()
    n_tokens, prefill_rate = _store_traffic(bench, filled)
    idle, interrupted = (shutil.copytree(filled, bench.scratch / name) for name in ("idle", "interrupted"))
    seconds_by_way = {
        "`cache compact`, which also compresses": seconds_to(kvseq, "cache", "compact", "--dir", filled),
        "idle under `kvseq serve`": _seconds_idle_under_serve(bench, idle),
    }
    costs: list[Row] = [
        {"calibrated by": way, "seconds": seconds, "tokens prefilled in that time": round(seconds * prefill_rate)}
        for way, seconds in seconds_by_way.items()
    ]
    traffic = f"{n_tokens:,} tokens of prose, code and chat"
    return {
        "automatic_cost": Table(costs, bench.model.stem, traffic),
        "automatic_fidelity": _measure_levels(bench, idle),
        "automatic_yielding": Table([_measure_yielding(bench, interrupted)], bench.model.stem, traffic),
    }
