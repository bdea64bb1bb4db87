"""Keeps the tables of the README and of docs/ equal to what their JSON renders to.

A page asks for a table with a line `<!-- table: NAME -->` and a later line `<!-- end -->`. All that lies between
them is replaced.
"""

from __future__ import annotations

import re
from pathlib import Path

from harness.paths import DOCS, ROOT

from report.headline import headline
from report.markdown import render_table
from report.results import Tables

_START = re.compile(r"^<!-- table: (\w+) -->$", re.MULTILINE)
# A block has no second start inside it, so a forgotten end cannot swallow the prose up to the next table.
_BLOCK = re.compile(r"^<!-- table: (\w+) -->\n(?:(?!<!-- table:).)*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def _pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def _render_page(page: Path, tables: Tables) -> str:
    def render_block(block: re.Match[str]) -> str:
        name = block[1]
        if name == "headline":
            body = render_table(headline(tables["fidelity"]))
        elif name in tables:
            body = render_table(tables[name])
        else:
            body = f"The table `{name}` has not been measured."
        return f"<!-- table: {name} -->\n\n{body}\n\n<!-- end -->"

    content = page.read_text("utf-8")
    rendered, n_blocks = _BLOCK.subn(render_block, content)
    if n_blocks != len(_START.findall(content)):
        raise ValueError(f"a table's marker in {page.name} has no <!-- end --> line")
    return rendered


def rewrite(tables: Tables) -> None:
    for page in _pages():
        rendered = _render_page(page, tables)
        if rendered != page.read_text("utf-8"):
            page.write_text(rendered, encoding="utf-8")


def check(tables: Tables) -> list[str]:
    """Return a message for each page whose tables are out of date, and for each table that no page shows."""
    problems = []
    shown = set()
    for page in _pages():
        content = page.read_text("utf-8")
        shown.update(_START.findall(content))
        if _render_page(page, tables) != content:
            problems.append(f"The tables of {page.name} differ from docs/results: run `python bench/run.py --render`.")
    for name in tables:
        if name not in shown:
            problems.append(f"No page shows the table {name!r} of docs/results: add a marker for it.")
    return problems
