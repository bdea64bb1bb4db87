"""Interleaved conversations on one system prompt, under one disk cap, with a restart after each round of turns."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from harness.bench import Bench
from harness.commands import run_module
from harness.host import Host
from report.results import Row, Tables

from peers import hosts

# The context has room for the token that is generated after the longest prompt.
N_SPARE_CELLS = 8


def serve_round(job: dict[str, Any]) -> dict[str, int]:
    """Answer one turn of each conversation. A file that is deleted within its own turn does not count as written."""
    folder = Path(job["folder"])
    host = hosts.start(job["peer"], Path(job["model"]), job["n_ctx"], folder, job["max_bytes"])
    bytes_written = 0
    for conversation, prompt in enumerate(job["prompts"]):
        files_before = hosts.files_in(folder)
        host.ask(prompt)
        host.persist(str(conversation))
        for path, version in hosts.files_in(folder).items():
            if files_before.get(path) != version:
                bytes_written += version.size
    return {"n_evaluated": host.n_evaluated(), "bytes_written": bytes_written}


def _measure_peer(bench: Bench, peer: str, rounds: list[list[list[int]]], max_bytes: int) -> Row:
    folder = bench.empty_cache()
    job = {
        "peer": peer,
        "model": str(bench.model),
        "n_ctx": len(rounds[-1][0]) + N_SPARE_CELLS,
        "folder": str(folder),
        "max_bytes": max_bytes,
    }
    runs = [run_module(__name__, json.dumps(job | {"prompts": prompts})) for prompts in rounds]
    shutil.rmtree(folder)
    return {
        "peer": peer,
        "tokens prefilled": sum(run.report["n_evaluated"] for run in runs),
        "MB written": sum(run.report["bytes_written"] for run in runs) / 1e6,
        "peak memory MB": max(run.peak_bytes for run in runs) / 1e6,
    }


def raw_bytes(bench: Bench, prompt: list[int]) -> int:
    host = Host(bench.model, len(prompt) + N_SPARE_CELLS)
    host.prefill(prompt)
    host.save(bench.scratch / "state")
    host.close()
    return (bench.scratch / "state").stat().st_size


def measure(bench: Bench) -> Tables:
    n_conversations = bench.size(6, quick=3)
    n_turns = bench.size(4, quick=1)
    n_system = bench.size(600, quick=256)
    n_per_turn = bench.size(128, quick=32)
    n_raw_that_fit = bench.size(4, quick=2)

    n_own = n_turns * n_per_turn
    n_distinct = n_system + n_conversations * n_own
    tokens = bench.tokens(n_distinct)
    starts = range(n_system, n_distinct, n_own)
    rounds = []
    for turn in range(1, n_turns + 1):
        rounds.append([tokens[:n_system] + tokens[start : start + turn * n_per_turn] for start in starts])

    max_bytes = n_raw_that_fit * raw_bytes(bench, rounds[-1][0])
    rows = [_measure_peer(bench, peer, rounds, max_bytes) for peer in hosts.PEERS]
    note = f"The cap is {max_bytes / 1e6:.0f} MB. At least {n_distinct:,} tokens must be prefilled."
    return {"conversations": bench.table(rows, note)}


if __name__ == "__main__":
    print(json.dumps(serve_round(json.loads(sys.argv[1]))))
