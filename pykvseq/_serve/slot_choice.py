"""Chooses a request's slot. That may take its prompt's tokens, which may in turn depend on what the slots hold."""

from __future__ import annotations

from pykvseq._serve.completion import Completion
from pykvseq._serve.lease import Lease
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import uninterrupted
from pykvseq._tokens import common_prefix_length

_MIN_ANSWER_TOKENS = 8
_MAX_SAVE_SHARE = 1 / 4  # of an answer's prefill. Most answers come back in the tokens that were generated.


class SlotChooser:
    """`leases` are those that are running."""

    def __init__(self, cache: SlotCache, facts: ServerFacts, leases: set[Lease]) -> None:
        self._cache = cache
        self._facts = facts
        self._leases = leases

    async def best_slot(self, request: Completion, available: list[Slot]) -> Slot:
        """Choose as the server does: the most similar slot if any is similar, and else the least recently used."""
        if not request.is_tokenized and not self._needs_tokens(request):
            for slot in available:
                if slot.min_rewind == 0 and slot.n_cacheable == ALL and slot.is_continued_by(request):
                    return slot
        if not request.is_tokenized:
            await uninterrupted(self._tokenize(request, [slot for slot in available if not slot.is_leased]))
        for slot in available:
            await self._update_tokens(slot, request)

        best = max(available, key=lambda slot: slot.n_common(request))
        if self.is_similar(best, request) or 2 * best.n_common(request) > len(best.tokens):
            return best
        return min(available, key=lambda slot: (slot.is_leased, slot.scope is not None, slot.last_used))

    def _needs_tokens(self, request: Completion) -> bool:
        may_move_kv = request.reuses_shifted_chunks or request.reuse_edits or self._facts.may_shift
        return may_move_kv or self._may_retokenize(request)

    def _may_retokenize(self, request: Completion) -> bool:
        """With a projector, one of the routes for text takes no tokens."""
        is_cached = request.cache_prompt and self._cache.covers(request.scope)
        return request.is_plain_text and is_cached and not self._facts.has_projector

    async def _tokenize(self, request: Completion, idle: list[Slot]) -> None:
        await self._cache.tokenizer.tokenize(request)
        if not all(lease.is_pinned for lease in self._leases):
            idle = []  # Any of them may be running that request.
        idle = [slot for slot in idle if slot.may_serve(request)]
        if request.is_cut_short:  # A slot may have the medium, and its file then shows the layout.
            for slot in idle:
                if slot.request and slot.request.is_cut_short:
                    await self._cache.save(slot)
            self._cache.tokenizer.lay_out(request)
        elif request.is_known and self._may_retokenize(request):
            request.retokenize(await self._cache.store.retokenize(request))
            if await self.differs_in_an_answer(request, idle):
                await self._cache.spool.store_all(request.scope.salt)
                request.retokenize(await self._cache.store.retokenize(request))

    async def differs_in_an_answer(self, request: Completion, idle: list[Slot]) -> bool:
        """Return whether the request has all of an earlier prompt, and not the answer, which is not stored yet."""
        for slot in idle:
            has_prompt = slot.n_answer >= _MIN_ANSWER_TOKENS and slot.n_common(request) + 1 >= len(slot.tokens)
            if has_prompt and self._cache.costs.is_worth_saving(slot.size, slot.n_answer, max_share=_MAX_SAVE_SHARE):
                await self._cache.save(slot)  # Only a slot file shows the answer's tokens.
        return any(
            saved.n_prompt - 1
            <= common_prefix_length(saved.tokens, request.tokens)
            <= min(len(saved.tokens), len(request.tokens)) - _MIN_ANSWER_TOKENS
            for saved in self._cache.spool.unstored(request.scope.salt)
        )

    def is_similar(self, slot: Slot, request: Completion) -> bool:
        return slot.n_common(request) > self._facts.min_similarity * len(request.tokens)

    async def _update_tokens(self, slot: Slot, request: Completion) -> None:
        """Tokenize the slot's last request, if that was put off and the difference may matter now."""
        last = slot.request
        if last is None or last.is_tokenized or slot.is_saved or 2 * slot.n_common(request) < len(slot.tokens):
            return
        await self._cache.tokenizer.tokenize(last)
        if slot.request is last:
            slot.tokens = last.tokens
