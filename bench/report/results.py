"""A section's results, and the JSON file that keeps them."""

from __future__ import annotations

import dataclasses
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A row maps each column's heading to its cell. A cell that is None, or missing, is shown empty.
Row = dict[str, Any]
Rows = list[Row]

# More digits than this would only be noise in the files.
_SIGNIFICANT_DIGITS = 6


class BenchError(Exception):
    """A section cannot be measured, for a reason that the message tells the user."""


@dataclass(frozen=True)
class Machine:
    """Where and when a table was measured. The version of llama-cpp-python is the project's pin of llama.cpp."""

    cpu: str
    cores: int
    llama_cpp_python: str
    date: str


@dataclass
class Table:
    """Rows with their provenance, which is shown under them. `note` is for conditions that may differ between runs."""

    rows: Rows
    model: str | None = None
    text: str | None = None
    note: str | None = None
    machine: Machine | None = None


Tables = dict[str, Table]


def mean_row(rows: Rows) -> Row:
    return {column: statistics.fmean(row[column] for row in rows) for column in rows[0]}


def _rounded(cell: Any) -> Any:
    if isinstance(cell, float):
        return float(f"{cell:.{_SIGNIFICANT_DIGITS}g}")
    return cell


def save(tables: Tables, path: Path) -> None:
    content = {}
    for name, table in tables.items():
        rows = [{column: _rounded(cell) for column, cell in row.items()} for row in table.rows]
        provenance = dataclasses.asdict(table)
        del provenance["rows"]
        content[name] = provenance | {"rows": rows}
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def load_all(folder: Path) -> Tables:
    """Return the tables of every section that has a file in `folder`."""
    tables = {}
    for path in sorted(folder.glob("*.json")):
        for name, fields in json.loads(path.read_text("utf-8")).items():
            if name in tables:
                raise ValueError(f"{path.name} has the table {name!r}, and so has another file")
            machine = Machine(**fields.pop("machine"))
            tables[name] = Table(**fields, machine=machine)
    return tables
