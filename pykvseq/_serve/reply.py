"""Reads a completion's timings from its reply as that streams past, without parsing the remainder."""

from __future__ import annotations

import contextlib
import json
import re

_TIMINGS = re.compile(rb'"timings": ?(\{[^{}]*\})')  # Within a string, the quotes would be escaped.
_OVERLAP_BYTES = 1024


class ReplyWatcher:
    """It must see each chunk of the reply in turn.

    Attributes:
        timings: The last that the reply had, or none.
        is_complete: Whether the server has finished the reply, and so is done with its slot.
    """

    def __init__(self) -> None:
        self.timings: dict[str, float] = {}
        self.is_complete = False
        self._tail = b""

    def see(self, chunk: bytes, *, is_last: bool) -> None:
        text = self._tail + chunk
        self._tail = text[-_OVERLAP_BYTES:]
        if found := _TIMINGS.findall(text):
            with contextlib.suppress(ValueError):
                self.timings = json.loads(found[-1])
        if is_last or text.endswith(b"data: [DONE]\n\n"):  # Many clients hang up on that, before the stream ends.
            self.is_complete = True

    def count(self, name: str) -> int | None:
        return int(self.timings[name]) if name in self.timings else None
