"""Weighs the save of a slot, which stalls the server, against the prefill that it may spare."""

from __future__ import annotations

from pykvseq._serve.probe import ServerFacts

SAVE_SECONDS_PER_BYTE = 1e-9
_MAX_SAVE_SHARE = 0.05
_NEGLIGIBLE_SECONDS = 0.01
_MIN_TIMED_TOKENS = 128  # Fewer take far longer for each token.


class Costs:
    def __init__(self, facts: ServerFacts) -> None:
        self._facts = facts
        self._seconds_per_token: float | None = None

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        if n_tokens >= _MIN_TIMED_TOKENS:
            self._seconds_per_token = seconds / n_tokens

    def prefill_seconds(self, n_tokens: int) -> float:
        """Return 0 until a prefill has been timed."""
        return n_tokens * (self._seconds_per_token or 0)

    def is_worth_saving(self, n_in_slot: int, n_spared: int, *, max_share: float = _MAX_SAVE_SHARE) -> bool:
        """Return whether a request should wait for a save that may spare the prefill of that many tokens."""
        if self._seconds_per_token is None:
            return True
        seconds = (self._facts.fixed_bytes + n_in_slot * self._facts.token_bytes) * SAVE_SECONDS_PER_BYTE
        return seconds <= max(self.prefill_seconds(n_spared) * max_share, _NEGLIGIBLE_SECONDS)
