"""Lays out part of a trie as an icicle chart: positions run to the right, and a prefix spans its prompts' rows."""

from __future__ import annotations

import collections

from pykvseq._native import Report

_LABEL_CHARACTERS = 200


def lay_out(trie: Report, entries: list[Report]) -> list[Report]:
    """Return a picture for each root that has some of the entries: the root's fields, its "rows" and its "blocks"."""
    by_root = collections.defaultdict(list)
    for entry in entries:
        by_root[entry["root"]].append(entry)
    pictures = []
    for root, of_root in by_root.items():
        chart = _Chart(trie["branches"], of_root)
        pictures.append(trie["roots"][root] | {"rows": chart.n_rows, "blocks": chart.blocks})
    return pictures


class _Chart:
    def __init__(self, branches: list[Report], entries: list[Report]) -> None:
        self._branches = branches
        self._entry_at = {entry["branch"]: entry["id"] for entry in entries}
        self._children: dict[int | None, list[int]] = collections.defaultdict(list)
        for entry in entries:
            self._add_path(entry["branch"])

        self.n_rows = 0
        self.blocks: list[Report] = []
        for top in self._children[None]:
            self._place(top)

    def _add_path(self, index: int | None) -> None:
        while index is not None:
            parent = self._branches[index]["parent"]
            if index in self._children[parent]:
                return
            self._children[parent].append(index)
            index = parent

    def _place(self, index: int) -> None:
        # Forks to entries that are not shown do not split a block.
        run = [self._branches[index]]
        while len(self._children[index]) == 1 and index not in self._entry_at:
            (index,) = self._children[index]
            run.append(self._branches[index])

        block = {
            "row": self.n_rows,
            "begin": run[0]["begin"],
            "end": run[-1]["end"],
            "hot_tokens": sum(branch["hot_tokens"] for branch in run),
            "text": "".join(branch["text"] or "" for branch in run)[:_LABEL_CHARACTERS],
            "entry": self._entry_at.get(index),
            "is_leaf": not self._children[index],
        }
        self.blocks.append(block)
        for child in self._children[index]:
            self._place(child)
        if block["is_leaf"]:
            self.n_rows += 1
        block["rows"] = self.n_rows - block["row"]
