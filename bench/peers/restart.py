"""One long prompt after a restart: each peer's bytes, fidelity and time to the first token."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import peers
from common import Rows, empty_cache, native

PREFIX, NEXT, QUOTE = 2048, 160, 96  # as in `kvseq measure`
MOST_WINDOWS, RESTARTS, NO_CAP = 3, 3, 1 << 40


def measure_window(model: Path, window: list[int], scratch: Path) -> dict[str, dict[str, float]]:
    prompt, tail = window[:PREFIX], window[PREFIX:] + window[PREFIX * 3 // 10 :][:QUOTE]
    n_ctx, state = PREFIX + NEXT + QUOTE, scratch / "state"
    plain, began = peers.Host(model, n_ctx), time.perf_counter()
    plain.ask(prompt)
    found = {"prefill": {"bytes": 0.0, "KL": 0.0, "first token s": time.perf_counter() - began}}
    plain.save(state)
    reference = llama_cpp.Llama.logits_to_logprobs(plain.logits_after(PREFIX, tail))

    def error_of(host: peers.Host) -> float:
        odds = llama_cpp.Llama.logits_to_logprobs(host.logits_after(PREFIX, tail))
        return float((np.exp(reference) * (reference - odds)).sum(1).mean())

    for name in peers.NAMES[1:]:
        folder, seconds = empty_cache(scratch), []
        for run in range(1 + RESTARTS):
            host, began = peers.start(name, model, n_ctx, folder, NO_CAP), time.perf_counter()
            host.ask(prompt)
            seconds.append(time.perf_counter() - began)
            assert run == 0 or host.evaluated() <= 2, name
            host.keep("only")
        size = sum(size for size, _ in peers.files_in(folder).values())
        found[name] = {"bytes": size, "KL": error_of(host), "first token s": min(seconds[1:])}
    for bits in (4, 3, 2):  # rounded in place, so it has no time
        (size_of,) = native("turboquant", model, state, scratch / "rounded", bits)
        plain.load(scratch / "rounded")
        found[f"TurboQuant {bits}"] = size_of | {"KL": error_of(plain)}
    return found


def measure(model: Path, tokens: list[int], scratch: Path) -> Rows:
    starts = range(0, len(tokens) - PREFIX - NEXT + 1, PREFIX + NEXT)[:MOST_WINDOWS]
    windows = [measure_window(model, tokens[at:][: PREFIX + NEXT], scratch) for at in starts]
    means = {
        name: {key: statistics.mean(w[name][key] for w in windows) for key in row} for name, row in windows[0].items()
    }
    raw, rows = means["slot file"], []
    for name, mean in means.items():
        row: dict[str, Any] = {
            "peer": name,
            "MB": mean["bytes"] / 1e6,
            "bits per value": 16 * mean["bytes"] / raw["bytes"],
        }
        row |= {"KL": mean["KL"], "first token s": mean.get("first token s"), "beats a raw file below MB/s": None}
        if name.startswith("kvseq") and (later := mean["first token s"] - raw["first token s"]) > 0:
            row["beats a raw file below MB/s"] = (raw["bytes"] - mean["bytes"]) / 1e6 / later
        rows.append(row)
    return rows
