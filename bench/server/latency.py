"""The patched llama-server beside the unpatched one, over HTTP."""

from __future__ import annotations

import itertools
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from harness.bench import Bench
from harness.commands import seconds_to
from llama_server import Server, serving, wait_until
from report.results import BenchError, Row, Rows, Table, Tables

import pykvseq

TOPICS = ("a lighthouse keeper", "how bread rises", "the causes of inflation", "sorting a list in Python")
ONE_SLOT = ("-np", 1, "-c", 8192)
TWO_SLOTS = ("-np", 2, "-c", 8192)
# A stream of this many tokens outlasts whatever is measured during it.
N_STREAMED = 1500
# A stream's gaps count only after this many tokens, once it has settled.
N_WARM_UP = 20
N_PER_TURN = 32
SAVE_POLL_SECONDS = 0.01
SAVE_TIMEOUT_SECONDS = 120

Launch = AbstractContextManager[Server]


def _unpatched(bench: Bench, *flags: object) -> Launch:
    return serving(bench.model, *flags, program=bench.inputs.plain_server, kvseq=False)


def _patched(bench: Bench, cache: Path, *flags: object) -> Launch:
    return serving(bench.model, "--kvseq-dir", cache, *flags)


def _wait_until_stored(store: pykvseq.Store, n_tokens: int) -> None:
    deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
    while store.stats()["tokens"] < n_tokens:
        if time.monotonic() > deadline:
            raise BenchError(f"the server did not store {n_tokens} tokens in {SAVE_TIMEOUT_SECONDS} seconds")
        time.sleep(SAVE_POLL_SECONDS)


def _measure_first_request(bench: Bench, prompt: list[int]) -> Rows:
    def request_seconds(launch: Launch) -> float:
        with launch as server:
            return seconds_to(server.complete, prompt)

    unpatched = []
    miss = []
    hit = []
    for _ in range(bench.size(3, quick=1)):
        cache = bench.empty_cache()
        unpatched.append(request_seconds(_unpatched(bench)))
        miss.append(request_seconds(_patched(bench, cache)))
        hit.append(request_seconds(_patched(bench, cache)))
    return [
        {
            "unpatched s": min(unpatched),
            "miss s": min(miss),
            "hit s": min(hit),
            "hit speed-up": min(unpatched) / min(hit),
        }
    ]


def _gaps_during(name: str, server: Server, action: Callable[[], object]) -> Row:
    """Stream tokens from another slot while `action` runs, and return the gaps between them."""
    arrivals: list[float] = []
    is_done = threading.Event()

    def listen() -> None:
        with server.stream("Once upon a time", N_STREAMED, cache_prompt=False) as stream:
            for _ in stream:
                # The token that ends a stall may come after the action has returned, and must count.
                arrivals.append(time.perf_counter())
                if is_done.is_set():
                    break

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        wait_until(lambda: len(arrivals) > N_WARM_UP)
        first = len(arrivals) - 1
        action()
    finally:
        is_done.set()
        listener.join()
    gaps = [1e3 * (later - earlier) for earlier, later in itertools.pairwise(arrivals[first:])]
    return {"during": name, "gaps": len(gaps), "median ms": statistics.median(gaps), "longest ms": max(gaps)}


def _measure_gaps(bench: Bench, prompt: list[int]) -> Rows:
    rows = []
    with _unpatched(bench, *TWO_SLOTS) as server:
        rows.append(_gaps_during("nothing, unpatched", server, lambda: time.sleep(1)))
        rows.append(_gaps_during("a prefill, unpatched", server, lambda: server.complete(prompt)))

    cache = bench.empty_cache()
    with _patched(bench, cache, *TWO_SLOTS) as server:
        # The server saves a prompt when its request ends. So this one is prefilled now, and ended on cue.
        request = server.stream(prompt, N_STREAMED)
        next(request)

        def save() -> None:
            request.close()
            wait_until(lambda: pykvseq.Store(cache).stats()["tokens"] >= len(prompt))

        rows.append(_gaps_during("a save", server, save))
    with _patched(bench, cache, *TWO_SLOTS) as server:
        rows.append(_gaps_during("a restore", server, lambda: server.complete(prompt)))
    return rows


def _measure_turn(server: Server, store: pykvseq.Store, prompt: list[int]) -> dict[str, float]:
    bytes_before = store.stats()["bytes"]
    server.complete(prompt)
    began = time.perf_counter()
    server.http.get("/slots")  # This waits for the thread that serves all slots.
    blocked_seconds = time.perf_counter() - began
    _wait_until_stored(store, len(prompt))
    stored_seconds = time.perf_counter() - began
    return {
        "server blocked ms": 1e3 * blocked_seconds,
        "store grows by kB": (store.stats()["bytes"] - bytes_before) / 1e3,
        "on disk after ms": 1e3 * stored_seconds,
    }


def _measure_turns(bench: Bench, tokens: list[int]) -> Row:
    """Return the median cost of saving the last few turns of a conversation that has these tokens."""
    n_turns = bench.size(9, quick=2)
    n_history = len(tokens) - n_turns * N_PER_TURN
    cache = bench.empty_cache()
    store = pykvseq.Store(cache)
    with _patched(bench, cache, *ONE_SLOT) as server:
        server.complete(tokens[:n_history])
        _wait_until_stored(store, n_history)
        ends = range(n_history + N_PER_TURN, len(tokens) + 1, N_PER_TURN)
        turns = [_measure_turn(server, store, tokens[:end]) for end in ends]
    medians = {column: statistics.median(turn[column] for turn in turns) for column in turns[0]}
    return {"tokens so far": len(tokens), **medians}


def _generation_rate(bench: Bench, launch: Launch) -> float:
    """Return the tokens a second of greedy answers about `TOPICS`."""
    n_tokens = bench.size(200, quick=8)
    with launch as server:
        answers = [server.chat([{"role": "user", "content": f"Write about {topic}."}], n_tokens) for topic in TOPICS]
    seconds = sum(answer["predicted_ms"] for answer in answers) / 1e3
    return float(sum(answer["predicted_n"] for answer in answers) / seconds)


def _measure_drafter(bench: Bench, other_text: list[int]) -> Rows:
    levels = ("lossless", "high")
    unpatched = []
    novel: dict[str, list[float]] = {level: [] for level in levels}
    repeated: dict[str, list[float]] = {level: [] for level in levels}
    for _ in range(bench.size(3, quick=1)):
        unpatched.append(_generation_rate(bench, _unpatched(bench)))
        for level in levels:
            cache = bench.empty_cache()
            # The store starts with other text, so that the drafter has something to guess wrongly from.
            with _patched(bench, cache, "--kvseq-level", "replay") as server:
                server.complete(other_text)
            flags = ("--spec-type", "kvseq-trie", "--kvseq-level", level)
            novel[level].append(_generation_rate(bench, _patched(bench, cache, *flags)))
            repeated[level].append(_generation_rate(bench, _patched(bench, cache, *flags)))
    return [
        {
            "level": level,
            "unpatched": max(unpatched),
            "novel text": max(novel[level]),
            "asked again": max(repeated[level]),
            "speed-up": max(repeated[level]) / max(unpatched),
        }
        for level in levels
    ]


def measure(bench: Bench) -> Tables:
    if not bench.inputs.plain_server.exists():
        raise BenchError(f"there is no unpatched server at {bench.inputs.plain_server}: run `make plain-server`")
    conversation_lengths = bench.size([800, 8000], quick=[256])
    tokens = bench.tokens(max(conversation_lengths))
    prompt = tokens[: bench.size(2048, quick=256)]
    other_text = tokens[: bench.size(1000, quick=64)]
    return {
        "server_first_request": bench.table(_measure_first_request(bench, prompt)),
        "server_gaps": bench.table(_measure_gaps(bench, prompt)),
        "server_turns": bench.table([_measure_turns(bench, tokens[:length]) for length in conversation_lengths]),
        "server_drafter": Table(_measure_drafter(bench, other_text), bench.model.stem),
    }
