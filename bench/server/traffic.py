"""Five clients' traffic, with restarts, on the plain llama-server, the patched one, and `kvseq serve`."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import smolvlm
import tiny_models
from harness.bench import Bench
from llama_server import Server, proxying, serving
from report.results import BenchError, Row, Rows, Tables

import pykvseq
from server.clients import Client, Script

PLAIN, PATCHED, PROXY = "plain", "`--kvseq`", "`serve`"
SERVERS = PLAIN, PATCHED, PROXY
REQUESTS_BETWEEN_RESTARTS = 3
FLAGS = ("-c", 8192)
# With one slot, every prompt meets the last one's KV, which is the only one that --cache-reuse looks at.
BEST_PLAIN_FLAGS = ("--cache-reuse", 16, "-np", 1)
_PROSE_CHARACTERS = 40_000


class Cost(NamedTuple):
    n_evaluated: int
    seconds: float
    store_bytes: int


def _model_and_flags(bench: Bench, client: Client) -> tuple[Path, tuple[object, ...]]:
    if not client.sends_images:
        return bench.model, FLAGS
    if bench.inputs.is_quick:
        return bench.model, (*FLAGS, "--mmproj", tiny_models.projector(bench.scratch / "projector.gguf", side=8))
    model, projector = smolvlm.fetch()
    return model, (*FLAGS, "--mmproj", projector, "--image-max-tokens", 64)


def _start(bench: Bench, client: Client, name: str, cache: Path) -> contextlib.AbstractContextManager[Server]:
    model, flags = _model_and_flags(bench, client)
    if name == PATCHED:
        return serving(model, *flags, "--kvseq-dir", cache)
    if name == PROXY:
        return proxying(bench.inputs.plain_server, model, *flags, "--dir", cache)
    return serving(model, *flags, *BEST_PLAIN_FLAGS, program=bench.inputs.plain_server, kvseq=False)


def _replay(bench: Bench, client: Client, name: str) -> Cost:
    cache = bench.uncalibrated_cache()
    requests = bench.size(client.requests, quick=client.requests[: 2 * REQUESTS_BETWEEN_RESTARTS])
    n_evaluated, seconds = 0, 0.0
    for first in range(0, len(requests), REQUESTS_BETWEEN_RESTARTS):
        with _start(bench, client, name, cache) as server:
            n_at_start = server.metric("prompt_tokens_total")
            began = time.perf_counter()
            for chat in requests[first : first + REQUESTS_BETWEEN_RESTARTS]:
                server.chat(chat, 1, reuse_edits=client.reuses_edits, logit_bias=[[" the", 100]])
            seconds += time.perf_counter() - began
            # This is llama-server's own count, so it includes whatever the proxy has had evaluated.
            n_evaluated += int(server.metric("prompt_tokens_total") - n_at_start)
    return Cost(n_evaluated, seconds, 0 if name == PLAIN else pykvseq.Store(cache).stats()["bytes"])


def _rows(client: str, costs: dict[str, Cost]) -> Rows:
    def row(name: str) -> Row:
        cost = costs[name]
        return {
            "client": client if name == PLAIN else None,
            "server": name,
            "tokens evaluated": cost.n_evaluated,
            "% of plain": 100 * cost.n_evaluated / costs[PLAIN].n_evaluated,
            "time to first tokens s": cost.seconds,
            "store MB": cost.store_bytes / 1e6 or None,
        }

    return [row(name) for name in costs]


def _total(costs: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def measure(bench: Bench) -> Tables:
    if not bench.inputs.plain_server.exists():
        raise BenchError(f"there is no unpatched server at {bench.inputs.plain_server}: run `make plain-server`")
    if len(bench.text.content) < _PROSE_CHARACTERS:
        raise BenchError(f"the text has {len(bench.text.content)} characters, and this section needs 40,000")
    clients = Script(bench.text.content, scale=bench.size(1, quick=0.6)).clients()
    costs = {client.name: {name: _replay(bench, client, name) for name in SERVERS} for client in clients}
    costs["All"] = {name: _total([of_client[name] for of_client in costs.values()]) for name in SERVERS}
    rows = [row for client, of_client in costs.items() for row in _rows(client, of_client)]
    return {"traffic": bench.table(rows, note=bench.size("Images go to SmolVLM-256M-Instruct.", quick=None))}
