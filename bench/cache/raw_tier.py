"""A recent prompt, saved to and restored from the raw tier, beside llama.cpp's own slot file in the same run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from harness.bench import Bench
from harness.commands import kvseq, seconds_to
from harness.host import Host
from llama_server import PROGRAM, Server, proxying, serving, wait_until
from report.results import Row, Tables

import pykvseq

N_SPARE_CELLS = 128


def _median_seconds(n_runs: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(n_runs))


def _row(host: str, step: str, seconds: float, own_seconds: float) -> Row:
    return {"host": host, "step": step, "kvseq s": seconds, "slot file s": own_seconds, "ratio": seconds / own_seconds}


def _measure_python(bench: Bench, prompt: list[int], n_runs: int, *, flash_attention: bool) -> list[Row]:
    """Time only the calls that move the state."""
    host = Host(bench.model, len(prompt) + N_SPARE_CELLS, flash_attention=flash_attention)
    slot = bench.scratch / "slot"
    host.prefill(prompt)
    own_save = _median_seconds(n_runs, lambda: seconds_to(host.save, slot))
    own_restore = _median_seconds(n_runs, lambda: host.llm.reset() or seconds_to(host.load, slot))

    tokens = host.llm.input_ids[: len(prompt)].astype("int32")
    saves, restores = [], []
    for _ in range(n_runs):
        with pykvseq.attach(host.llm, bench.empty_cache()) as cache:
            session = cache._session
            assert session
            host.load(slot)
            saves.append(seconds_to(session.save, tokens))
            session.flush()
            session.begin(tokens, 0)
            began = time.perf_counter()
            assert session.advance(0).n_ready == len(prompt) - 1
            restores.append(time.perf_counter() - began)
    host.close()
    name = "Python" if flash_attention else "Python, V transposed"
    return [
        _row(name, "save", statistics.median(saves), own_save),
        _row(name, "restore", statistics.median(restores), own_restore),
    ]


def _slot_action(server: Server, action: str) -> None:
    server.http.post(f"/slots/0?action={action}", json={"filename": "slot"}).raise_for_status()


def _first_token_seconds(server: Server, prompt: list[int], *, from_slot_file: bool) -> float:
    _slot_action(server, "erase")
    began = time.perf_counter()
    if from_slot_file:
        _slot_action(server, "restore")
    n_evaluated = server.complete(prompt)["prompt_n"]
    seconds = time.perf_counter() - began
    assert n_evaluated == 1, n_evaluated
    return seconds


def _hot_tokens(cache: Path) -> int:
    return sum(model["hot_tokens"] for model in pykvseq.Store(cache).stats()["models"])


def _measure_servers(bench: Bench, prompt: list[int], n_runs: int) -> list[Row]:
    """Time a whole request, with the slot's restore if there is no cache."""
    flags = ("-c", len(prompt) + N_SPARE_CELLS, "-np", 1, "--cache-ram", 0, "--slot-save-path", bench.scratch)
    cache = bench.empty_cache()

    def first_token(server: Server, *, from_slot_file: bool = False) -> float:
        return _median_seconds(n_runs, lambda: _first_token_seconds(server, prompt, from_slot_file=from_slot_file))

    with serving(bench.model, *flags, "--kvseq-dir", cache) as server:
        server.complete(prompt)
        _slot_action(server, "save")
        wait_until(lambda: _hot_tokens(cache) >= len(prompt))
        raw = first_token(server)
    with serving(bench.model, *flags, kvseq=False) as server:
        own = first_token(server, from_slot_file=True)
    with proxying(PROGRAM, bench.model, *flags, "--dir", cache) as server:
        through_serve = first_token(server)
    kvseq("cache", "compact", "--dir", cache)
    with serving(bench.model, *flags, "--kvseq-dir", cache) as server:
        compressed = first_token(server)
    return [
        _row("patched server", "first token", raw, own),
        _row("kvseq serve", "first token", through_serve, own),
        _row("patched server, once compressed", "first token", compressed, own),
    ]


def measure(bench: Bench) -> Tables:
    n_tokens = bench.size(8000, quick=600)
    n_runs = bench.size(5, quick=1)
    prompt = bench.tokens(n_tokens)[:n_tokens]
    rows = _measure_python(bench, prompt, n_runs, flash_attention=True)
    rows += _measure_python(bench, prompt, n_runs, flash_attention=False)
    rows += _measure_servers(bench, prompt, n_runs)
    note = f"{n_tokens:,} tokens, the median of {n_runs} runs, with the files in the page cache."
    return {"raw_tier": bench.table(rows, note)}
