"""What the proxy knows of one of llama-server's slots."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

import numpy as np

from pykvseq._serve.completion import Completion, Scope
from pykvseq._tokens import NO_TOKENS, Tokens, common_prefix_length

ALL = sys.maxsize

# A save or a restore takes time for all of a slot's tokens. So neither is worth it for this share of them.
_NEGLIGIBLE_SHARE = 1 / 32
_BYTES_PER_TOKEN = 4  # in typical text


@dataclass(eq=False)
class Slot:
    """No answer depends on `tokens`, since the server checks what it reuses, and a saved file has its own tokens.

    Attributes:
        scope: Whose KV the slot may hold. It is None only if the slot is certainly empty.
        n_cacheable: From this position on, the KV may not be a function of the tokens, and is never stored.
        n_exact: From this position on, the KV is the cache's approximate KV, or was computed on that.
        min_rewind: For a model that needs checkpoints, the position before which the server has none to go back to.
        tokens: The tokens that the slot is thought to start with.
        size: How many tokens it is thought to hold in all.
        n_answer: How many of those its last request generated.
        request: The last request that it ran. If that was never tokenized, `tokens` are those of an earlier one.
        is_leased: Whether a request has it.
        is_ending: Whether that request is about to give it up.
    """

    id: int
    scope: Scope | None = None
    n_cacheable: int = ALL
    n_exact: int = ALL
    min_rewind: int = 0
    tokens: Tokens = field(default_factory=NO_TOKENS.copy)
    size: int = 0
    n_answer: int = 0
    request: Completion | None = None
    is_saved: bool = True
    is_leased: bool = False
    is_ending: bool = False
    last_used: float = 0

    def clear(self) -> None:
        self.scope = None
        self.n_cacheable = ALL
        self.n_exact = ALL
        self.min_rewind = 0
        self.is_saved = True
        self.forget_tokens()

    @property
    def is_approximate(self) -> bool:
        return self.n_exact != ALL

    def may_serve(self, request: Completion) -> bool:
        return self.scope == request.scope and request.cache_prompt and (request.reuse_edits or not self.is_approximate)

    def forget_tokens(self) -> None:
        self.hold(NO_TOKENS)
        self.request = None

    def hold(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.size = len(tokens)

    def note_request(self, request: Completion) -> None:
        self.scope = request.scope
        self.request = request
        self.is_saved = not request.cache_prompt
        self.n_answer = 0
        if request.is_tokenized:
            self.hold(request.tokens)

    def n_common(self, request: Completion) -> int:
        """Return how many of the prompt's tokens the slot is known to hold for it. The last is always evaluated."""
        if not self.may_serve(request):
            return 0
        return common_prefix_length(self.tokens, request.tokens[:-1])

    def holds_prompt_of(self, request: Completion) -> bool:
        return request.is_known and self.holds(request.tokens)

    def holds(self, prefix: Tokens) -> bool:
        return len(prefix) == common_prefix_length(self.tokens, prefix)

    def n_likely_held(self, request: Completion) -> int:
        """Return n_common(), and take a prompt that has all of the last one to go on with its answer too."""
        n_common = self.n_common(request)
        if n_common < self.min_rewind:
            return 0
        if n_common > 0 and n_common == len(self.tokens):
            return min(self.size, len(request.tokens) - 1)
        return n_common

    def n_shiftable(self, request: Completion) -> int:
        """Return how many tokens after n_common() the server would shift into place, by the rule of --cache-reuse."""
        if not request.reuses_shifted_chunks or not self.may_serve(request):
            return 0
        in_slot = in_prompt = n_common = self.n_common(request)
        while len(chunk := request.tokens[in_prompt : in_prompt + request.n_cache_reuse]) == request.n_cache_reuse:
            starts = in_slot + np.flatnonzero(self.tokens[in_slot:] == chunk[0])
            found = next((at for at in starts if np.array_equal(self.tokens[at : at + len(chunk)], chunk)), None)
            if found is None:
                break
            n_equal = common_prefix_length(self.tokens[found:], request.tokens[in_prompt:])
            in_slot = int(found) + n_equal
            in_prompt += n_equal
        return min(in_prompt, max(len(request.tokens) - 1, 0)) - n_common

    def would_lose_work(self, request: Completion) -> bool:
        """Return whether the request would drop a part of the last prompt that is worth saving, and is not saved."""
        n_dropped = len(self.tokens) - self.n_common(request)
        return not self.is_saved and n_dropped >= len(self.tokens) * _NEGLIGIBLE_SHARE

    def is_continued_by(self, request: Completion) -> bool:
        """Return whether the request is the slot's last one, give or take an answer and a few words.

        This needs no tokens, which take the server as long to find as a short turn takes to prefill.
        """
        last = self.request
        if last is None or last.route != request.route or not self.may_serve(request):
            return False
        n_same = common_prefix_length(last.text, request.text)
        n_dropped = len(last.text) - n_same
        n_added = len(request.text) - n_same - self.n_answer * _BYTES_PER_TOKEN
        return max(n_dropped, n_added) <= n_same * _NEGLIGIBLE_SHARE
