"""Renders a table as Markdown. A column's heading decides how its numbers are written."""

from __future__ import annotations

import re
from typing import Any

from report.results import Table

# These names are set as code wherever a cell has them.
_CODE_WORDS = re.compile(r"\b(lossless|high|compact|replay|topk|q[458]_0|LlamaDiskCache|zstd -3|xz -9|fsync|memcpy)\b")
_FINAL_UNIT = re.compile(r" (s|ms|kB|MB|GB|GiB|MB/s|Msymbols/s|%)$")


def _significant(number: float, digits: int) -> str:
    """Round to that many digits, but never round a whole number's digits away."""
    if abs(number) >= 10**digits:
        return f"{number:,.0f}"
    return f"{float(f'{number:.{digits}g}'):,g}"


def _format_number(column: str, number: float) -> str:
    if number == 0:
        return "0"
    if "KL" in column and "%" not in column:
        return f"{number:.4f}"
    if column.endswith("speed-up"):
        return _significant(number, 2) + "×"  # noqa: RUF001
    if "bits per value" in column:
        return f"{round(number, 2):g}"
    if isinstance(number, int):
        return f"{number:,}"
    return _significant(number, 3)


def _with_code_words(text: str) -> str:
    if "`" in text:
        return text
    return _CODE_WORDS.sub(r"`\1`", text)


def format_cell(column: str, cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, int | float):
        return _format_number(column, cell)
    return _with_code_words(str(cell).replace("|", r"\|"))


def _heading(column: str) -> str:
    """Put a column's unit in brackets, and capitalize its name unless that starts with code."""
    heading = _with_code_words(_FINAL_UNIT.sub(r" (\1)", column))
    return heading[0].upper() + heading[1:]


def _columns_with_content(table: Table) -> list[str]:
    all_columns = dict.fromkeys(column for row in table.rows for column in row)
    return [column for column in all_columns if any(row.get(column) is not None for row in table.rows)]


def _caption(table: Table) -> str:
    sentences = []
    if table.model:
        sentences.append(f"Model: {table.model}.")
    if table.text:
        sentences.append(f"Text: {table.text}.")
    if table.note:
        sentences.append(table.note)
    if table.machine:
        machine = table.machine
        sentences.append(
            f"Measured on {machine.date}, on {machine.cores} cores of {machine.cpu}, "
            f"with llama-cpp-python {machine.llama_cpp_python}."
        )
    return f"<sub>{' '.join(sentences)}</sub>"


def render_table(table: Table) -> str:
    """Return the table, with its provenance under it."""
    columns = _columns_with_content(table)
    lines = [[_heading(column) for column in columns], ["---"] * len(columns)]
    for row in table.rows:
        lines.append([format_cell(column, row.get(column)) for column in columns])
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{body}\n\n{_caption(table)}"
