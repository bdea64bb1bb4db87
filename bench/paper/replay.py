"""The size of a prompt at the `replay` level, beside that of its text under xz."""

from __future__ import annotations

import lzma

from harness.bench import Bench
from harness.commands import kvseq
from harness.host import Host
from harness.texts import Text
from report.results import Table, Tables


def measure(bench: Bench) -> Tables:
    n_characters = bench.size(20_000, quick=400)
    state = bench.scratch / "state"
    packed = bench.scratch / "state.kvsq"
    rows = []
    for document in bench.documents():
        text = Text(document.name, document.content[:n_characters])
        tokens = text.tokens(bench.model)
        host = Host(bench.model, len(tokens))
        host.prefill(tokens)
        host.save(state)
        host.close()
        kvseq("compress", state, "-m", bench.model, "--dir", bench.scratch, "--level", "replay", "-o", packed)
        rows.append(
            {
                "text": text.name,
                "replay bytes": packed.stat().st_size,
                "xz -9 bytes": len(lzma.compress(text.content.encode(), preset=9)),
            }
        )
    return {"replay": Table(rows, bench.model.stem)}
