"""Picks what the page shows at once, so that the browser's work does not grow with the store."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Self

from pykvseq._dashboard import picture
from pykvseq._errors import ArgumentError
from pykvseq._native import Report

_ENTRIES_PER_PAGE = 12
_REQUESTS_PER_PAGE = 8
_ORDERS = ("last_used", "visits", "tokens", "bytes", "pinned")


@dataclasses.dataclass
class Reading:
    """Two reports of kvseq_manage()."""

    stats: Report
    trie: Report


@dataclasses.dataclass
class View:
    """The state of the page's controls."""

    search: str
    order: str
    entry_page: int
    only_misses: bool
    request_page: int

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        order = query.get("order", _ORDERS[0])
        if order not in _ORDERS:
            raise ArgumentError(f"the order must be one of {', '.join(_ORDERS)}")
        try:
            entry_page = int(query.get("entry_page", 0))
            request_page = int(query.get("request_page", 0))
        except ValueError:
            raise ArgumentError("a page must be a number") from None
        return cls(query.get("search", ""), order, entry_page, query.get("only_misses") == "true", request_page)


def select(reading: Reading, requests: list[Report], view: View) -> Report:
    entries = _search(reading.trie, view.search)
    entries.sort(key=lambda entry: entry[view.order], reverse=True)
    shown_entries = _page(entries, view.entry_page, _ENTRIES_PER_PAGE)

    requests = [request for request in _with_keys(requests) if not view.only_misses or request["reason"] != "hit"]
    return {
        "stats": reading.stats,
        "requests": _page(requests[::-1], view.request_page, _REQUESTS_PER_PAGE),
        "entries": shown_entries,
        "pictures": picture.lay_out(reading.trie, shown_entries["items"]),
    }


def _page(items: list[Report], page: int, size: int) -> Report:
    """Return the nearest page that exists: the list may have shrunk."""
    page = max(0, min(page, (len(items) - 1) // size))
    first = page * size
    return {"items": items[first : first + size], "page": page, "first": first, "total": len(items)}


def _search(trie: Report, words: str) -> list[Report]:
    """Return the entries that have the words in what the page can show of them."""
    words = words.strip().casefold()
    found_by_branch: list[bool] = []
    for branch in trie["branches"]:  # A parent comes before its children.
        is_in_parent = branch["parent"] is not None and found_by_branch[branch["parent"]]
        found_by_branch.append(is_in_parent or words in (branch["text"] or "").casefold())
    return [
        entry
        for entry in trie["entries"]
        if (entry["branch"] is not None and found_by_branch[entry["branch"]])
        or any(words in (entry[field] or "").casefold() for field in ("id", "model", "text"))
    ]


def _with_keys(requests: list[Report]) -> list[Report]:
    """Give each request a "key" by which the page knows it again."""
    seen: collections.Counter[str] = collections.Counter()
    for request in requests:
        content = json.dumps([request["time"], request["summary"], request.get("branch")])
        seen[content] += 1
        request["key"] = f"{content} {seen[content]}"
    return requests
