"""Corrects a reply's counts. llama-server takes what the proxy had it evaluate beforehand to have been reused."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

_HAS_COUNTS = re.compile(rb'"(timings|usage|prompt_progress)":')
_DATA = b"data: "


@dataclass
class Prefilled:
    """What the proxy has had evaluated of a prompt, before it sent the request on."""

    n_tokens: int = 0
    milliseconds: float = 0

    def n_among(self, n_reused: int) -> int:
        """Return how many of the tokens that the server says it reused were evaluated for this request."""
        return min(self.n_tokens, n_reused)


class Correction:
    """It must get each chunk of the reply in turn, and then an empty one. A reply is one line of JSON, or events."""

    def __init__(self, prefilled: Prefilled) -> None:
        self._prefilled = prefilled
        self._unfinished = bytearray()

    def apply(self, chunk: bytes) -> bytes:
        n_finished = chunk.rfind(b"\n") + 1
        if chunk and not n_finished:
            self._unfinished += chunk
            return b""
        lines = (bytes(self._unfinished) + chunk[:n_finished]).split(b"\n")
        self._unfinished = bytearray(chunk[n_finished:])
        return b"\n".join(self._correct_line(line) if _HAS_COUNTS.search(line) else line for line in lines)

    def _correct_line(self, line: bytes) -> bytes:
        head = _DATA if line.startswith(_DATA) else b""
        try:
            event = json.loads(line.removeprefix(head))
            # The Messages and Responses routes wrap their counts, and `verbose` repeats them.
            for part in (event, *map(event.get, ("message", "response", "__verbose"))):
                if isinstance(part, dict):
                    self._correct_part(part)
            return head + json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode()
        except (ValueError, LookupError, TypeError, AttributeError):
            return line

    def _correct_part(self, part: dict[str, Any]) -> None:
        if timings := part.get("timings"):
            self._correct_timings(timings)
        if progress := part.get("prompt_progress"):
            self._take_back(progress, "cache")
            progress["time_ms"] += round(self._prefilled.milliseconds)
        usage = part.get("usage") or {}
        for name in ("prompt_tokens_details", "input_tokens_details"):
            if name in usage:
                self._take_back(usage[name], "cached_tokens")
        if "cache_read_input_tokens" in usage:
            usage["input_tokens"] += self._take_back(usage, "cache_read_input_tokens")

    def _correct_timings(self, timings: dict[str, Any]) -> None:
        n_moved = self._take_back(timings, "cache_n") if "cache_n" in timings else self._prefilled.n_tokens
        timings["prompt_n"] += n_moved
        timings["prompt_ms"] += self._prefilled.milliseconds
        if timings["prompt_n"] > 0 and timings["prompt_ms"] > 0:
            timings["prompt_per_token_ms"] = timings["prompt_ms"] / timings["prompt_n"]
            timings["prompt_per_second"] = 1000 / timings["prompt_per_token_ms"]

    def _take_back(self, counts: dict[str, int], name: str) -> int:
        n_moved = self._prefilled.n_among(counts[name])
        counts[name] -= n_moved
        return n_moved
