"""The README's table, which is an extract of the `fidelity` table."""

from __future__ import annotations

import dataclasses

from report.markdown import format_cell
from report.results import Table

# Each lossy level promises a KL no greater than that of one of llama.cpp's cache types.
BASELINE_OF_LEVEL = {"high": "q5_0", "compact": "q4_0"}
NO_PROFILE_SUFFIX = ", no profile"


def headline(fidelity: Table) -> Table:
    measured = {row["method"]: row for row in fidelity.rows}
    rows = []
    for level, baseline_name in BASELINE_OF_LEVEL.items():
        baseline = measured[baseline_name]
        baseline_bits = format_cell("bits per value", baseline["bits per value"])
        baseline_text = f"{format_cell('KL', baseline['KL'])} ({baseline_name}, {baseline_bits} bits)"
        for label, method in ((f"{level}, calibrated", level), (f"{level}, not calibrated", level + NO_PROFILE_SUFFIX)):
            rows.append((label, measured[method], baseline_text))
    rows.append(("lossless", measured["lossless"], ""))
    extract = [
        {
            "level": label,
            "bits per value": row["bits per value"],
            "KL": row["KL"],
            "KL of llama.cpp's cache type": baseline_text,
            "decompress speed-up": row["decompress speed-up"],
        }
        for label, row, baseline_text in rows
    ]
    return dataclasses.replace(fidelity, rows=extract)
