"""`make compare`: kvseq beside its peers, on any model and text. Without a profile, it calibrates first."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import conversations
import peers
import recall
import restoring
from common import COMMAND, Rows, empty_cache, kvseq, native, print_tables, run_measured, write_prose
from plots import plot_peers

import pykvseq

LEAST_TOKENS = 4000


class Bench:
    def __init__(self, model: Path, text: str, scratch: Path, out: Path) -> None:
        self.model, self.text, self.scratch, self.out = model, text, scratch, out
        host = peers.Host(model, 512)
        self.tokens = host.llm.tokenize(text.encode())
        if len(self.tokens) < LEAST_TOKENS:
            sys.exit(f"the text has {len(self.tokens)} tokens, and this needs {LEAST_TOKENS}")
        host.ask(self.tokens[:8])
        if not pykvseq.inspect(pykvseq.compress(bytes(host.llm.save_state().llama_state), model)).get("profile"):
            kvseq("calibrate", "-m", model)

    def restoring(self) -> Rows:
        """A prompt of 2,048 tokens after a restart, with the files in the page cache"""
        rows = restoring.measure(self.model, self.tokens, self.scratch)
        plot_peers(rows, self.out / "peers.png")
        return rows

    def conversations(self) -> Rows:
        """Six conversations of four turns, with a restart after each round"""
        return conversations.measure(self.model, self.tokens, self.scratch)

    def recall(self) -> Rows:
        """Planted facts that are recalled exactly"""
        return recall.measure(self.model, self.tokens, self.scratch)

    def growth(self) -> Rows:
        """`kvseq run` at `high` as the prompt grows. Memory is beyond that of an uncached run"""
        rows = []
        for n_tokens in (800, 8000):
            prompt = write_prose(self.scratch / "prompt", self.model, n_tokens, self.text)
            folder, runs = empty_cache(self.scratch), []
            for flags in (["--no-cache"], [], []):
                words, began = ["run", "-m", self.model, "-f", prompt, "-n", 1], time.perf_counter()
                runs.append(run_measured(COMMAND, *words, "--dir", folder, "--json", *flags))
                runs[-1]["other_seconds"] = time.perf_counter() - began - runs[-1]["first_token_seconds"]
            plain, miss, hit = runs
            stats = kvseq("cache", "stats", "--dir", folder)
            rows.append(
                {
                    "tokens": plain["prompt_tokens"],
                    "raw MB": stats["raw_bytes"] / 1e6,
                    "stored MB": stats["bytes"] / 1e6,
                }
                | {
                    f"{name} s": run["first_token_seconds"]
                    for name, run in zip(("uncached", "miss", "hit"), runs, strict=True)
                }
                | {"save s": miss["other_seconds"] - plain["other_seconds"]}
                | {
                    f"{name} memory MB": (run["peak_bytes"] - plain["peak_bytes"]) / 1e6
                    for name, run in (("save", miss), ("restore", hit))
                }
            )
        return rows

    def large(self) -> Rows:
        """A synthetic state with an 8B model's shape, in memory"""
        return [row for n_tokens in (3200, 32000) for row in native("growth", n_tokens, "high")]


if __name__ == "__main__":
    print_tables(__doc__, Bench, ["restoring", "conversations", "recall", "growth", "large"])
