"""A recent prompt, saved to and restored from the raw tier, beside llama.cpp's own slot file in the same run."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from harness.bench import Bench
from harness.commands import kvseq, seconds_to
from harness.host import Host
from llama_server import PROGRAM, Server, proxying, serving
from report.results import Row, Tables

import pykvseq

N_SPARE_CELLS = 128

Running = AbstractContextManager[Server]


def _median_seconds(n_runs: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(n_runs))


def _row(host: str, step: str, seconds: float, own_seconds: float) -> Row:
    return {
        "host": host,
        "step": step,
        "with kvseq s": seconds,
        "slot file s": own_seconds,
        "ratio": seconds / own_seconds,
    }


def _measure_python(bench: Bench, filled: Path, prompt: list[int], n_runs: int, *, flash_attention: bool) -> list[Row]:
    """Time only the calls that move the state."""
    host = Host(bench.model, len(prompt) + N_SPARE_CELLS, flash_attention=flash_attention)
    slot = bench.scratch / "slot"
    with pykvseq.attach(host.llm, filled):
        host.ask(prompt)
        own_save = _median_seconds(n_runs, lambda: seconds_to(host.save, slot))

    tokens = np.array(prompt, np.int32)
    own_restores, saves, restores = [], [], []
    for _ in range(n_runs):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as folder, pykvseq.attach(host.llm, folder) as cache:
            session = cache._session
            assert session
            own_restores.append(seconds_to(host.load, slot))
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
        _row(name, "restore", statistics.median(restores), statistics.median(own_restores)),
    ]


def _slot_action(server: Server, action: str) -> None:
    server.http.post(f"/slots/0?action={action}", json={"filename": "slot"}).raise_for_status()


def _first_token_seconds(start: Callable[[], Running], prompt: list[int], *, from_slot_file: bool = False) -> float:
    """Time a whole request to a new server, which has answered only one short one."""
    with start() as server:
        server.complete(prompt[-8:])
        began = time.perf_counter()
        if from_slot_file:
            _slot_action(server, "restore")
        n_evaluated = server.complete(prompt)["prompt_n"]
        seconds = time.perf_counter() - began
    assert n_evaluated == 1, n_evaluated
    return seconds


def _measure_servers(bench: Bench, filled: Path, prompt: list[int], n_runs: int) -> list[Row]:
    flags = ("-c", len(prompt) + N_SPARE_CELLS, "-np", 1, "--cache-ram", 0, "--slot-save-path", bench.scratch)
    plain = functools.partial(serving, bench.model, *flags, kvseq=False)
    patched = functools.partial(serving, bench.model, *flags, "--kvseq-dir", filled)
    proxied = functools.partial(proxying, PROGRAM, bench.model, *flags, "--dir", filled)
    with patched() as server:
        server.complete(prompt)
        _slot_action(server, "save")

    own = _median_seconds(n_runs, lambda: _first_token_seconds(plain, prompt, from_slot_file=True))

    def row(host: str, start: Callable[[], Running]) -> Row:
        return _row(host, "first token", _median_seconds(n_runs, lambda: _first_token_seconds(start, prompt)), own)

    rows = [row("patched server", patched), row("kvseq serve", proxied)]
    kvseq("cache", "compact", "--dir", filled)
    return [*rows, row("patched server, once compressed", patched)]


def measure(bench: Bench) -> Tables:
    n_tokens = bench.size(8000, quick=600)
    n_runs = bench.size(9, quick=1)
    prompt = bench.tokens(n_tokens)[:n_tokens]
    filled = bench.empty_cache()
    rows = _measure_python(bench, filled, prompt, n_runs, flash_attention=True)
    rows += _measure_python(bench, filled, prompt, n_runs, flash_attention=False)
    rows += _measure_servers(bench, filled, prompt, n_runs)
    note = f"{n_tokens:,} tokens, the median of {n_runs} runs, with the files in the page cache."
    return {"raw_tier": bench.table(rows, note)}
