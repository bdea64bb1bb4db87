"""After a request has run: works out what it has left in the slots, and how much of that is safe to store."""

from __future__ import annotations

import time
from typing import Any

from pykvseq._serve.lease import Lease
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import say_once
from pykvseq._serve.upstream import SlotStates

_MAX_IGNORED_RESTORES = 2
_GENERATION_PROMPT_TOKENS = 8
_SHIFT_MARGIN = 4  # The server keeps at most this many tokens less than the context.


class OutcomeRecorder:
    def __init__(self, cache: SlotCache, facts: ServerFacts, slots: list[Slot]) -> None:
        self._cache = cache
        self._facts = facts
        self._slots = slots
        self._n_ignored_restores = 0

    def record(self, lease: Lease, states: SlotStates, others: set[Lease]) -> None:
        """`states` are from after the request, or empty if it was pinned and ran to its end."""
        if lease.is_pinned:
            self._record_pinned(lease, had_slot_to_itself=all(other.is_pinned for other in others))
            if self._facts.may_shift and not self._is_unshifted(lease, states.get(lease.slot.id, {})):
                self._record_shift(lease)
        else:
            self._record_unpinned(lease, states)
        if others and self._facts.has_full_window and self._facts.is_unified:
            for slot in self._slots:
                if slot.scope is not None:
                    slot.min_rewind = ALL  # Slots that run together overwrite the cells that their windows have passed.

        self._check_prefill_was_used(lease)
        timings = lease.reply.timings
        if "prompt_n" in timings and "prompt_ms" in timings:
            self._cache.note_prefill(int(timings["prompt_n"]), timings["prompt_ms"] / 1000)
        if self._facts.is_unified and sum(slot.size for slot in self._slots) > self._facts.n_ctx:
            for slot in self._slots:
                if not slot.is_leased:  # The server has dropped some of these to make room. A save shows which.
                    slot.forget_tokens()
                    slot.is_saved = slot.scope is None

    def _record_pinned(self, lease: Lease, *, had_slot_to_itself: bool) -> None:
        slot, reply = lease.slot, lease.reply
        if reply.status not in (None, 200):  # Then it may hold the earlier prompt still.
            slot.forget_tokens()
        n_reused, n_evaluated = reply.count("cache_n"), reply.count("prompt_n")
        if n_reused is not None and n_evaluated is not None:
            slot.size = n_reused + n_evaluated
            self._check_restore_was_used(lease, n_reused)
            if n_reused <= slot.n_cacheable and had_slot_to_itself and not lease.request.reuses_shifted_chunks:
                slot.n_cacheable = ALL
        if self._facts.keeps_stale_windows:
            # Only within the generation prompt is a rewind sure to find this prompt's own checkpoint first.
            slot.min_rewind = max(slot.min_rewind, len(lease.request.tokens) - _GENERATION_PROMPT_TOKENS, 1)
        slot.n_answer = reply.count("predicted_n") or 0
        slot.size = min(slot.size + slot.n_answer, self._facts.n_ctx)

    def _check_restore_was_used(self, lease: Lease, n_reused: int) -> None:
        if not lease.restored.n_tokens or not lease.request.has_exact_tokens:
            return
        self._n_ignored_restores = self._n_ignored_restores + 1 if n_reused == 0 else 0
        if self._n_ignored_restores >= _MAX_IGNORED_RESTORES:
            self._cache.turn_off("this llama-server prefills again what was restored. Update it, or try --swa-full")

    def _check_prefill_was_used(self, lease: Lease) -> None:
        """The proxy's tokens are only a guess for some routes, and a chat template may even print the time."""
        if not lease.prefilled.n_tokens or not lease.reply.is_complete or lease.reply.status != 200:
            return
        counts = lease.reply.prompt_counts
        n_wasted = lease.n_prefilled - counts.n_reused if counts else 0
        if 2 * n_wasted > lease.prefilled.n_tokens or not (counts or lease.request.has_exact_tokens):
            say_once("prompts on some route are not prefilled in steps, as this llama-server may render them otherwise")
            self._cache.misread_routes.add(lease.request.route)

    def _is_unshifted(self, lease: Lease, state: dict[str, Any]) -> bool:
        """Return whether the slot's context is certain not to have been shifted. Its tokens cannot show that."""
        n_ctx = self._facts.n_ctx
        n_prompt = len(lease.request.tokens)
        if lease.reply.is_complete:
            is_counted = "predicted_n" in lease.reply.timings and (n_prompt > 0 or "cache_n" in lease.reply.timings)
            return is_counted and lease.slot.size < n_ctx
        # After a hang-up, builds tell either how many tokens the slot holds, or how many it generated, or neither.
        if "n_prompt_tokens" in state:
            discards_half = lease.request.integer("n_discard", 0) == 0
            return discards_half and bool(state["n_prompt_tokens"] < n_ctx // 2 - _SHIFT_MARGIN)
        progress = state.get("next_token", {})
        n_decoded = (progress[0] if isinstance(progress, list) else progress).get("n_decoded", 0)
        return lease.request.has_exact_tokens and 0 < n_decoded < n_ctx - n_prompt

    def _record_shift(self, lease: Lease) -> None:
        say_once("what a context shift may have moved is not stored")
        request, slot = lease.request, lease.slot
        n_keep = request.integer("n_keep", self._facts.n_keep)
        n_kept = min(len(request.tokens) if n_keep < 0 else n_keep, self._facts.n_ctx - _SHIFT_MARGIN)
        slot.n_cacheable = min(slot.n_cacheable, n_kept)
        if self._facts.has_full_window:
            slot.min_rewind = ALL  # New tokens then take the kept ones' cells, which the window has passed.
        if slot.size == self._facts.n_ctx:  # Then the shift is certain.
            slot.tokens = slot.tokens[:n_kept]
            slot.size = n_kept

    def _record_unpinned(self, lease: Lease, states: SlotStates) -> None:
        """Any slot that may have run a task since the request began may have run this one."""
        used = [
            slot
            for slot in self._slots
            if not self._facts.reports_last_task
            or states[slot.id].get("id_task") != lease.states_before[slot.id].get("id_task")
        ]
        for slot in used:
            slot.scope = lease.request.scope
            slot.is_saved = False
            slot.last_used = time.monotonic()
            if lease.leaves_uncacheable_kv(self._facts):
                slot.n_cacheable = 0
        if len(used) == 1:
            used[0].note_request(lease.request)
        elif lease.slot in used:
            lease.slot.note_request(lease.request)
