"""Before a request runs: saves what it would overwrite, and restores what there is of its prompt."""

from __future__ import annotations

from pykvseq._serve.completion import Completion
from pykvseq._serve.lease import Lease
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.restorer import Restored, Restorer
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.slot_choice import SlotChooser
from pykvseq._serve.support import say_once
from pykvseq._serve.upstream import Upstream

_USUAL_ANSWER_SHARE = 1 / 8  # of the context, for a request that sets no limit


class Preparer:
    def __init__(
        self,
        upstream: Upstream,
        cache: SlotCache,
        restorer: Restorer,
        facts: ServerFacts,
        slots: list[Slot],
        chooser: SlotChooser,
    ) -> None:
        self._upstream = upstream
        self._cache = cache
        self._restorer = restorer
        self._chooser = chooser
        self._facts = facts
        self._slots = slots
        self._model_stamps = self._stamp_model_files()

    # ---- Sleep ----

    def _stamp_model_files(self) -> list[tuple[int, int] | None]:
        stats = [path.stat() if path.exists() else None for path in self._facts.model_files]
        return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]

    async def notice_sleep(self) -> None:
        """A server that has slept has new slots, which have run no task, and has loaded its model anew."""
        if not self._facts.sleep_seconds:
            return
        states = await self._upstream.slot_states()
        for slot in self._slots:
            if states[slot.id].get("id_task", -1) < 0 and slot.request is not None:
                await self._cache.erase(slot)
        if self._stamp_model_files() != self._model_stamps:
            self._cache.turn_off("the model's file has changed, and the server loads it again when it wakes")

    # ---- Filling a slot ----

    async def prepare(self, lease: Lease, others: set[Lease]) -> None:
        """`others` are those that are running."""
        if lease.is_pinned:
            await self._prepare_pinned(lease)
            return
        # While a request runs that may leave uncacheable KV in any slot, none is safe to save.
        if not any(other.leaves_uncacheable_kv(self._facts) for other in others):
            await self._prepare_unpinned(lease, has_own_slot=all(other.is_pinned for other in others))
        lease.states_before = await self._upstream.slot_states()

    async def _prepare_pinned(self, lease: Lease) -> None:
        request, slot = lease.request, lease.slot
        other_idle = [other for other in self._slots if not other.is_leased]
        await self._clear_idle_slots(other_idle)
        if request.is_tokenized:
            if request.is_known and (request.reuse_edits or not slot.n_shiftable(request)):
                request.n_cache_reuse = 0  # Then all that the request leaves is sure to be exact.
            if self._cache.is_in_the_way(slot, request):
                await self._cache.evict(slot)
            await self._fill_own_slot(lease, other_idle, is_sure_of_it=True)
        if request.reuses_shifted_chunks and slot.scope is not None:
            say_once("what follows a chunk that --cache-reuse or n_cache_reuse has shifted is not stored")
            slot.n_cacheable = min(slot.n_cacheable, slot.n_common(request))
        slot.note_request(request)

    async def _prepare_unpinned(self, lease: Lease, *, has_own_slot: bool) -> None:
        request, expected = lease.request, lease.slot
        states = await self._upstream.slot_states()
        idle = [
            slot
            for slot in self._slots
            if (slot is expected or not slot.is_leased) and not states[slot.id]["is_processing"]
        ]
        for slot in idle:
            would_spoil_it = slot.n_cacheable != ALL and not lease.leaves_uncacheable_kv(self._facts)
            is_foreign = slot.scope != request.scope or (slot.is_approximate and slot is not expected)
            is_unusable = slot.is_approximate and self._cache.is_in_the_way(slot, request)
            if is_foreign or is_unusable or self._cache.needs_exact_prompts(slot) or would_spoil_it:
                await self._cache.evict(slot)
        # With a prompt that the proxy cannot know, the server may prefer one of the others.
        if self._facts.windows_collide or len(request.tokens) > 0 or expected.is_continued_by(request):
            await self._clear_idle_slots([slot for slot in idle if slot is not expected])
        if not request.is_tokenized or (expected.is_continued_by(request) and not expected.is_approximate):
            return

        # A prompt that is put in an idle slot draws the request there, by its similarity.
        unfilled = list(idle)
        for part in request.single_prompts()[: len(idle)]:
            await self._cache.tokenizer.tokenize(part)
            if len(part.tokens) == 0 or self._facts.rewinds_unchecked:
                continue
            if part is request and expected in idle:
                unfilled.remove(expected)
                await self._fill_own_slot(lease, unfilled, is_sure_of_it=has_own_slot)
            else:
                slot = await self._chooser.best_slot(part, unfilled)
                unfilled.remove(slot)
                part.reuse_edits = False
                lease.restored.n_gained += (await self._fill(slot, part, unfilled)).n_gained
                self._cache.store.discard_request(slot.id)
        if not self._chooser.is_similar(expected, request):  # Then the server may choose any slot.
            for slot in idle:
                await self._cache.save(slot)

    async def _clear_idle_slots(self, idle: list[Slot]) -> None:
        """In a unified cache, their cells slow the attention of every other slot."""
        for slot in idle:
            if self._facts.windows_collide:
                await self._cache.evict(slot)
            elif self._facts.clears_idle_slots:
                await self._cache.set_aside(slot)

    async def _fill_own_slot(self, lease: Lease, other_idle: list[Slot], *, is_sure_of_it: bool) -> None:
        request, slot = lease.request, lease.slot
        may_prefill = is_sure_of_it and request.has_one_answer and self._may_prefill(request)
        if request.reuse_edits and may_prefill:
            await self._store_spans(slot, request, other_idle)
        elif not slot.is_approximate:
            request.reuse_edits = False
        lease.restored = await self._fill(slot, request, other_idle)
        if lease.restored.next_span is not None:
            await self._cache.save(slot)  # while it is exact
        if lease.restored.n_tokens and lease.is_pinned:
            request.n_cache_reuse = 0
        lease.n_held = slot.n_likely_held(request)
        lease.may_prefill = may_prefill and lease.n_held <= slot.n_cacheable

    async def _store_spans(self, slot: Slot, request: Completion, other_idle: list[Slot]) -> None:
        """The cache looks for spans in the store alone. They are unlikely if the request goes on from its slot."""
        goes_on = len(slot.tokens) > 0 and slot.holds(request.tokens[: len(slot.tokens)])
        if not self._facts.can_rewind or (goes_on and not await self._chooser.differs_in_an_answer(request, [slot])):
            return
        for each in (slot, *other_idle):
            if each.scope == request.scope:
                await self._cache.save(each)
        await self._cache.spool.store_all(request.scope.salt)

    def _may_prefill(self, request: Completion) -> bool:
        """Return whether the proxy may evaluate a part of the prompt, and count on the server to go on from there."""
        is_cached = request.cache_prompt and self._cache.covers(request.scope)
        is_predictable = request.route not in self._cache.misread_routes and not request.reuses_shifted_chunks
        is_text = request.is_known and not request.media  # A prompt of tokens cannot have media.
        is_safe = not self._facts.rewinds_unchecked and not self._facts.windows_collide
        return is_cached and is_predictable and is_text and is_safe

    async def _fill(self, slot: Slot, request: Completion, other_idle: list[Slot]) -> Restored:
        await self._make_room(slot, request, other_idle)
        if slot.is_approximate or slot.would_lose_work(request) or self._is_likely_to_shift(request):
            await self._cache.save(slot)
        if self._facts.rewinds_unchecked and not request.has_exact_tokens:
            return Restored()
        return await self._restorer.restore(slot, request)

    def _is_likely_to_shift(self, request: Completion) -> bool:
        n_answer = request.integer("n_predict", request.integer("max_tokens", -1))
        if n_answer < 0:
            n_answer = int(self._facts.n_ctx * _USUAL_ANSWER_SHARE)
        return self._facts.may_shift and len(request.tokens) + n_answer >= self._facts.n_ctx

    async def _make_room(self, slot: Slot, request: Completion, other_idle: list[Slot]) -> None:
        """In a unified cache, a restore fails for want of cells, and a prefill drops idle slots unsaved."""
        if not self._facts.is_unified:
            return
        for oldest in sorted(other_idle, key=lambda other: other.last_used):
            n_in_others = sum(other.size for other in self._slots if other is not slot)
            if n_in_others + len(request.tokens) < self._facts.n_ctx:
                return
            await self._cache.evict(oldest)
