"""The patched llama-server beside the unpatched one, over HTTP. It uses the profile in KVSEQ_DIR, if there is one."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

from common import ROOT, Rows, empty_cache, print_tables
from llama_server import Server, serving, wait_until

import pykvseq

PLAIN = ROOT / "build" / "plain-server" / "bin" / "llama-server"
TOPICS = ["a lighthouse keeper", "how bread rises", "the causes of inflation", "sorting a list in Python"]


def gaps_during(server: Server, action: Callable[[], object]) -> list[float]:
    """Return the milliseconds between another slot's tokens while `action` runs."""
    times: list[float] = []
    done = threading.Event()

    def listen() -> None:
        with server.stream("Once upon a time", 1500, cache_prompt=False) as stream:
            for _ in itertools.takewhile(lambda _: not done.is_set(), stream):
                times.append(time.perf_counter())

    listener = threading.Thread(target=listen)
    listener.start()
    wait_until(lambda: len(times) > 20)
    first = len(times) - 1
    action()
    done.set()
    listener.join()
    return [1000 * (b - a) for a, b in itertools.pairwise(times[first:])]


class Bench:
    def __init__(self, model: Path, text: str, scratch: Path, _out: Path) -> None:
        self.model, self.text, self.scratch = model, text, scratch

    def plain(self, *flags: object) -> contextlib.AbstractContextManager[Server]:
        return serving(self.model, *flags, program=PLAIN, kvseq=False)

    def patched(self, folder: Path, *flags: object) -> contextlib.AbstractContextManager[Server]:
        return serving(self.model, "--kvseq-dir", folder, *flags)

    def miss(self) -> Rows:
        """A 2,048-token request to a new server, the best of three"""

        def seconds(starting: contextlib.AbstractContextManager[Server]) -> float:
            with starting as server:
                prompt, began = server.tokenize(self.text)[:2048], time.perf_counter()
                server.complete(prompt)
                return time.perf_counter() - began

        folders = [empty_cache(self.scratch) for _ in range(3)]
        trials = [[seconds(s) for s in (self.plain(), self.patched(f), self.patched(f))] for f in folders]
        plain, miss, hit = map(min, zip(*trials, strict=True))
        return [
            {"unpatched s": plain, "miss s": miss, "hit s": hit, "miss ratio": miss / plain, "speed-up": plain / hit}
        ]

    def stalls(self) -> Rows:
        """Another slot's gaps between tokens, while 2,048 tokens are handled"""
        folder, gaps = empty_cache(self.scratch), {}
        with self.plain("-np", 2, "-c", 8192) as server:
            prompt = server.tokenize(self.text)[:2048]
            gaps["unpatched, idle"] = gaps_during(server, lambda: time.sleep(1))
            gaps["unpatched, prefill"] = gaps_during(server, lambda: server.complete(prompt))
        with self.patched(folder, "-np", 2, "-c", 8192) as server:
            stream = server.stream(prompt, 1500)
            next(stream)

            def save() -> None:
                stream.close()
                wait_until(lambda: pykvseq.Store(folder).stats()["tokens"] >= 2048)

            gaps["save"] = gaps_during(server, save)
        with self.patched(folder, "-np", 2, "-c", 8192) as server:
            gaps["restore"] = gaps_during(server, lambda: server.complete(prompt))
        return [
            {"during": name, "tokens": len(found), "median ms": statistics.median(found), "longest ms": max(found)}
            for name, found in gaps.items()
        ]

    def turns(self) -> Rows:
        """Saving a turn of 32 tokens, the median of nine"""
        rows = []
        for end in (800, 8000):
            folder, trials = empty_cache(self.scratch), []
            store = pykvseq.Store(folder)
            with self.patched(folder, "-np", 1, "-c", 8192) as server:
                tokens = server.tokenize(self.text)
                for count in range(end - 9 * 32, end + 1, 32):
                    before = store.stats()["bytes"]
                    server.complete(tokens[:count])
                    began = time.perf_counter()
                    server.http.get("/slots")  # waits for the thread that serves all slots
                    blocked = time.perf_counter() - began
                    while (after := store.stats())["tokens"] < count:
                        time.sleep(0.01)
                    trials.append(
                        (1000 * blocked, 1000 * (time.perf_counter() - began), (after["bytes"] - before) / 1000)
                    )
            names = "server blocked ms", "on disk after ms", "kB written"
            rows.append(
                {"tokens": end} | dict(zip(names, map(statistics.median, zip(*trials[1:], strict=True)), strict=True))
            )
        return rows

    def drafter(self) -> Rows:
        """Greedy answers of up to 200 tokens to four questions, in tokens a second, the best of three"""

        def rate(starting: contextlib.AbstractContextManager[Server]) -> float:
            with starting as server:
                answers = [server.chat([{"role": "user", "content": f"Write about {topic}."}], 200) for topic in TOPICS]
            return float(1000 * sum(a["predicted_n"] for a in answers) / sum(a["predicted_ms"] for a in answers))

        def trial(level: str) -> list[float]:
            folder, flags = empty_cache(self.scratch), ("--spec-type", "kvseq-trie", "--kvseq-level", level)
            with self.patched(folder, "--kvseq-level", "replay") as server:
                server.complete(server.tokenize(self.text)[:1000])  # other text to draft from, wrongly
            return [rate(s) for s in (self.plain(), self.patched(folder, *flags), self.patched(folder, *flags))]

        rows: Rows = []
        for level in ("lossless", "high"):  # after a lossy restore, a greedy answer may not be the one seen before
            plain, novel, again = map(max, zip(*(trial(level) for _ in range(3)), strict=True))
            rates = {"level": level, "unpatched": plain, "novel": novel, "asked again": again}
            rows.append(rates | {"novel ratio": novel / plain, "speed-up": again / plain})
        return rows


if __name__ == "__main__":
    print_tables(__doc__, Bench, ["miss", "stalls", "turns", "drafter"])
