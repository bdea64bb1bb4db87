"""Reads a completion's counts from its reply as that streams past, without parsing the remainder."""

from __future__ import annotations

import contextlib
import json
import re
from typing import NamedTuple

# Within a string, the quotes would be escaped.
_TIMINGS = re.compile(rb'"timings": ?(\{[^{}]*\})')
_USAGE = re.compile(rb'"usage": ?(\{(?:[^{}]|\{[^{}]*\})*\})')
_OVERLAP_BYTES = 1024


class PromptCounts(NamedTuple):
    n_reused: int
    n_evaluated: int


class ReplyWatcher:
    """It must see each chunk of the reply in turn.

    Attributes:
        status: The reply's, once it has begun.
        timings: The last that the reply had, or none.
        is_complete: Whether the server has finished the reply, and so is done with its slot.
    """

    def __init__(self) -> None:
        self.status: int | None = None
        self.timings: dict[str, float] = {}
        self.is_complete = False
        self._tail = b""
        # Those of each prompt, by its `prompt_ms`, which tells them apart and which all its events repeat.
        self._timed: dict[float, PromptCounts] = {}
        self._usage: PromptCounts | None = None

    def see(self, chunk: bytes, *, is_last: bool) -> None:
        text = self._tail + chunk
        self._tail = text[-_OVERLAP_BYTES:]
        for pattern, read in ((_TIMINGS, self._read_timings), (_USAGE, self._read_usage)):
            for found in pattern.findall(text):
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    read(found)
        if is_last or text.endswith(b"data: [DONE]\n\n"):  # Many clients hang up on that, before the stream ends.
            self.is_complete = True

    def _read_timings(self, text: bytes) -> None:
        timings = self.timings = json.loads(text)
        if timings["predicted_n"] > 0:
            self._timed[timings["prompt_ms"]] = PromptCounts(int(timings["cache_n"]), int(timings["prompt_n"]))

    def _read_usage(self, text: bytes) -> None:
        """The Messages and Responses routes may have no timings."""
        usage = json.loads(text)
        if "cache_read_input_tokens" in usage:
            self._usage = PromptCounts(int(usage["cache_read_input_tokens"]), int(usage["input_tokens"]))
        else:
            n_reused = int(usage["input_tokens_details"]["cached_tokens"])
            self._usage = PromptCounts(n_reused, int(usage["input_tokens"]) - n_reused)

    def count(self, name: str) -> int | None:
        return int(self.timings[name]) if name in self.timings else None

    @property
    def prompt_counts(self) -> PromptCounts | None:
        """The server's own, over all of the request's prompts, if the reply has them."""
        if not self._timed:
            return self._usage
        return PromptCounts(*map(sum, zip(*self._timed.values(), strict=True)))
