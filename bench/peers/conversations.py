"""Interleaved conversations on one system prompt, with a restart after each round of turns, under one disk cap."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import peers
from common import Rows, empty_cache, run_measured

SYSTEM, TURN, N_TURNS, N_CONVERSATIONS = 600, 128, 4, 6
LONGEST = SYSTEM + N_TURNS * TURN
CAP = 4  # whole conversations, raw


def serve(job: dict[str, Any]) -> dict[str, int]:
    """Be one process's life. A file that is deleted within its own turn does not count as written."""
    folder, written = Path(job["folder"]), 0
    host = peers.start(job["peer"], Path(job["model"]), LONGEST + 8, folder, job["cap"])
    for number, prompt in enumerate(job["prompts"]):
        before = peers.files_in(folder)
        host.ask(prompt)
        host.keep(str(number))
        written += sum(stamp[0] for path, stamp in peers.files_in(folder).items() if before.get(path) != stamp)
    return {"evaluated": host.evaluated(), "written": written}


def measure(model: Path, tokens: list[int], scratch: Path) -> Rows:
    own = [tokens[SYSTEM + number * N_TURNS * TURN :] for number in range(N_CONVERSATIONS)]
    sample = peers.Host(model, LONGEST + 8)
    sample.ask(tokens[:LONGEST])
    sample.save(scratch / "state")
    cap, rows = CAP * (scratch / "state").stat().st_size, []
    for name in peers.NAMES:
        job, lives = {"peer": name, "model": str(model), "folder": str(empty_cache(scratch)), "cap": cap}, []
        for turn in range(1, N_TURNS + 1):
            prompts = [tokens[:SYSTEM] + each[: turn * TURN] for each in own]
            lives.append(run_measured(sys.executable, __file__, json.dumps(job | {"prompts": prompts})))
        rows.append(
            {
                "peer": name,
                "cap MB": cap / 1e6,
                "tokens prefilled": sum(life["evaluated"] for life in lives),
                "MB written": sum(life["written"] for life in lives) / 1e6,
                "peak memory MB": max(life["peak_bytes"] for life in lives) / 1e6,
            }
        )
    return rows


if __name__ == "__main__":
    print(json.dumps(serve(json.loads(sys.argv[1]))))
