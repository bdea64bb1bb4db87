"""What the way that a prompt was stored does to its size and fidelity. A prefix's last tokens get finer steps."""

from __future__ import annotations

from typing import NamedTuple

from harness import texts
from harness.bench import Bench
from harness.commands import kvseq_report, seconds_to
from harness.host import N_CONTINUATION, Host, Reference
from harness.texts import Text
from peers.hosts import Kvseq
from quantized_cache import round_cache
from report.results import Row, Tables, mean_row

MAX_BYTES = 1 << 34


class Way(NamedTuple):
    name: str
    turn_tokens: int
    n_stored: int
    hot_size: int | None = None


def _round_to_q5(bench: Bench, text: Text, n_tokens: int) -> Row:
    tokens = text.tokens(bench.model)
    host = Host(bench.model, n_tokens + N_CONTINUATION)
    host.prefill(tokens[:n_tokens])
    reference = Reference(host, tokens, n_tokens)
    round_cache(host.llm, "q5_0")
    return {"bits per value": 5.5, **reference.compare(host)}


def _store_and_restore(bench: Bench, text: Text, n_tokens: int, way: Way) -> Row:
    tokens = text.tokens(bench.model)
    folder = bench.empty_cache()
    n_ctx = way.n_stored + N_CONTINUATION
    writer = Kvseq(bench.model, n_ctx, folder, MAX_BYTES, "high", way.hot_size)
    for end in range(way.turn_tokens, way.n_stored + 1, way.turn_tokens):
        writer.ask(tokens[:end])
        writer.persist("chat")
    kvseq_report("cache", "compact", "--dir", folder)
    stats = kvseq_report("cache", "stats", "--dir", folder)
    reference = Reference(writer, tokens, n_tokens)

    reader = Kvseq(bench.model, n_ctx, folder, MAX_BYTES, "high")
    n_before = reader.n_evaluated()
    seconds = seconds_to(reader.ask, tokens[: n_tokens + 1])
    n_evaluated = reader.n_evaluated() - n_before
    bits = 16 * (1 - stats["bytes_saved_by_coding"] / stats["raw_bytes"])
    return {
        "bits per value": bits,
        **reference.compare(reader),
        "tokens evaluated": n_evaluated,
        "first token s": seconds,
    }


def measure(bench: Bench) -> Tables:
    n_tokens = bench.size(2048, quick=192)
    n_longer = n_tokens + n_tokens // 2
    ways = [
        Way("at once", n_tokens, n_tokens),
        Way(f"in turns of {n_tokens // 4}", n_tokens // 4, n_tokens),
        Way(f"in turns of {n_tokens // 16}", n_tokens // 16, n_tokens),
        Way(f"in turns of {n_tokens // 16}, with no raw tier", n_tokens // 16, n_tokens, hot_size=0),
        Way(f"as the start of {n_longer:,}", n_longer, n_longer),
    ]
    documents = bench.documents()
    rows = [{"stored": "q5_0"} | mean_row([_round_to_q5(bench, text, n_tokens) for text in documents])]
    for way in ways:
        samples = [_store_and_restore(bench, text, n_tokens, way) for text in documents]
        rows.append({"stored": way.name} | mean_row(samples))
    table = bench.table(rows, note=f"Prefixes of {n_tokens:,} tokens.")
    table.text = texts.names_of(documents)
    return {"turns": table}
