"""The time and memory of `kvseq run` at `high`, as the prompt grows."""

from __future__ import annotations

from harness.bench import Bench
from harness.commands import COMMAND, Measured, kvseq_report, run_measured
from report.results import Row, Tables


def _seconds_outside_the_prompt(run: Measured) -> float:
    """Return the time that a run spent loading the model and, if it had something to save, saving."""
    return run.seconds - float(run.report["first_token_seconds"])


def _measure_length(bench: Bench, n_tokens: int) -> Row:
    prompt = bench.text.shortened(bench.model, n_tokens).write(bench.scratch / "prompt.txt")
    cache = bench.empty_cache()
    command = [COMMAND, "run", "-m", bench.model, "-f", prompt, "-n", 1, "--dir", cache, "--json"]
    uncached = run_measured(*command, "--no-cache")
    miss = run_measured(*command)
    hit = run_measured(*command)
    stats = kvseq_report("cache", "stats", "--dir", cache)
    return {
        "tokens": uncached.report["prompt_tokens"],
        "raw MB": stats["raw_bytes"] / 1e6,
        "stored MB": stats["bytes"] / 1e6,
        "uncached s": uncached.report["first_token_seconds"],
        "miss s": miss.report["first_token_seconds"],
        "hit s": hit.report["first_token_seconds"],
        "save s": _seconds_outside_the_prompt(miss) - _seconds_outside_the_prompt(uncached),
        "memory to save MB": (miss.peak_bytes - uncached.peak_bytes) / 1e6,
        "memory to restore MB": (hit.peak_bytes - uncached.peak_bytes) / 1e6,
    }


def measure(bench: Bench) -> Tables:
    lengths = bench.size([800, 8000], quick=[200])
    return {"growth": bench.table([_measure_length(bench, n_tokens) for n_tokens in lengths])}
