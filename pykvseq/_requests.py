"""Ends each of a Llama's prompts in a record, and keeps the sums of those records."""

from __future__ import annotations

import collections
from typing import Any

from pykvseq._native import log
from pykvseq._session import Session
from pykvseq._tokens import NO_TOKENS, Tokens, common_prefix_length


class Requests:
    """The request that is under way, and what is known of those before it.

    Attributes:
        last: The record of the last request that has ended, with its line as "summary". None before the first.
        counters: The sums of all that have ended.
    """

    def __init__(self) -> None:
        self.last: dict[str, Any] | None = None
        self.counters: dict[str, float] = collections.defaultdict(int)
        self._prompt = NO_TOKENS
        self._n_in_memory = 0

    def start(self, prompt: Tokens, n_in_memory: int) -> None:
        """Note a prompt, whether or not the session is asked to restore it."""
        self._prompt = prompt
        self._n_in_memory = n_in_memory

    def save_progress(self, session: Session, held: Tokens) -> None:
        """Let the session store as much of the prompt as the context holds, in the tokens `held`."""
        if len(self._prompt) > 0:
            session.save_progress(common_prefix_length(self._prompt, held))

    def end(self, session: Session, held: Tokens) -> None:
        """Log the request, if one is under way. It may have been interrupted before the context held its prompt."""
        prompt, self._prompt = self._prompt, NO_TOKENS
        record = session.end()
        if len(prompt) == 0:
            return
        if record.get("prompt_tokens") == len(prompt):
            n_reused = record["tokens_from_memory"] + record["tokens_restored"]
            record["tokens_evaluated"] = max(common_prefix_length(prompt, held) - n_reused, 0)
        else:
            record = {
                "prompt_tokens": len(prompt),
                "tokens_from_memory": self._n_in_memory,
                "tokens_restored": 0,
                "tokens_evaluated": len(prompt) - self._n_in_memory,
                "tokens_approximate": 0,
                "prefill_seconds_saved": 0.0,
                "reason": "not_cached",
            }
        report = session.log_request(record)
        self.last = record | {"summary": report["line"]}
        for name, amount in report["counters"].items():
            self.counters[name] += amount
        log.debug("kvseq: %s", report["line"])
