"""Gives each request a slot that holds as much of its prompt as can be had, and tracks what it leaves there.

Most requests are pinned: the proxy chooses the slot, and sends its id along. Some cannot be, since they take several
slots, or a route that ignores `id_slot`, or have a prompt that the proxy cannot know. The server then chooses among
all idle slots. So such a request runs only beside others of its own scope, and after the idle slots of other scopes
have been emptied.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from pykvseq._serve.completion import Completion, Route
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.reply import ReplyWatcher
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import say_once, uninterrupted
from pykvseq._serve.upstream import Upstream

_POLL_SECONDS = 0.02
# The server notices a hang-up within a second. A slot that is still busy after this long is not worth waiting for.
_ENDING_SECONDS = 2
_MAX_IGNORED_RESTORES = 2


@dataclass(eq=False)
class Lease:
    """A request's right to run. Unless it is pinned, `slot` is only the one that the server is expected to choose."""

    request: Completion
    slot: Slot
    is_pinned: bool
    states_before: dict[int, dict[str, Any]] = field(default_factory=dict)
    n_restored: int = 0
    reply: ReplyWatcher = field(default_factory=ReplyWatcher)

    def body(self) -> bytes:
        return self.request.encode(id_slot=self.slot.id) if self.is_pinned else self.request.encode()


class Scheduler:
    """Attributes:
    n_requests: How many requests are running or waiting.
    last_activity: When the last one ended, by `time.monotonic`.
    """

    def __init__(self, upstream: Upstream, cache: SlotCache, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._cache = cache
        self._facts = facts
        self.slots = [Slot(slot_id) for slot_id in range(facts.n_slots)]
        self.n_requests = 0
        self.last_activity = 0.0
        self._leases: set[Lease] = set()
        # Whoever saves, erases or restores a slot holds this. It is fair, so it is also the queue of requests.
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._n_ignored_restores = 0
        self._model_stamps = self._stamp_model_files()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the requests, the slots or the spool."""
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def all_slots(self) -> AsyncIterator[list[Slot]]:
        """Wait for the running requests to end, and hold back any others."""
        async with self._turn:
            await self.until(lambda: not self._leases)
            yield self.slots
        self._notify()

    @contextlib.asynccontextmanager
    async def lease(self, request: Completion) -> AsyncIterator[Lease]:
        """Wait for a slot and fill it. The block must have hung up on the server by the time it ends."""
        self.n_requests += 1
        lease = None
        try:
            if chosen := self._chosen_slot(request):
                await self.until(lambda: not chosen.is_leased)  # Others need not queue behind this.
            async with self._turn:
                lease = await self._admit(request)
                await uninterrupted(self._prepare(lease))
            self._notify()
            try:
                yield lease
            finally:
                await uninterrupted(self._finish(lease))
        finally:
            self.n_requests -= 1
            self.last_activity = time.monotonic()
            if lease:
                self._release(lease)
            self._notify()

    def _release(self, lease: Lease) -> None:
        self._leases.remove(lease)
        lease.slot.is_leased = False
        lease.slot.is_ending = False
        lease.slot.last_used = time.monotonic()

    # ---- Choosing a slot ----

    def _chosen_slot(self, request: Completion) -> Slot | None:
        return None if request.chosen_slot is None else self.slots[request.chosen_slot % len(self.slots)]

    async def _admit(self, request: Completion) -> Lease:
        if self._facts.sleep_seconds and not self._leases:
            await self._notice_sleep()
        while True:
            chosen = self._chosen_slot(request)
            available = [slot for slot in ([chosen] if chosen else self.slots) if not slot.is_leased or slot.is_ending]
            changed = self._changed
            if available:
                slot = await self._best_slot(request, available)
                is_pinned = self._can_pin(request)
                if not slot.is_leased and (is_pinned or self._may_run_unpinned(request)):
                    break
            await changed.wait()
        slot.is_leased = True
        lease = Lease(request, slot, is_pinned)
        self._leases.add(lease)
        return lease

    async def _best_slot(self, request: Completion, available: list[Slot]) -> Slot:
        """Choose as the server does: the most similar slot if any is similar, and else the least recently used."""
        if not request.is_tokenized and not request.reuses_shifted_chunks:
            for slot in available:
                if slot.n_restored == 0 and slot.n_cacheable == ALL and slot.is_continued_by(request):
                    return slot
        await request.tokenize(self._upstream, self._facts.n_ctx)
        for slot in available:
            await self._update_tokens(slot, request)

        best = max(available, key=lambda slot: slot.n_common(request))
        n_common = best.n_common(request)
        if n_common > self._facts.min_similarity * len(request.tokens) or 2 * n_common > len(best.tokens):
            return best
        return min(available, key=lambda slot: (slot.is_leased, slot.scope is not None, slot.last_used))

    async def _update_tokens(self, slot: Slot, request: Completion) -> None:
        """Tokenize the slot's last request, if that was put off and the difference may matter now."""
        last = slot.request
        if last is None or last.is_tokenized or slot.is_saved or 2 * slot.n_common(request) < len(slot.tokens):
            return
        await last.tokenize(self._upstream, self._facts.n_ctx)
        if slot.request is last:
            slot.tokens = last.tokens

    def _can_pin(self, request: Completion) -> bool:
        """A pinned request could find its slot taken by an unpinned one, and wait while others are free."""
        has_unknown_prompt = request.is_tokenized and len(request.tokens) == 0 and request.chosen_slot is None
        return (
            request.takes_one_given_slot and not has_unknown_prompt and all(lease.is_pinned for lease in self._leases)
        )

    def _may_run_unpinned(self, request: Completion) -> bool:
        return all(
            lease.request.scope == request.scope and not self._cache.needs_exact_prompts(lease.slot)
            for lease in self._leases
        )

    def _stamp_model_files(self) -> list[tuple[int, int] | None]:
        stats = [path.stat() if path.exists() else None for path in self._facts.model_files]
        return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]

    async def _notice_sleep(self) -> None:
        """A server that has slept has new slots, which have run no task, and has loaded its model anew."""
        states = await self._upstream.slot_states()
        for slot in self.slots:
            if states[slot.id].get("id_task", -1) < 0 and slot.request is not None:
                await self._upstream.slot_action(slot.id, "erase")
                slot.clear()
        if self._stamp_model_files() != self._model_stamps:
            self._cache.turn_off("the model's file has changed, and the server loads it again when it wakes")

    # ---- Filling it ----

    async def _prepare(self, lease: Lease) -> None:
        if lease.is_pinned:
            await self._prepare_pinned(lease)
        else:
            await self._prepare_unpinned(lease)

    async def _prepare_pinned(self, lease: Lease) -> None:
        request, slot = lease.request, lease.slot
        if request.is_tokenized:
            await self._make_room(lease, [other for other in self.slots if not other.is_leased])
            if self._cache.is_in_the_way(slot, request):
                await self._cache.evict(slot)
            elif slot.would_lose_work(request):
                await self._cache.save(slot)
            if request.has_exact_tokens or not self._facts.rewinds_unchecked:
                lease.n_restored = await self._cache.restore(slot, request)
        if request.reuses_shifted_chunks and slot.scope is not None:
            say_once("what follows a chunk that n_cache_reuse has shifted is not stored")
            slot.n_cacheable = min(slot.n_cacheable, slot.n_common(request))
        slot.note_request(request)

    async def _prepare_unpinned(self, lease: Lease) -> None:
        request, expected = lease.request, lease.slot
        lease.states_before = await self._upstream.slot_states()
        if any(other is not lease and self._leaves_unknown_kv(other) for other in self._leases):
            return  # Any slot may hold such KV by now, so none is safe to save.
        idle = [
            slot
            for slot in self.slots
            if (slot is expected or not slot.is_leased) and not lease.states_before[slot.id]["is_processing"]
        ]
        goes_on = not request.is_tokenized or expected.is_continued_by(request)
        for slot in idle:
            is_spoilt = slot.n_cacheable != ALL and not self._leaves_unknown_kv(lease)
            if slot.scope != request.scope or self._cache.needs_exact_prompts(slot) or is_spoilt:
                await self._cache.evict(slot)

        if not goes_on and len(request.tokens) > 0 and expected in idle and not self._facts.rewinds_unchecked:
            await self._make_room(lease, [slot for slot in idle if slot is not expected])
            if expected.would_lose_work(request):
                await self._cache.save(expected)
            await self._cache.restore(expected, request)
        is_similar = expected.n_common(request) > self._facts.min_similarity * len(request.tokens)
        if not goes_on and not is_similar:  # Then the server may choose any slot.
            for slot in idle:
                await self._cache.save(slot)
        lease.states_before = await self._upstream.slot_states()

    def _leaves_unknown_kv(self, lease: Lease) -> bool:
        """Return whether this is an unpinned request whose KV must not be stored."""
        request = lease.request
        is_unsafe = request.route is Route.OTHER or request.reuses_shifted_chunks or self._facts.may_shift
        return not lease.is_pinned and (is_unsafe or not request.cache_prompt)

    async def _make_room(self, lease: Lease, idle: list[Slot]) -> None:
        """In a unified cache, a restore fails for want of cells, and a prefill drops idle slots unsaved."""
        if not self._facts.is_unified:
            return
        for slot in sorted(idle, key=lambda slot: slot.last_used):
            n_others = sum(other.size for other in self.slots if other is not lease.slot)
            if n_others + len(lease.request.tokens) < self._facts.n_ctx:
                return
            await self._cache.evict(slot)

    # ---- Afterwards ----

    async def wait_until_started(self, lease: Lease, sending: asyncio.Task[Any]) -> None:
        """Wait until it is safe to hang up. Before, the request could still start once its slot has been given away."""
        while not sending.done():
            states = await self._upstream.slot_states()
            if self._has_started(lease, states):
                return
            await asyncio.wait([sending], timeout=_POLL_SECONDS)

    def _has_started(self, lease: Lease, states: dict[int, dict[str, Any]]) -> bool:
        if lease.is_pinned:
            return bool(states[lease.slot.id]["is_processing"])
        return _count_processing(states) >= len(self._leases) or _count_processing(states) == len(self.slots)

    async def _wait_until_stopped(self, lease: Lease) -> None:
        """Wait for the server to notice a hang-up. Some builds lose track of tasks that queue for a busy slot."""
        give_up_time = time.monotonic() + _ENDING_SECONDS
        while True:
            states = await self._upstream.slot_states()
            if lease.is_pinned and not states[lease.slot.id]["is_processing"]:
                return
            if not lease.is_pinned and _count_processing(states) < len(self._leases):
                return
            if lease.slot.is_ending and time.monotonic() > give_up_time:
                lease.slot.is_ending = False
                self._notify()
            await asyncio.sleep(_POLL_SECONDS)

    async def _finish(self, lease: Lease) -> None:
        lease.slot.is_ending = True
        if not lease.reply.is_complete:
            await self._wait_until_stopped(lease)
        if lease.is_pinned:
            self._note_pinned_result(lease)
        else:
            self._note_unpinned_result(lease, await self._upstream.slot_states())

        timings = lease.reply.timings
        if "prompt_n" in timings and "prompt_ms" in timings:
            self._cache.store.note_prefill(int(timings["prompt_n"]), timings["prompt_ms"] / 1000)
        if self._facts.is_unified and sum(slot.size for slot in self.slots) > self._facts.n_ctx:
            for slot in self.slots:
                if not slot.is_leased:  # The server has dropped some of these to make room.
                    slot.forget_tokens()
                    slot.is_saved = slot.scope is None

    def _note_pinned_result(self, lease: Lease) -> None:
        request, slot, reply = lease.request, lease.slot, lease.reply
        n_reused, n_evaluated, n_answer = (reply.count(name) for name in ("cache_n", "prompt_n", "predicted_n"))
        n_prompt = len(request.tokens) or None
        if n_reused is not None and n_evaluated is not None:
            n_prompt = n_reused + n_evaluated
            self._check_restore_was_used(lease, n_reused)
            has_slot_to_itself = all(other.is_pinned for other in self._leases)
            if n_reused <= slot.n_cacheable and has_slot_to_itself and not request.reuses_shifted_chunks:
                slot.n_cacheable = ALL
        slot.n_answer = n_answer or 0
        slot.size = (n_prompt or slot.size) + slot.n_answer

        is_counted = reply.is_complete and n_prompt is not None and n_answer is not None
        if self._facts.may_shift and not (is_counted and slot.size < self._facts.n_ctx):
            say_once("what may have been moved by a context shift is not stored")
            n_keep = request.integer("n_keep", self._facts.n_keep)
            n_unshifted = min(len(request.tokens) if n_keep < 0 else n_keep, self._facts.n_ctx - 4)
            slot.n_cacheable = min(slot.n_cacheable, n_unshifted)
            slot.size = min(slot.size, self._facts.n_ctx)
            if is_counted:
                slot.tokens = slot.tokens[:n_unshifted]

    def _check_restore_was_used(self, lease: Lease, n_reused: int) -> None:
        if not lease.n_restored or not lease.request.has_exact_tokens:
            return
        self._n_ignored_restores = self._n_ignored_restores + 1 if n_reused == 0 else 0
        if self._n_ignored_restores >= _MAX_IGNORED_RESTORES:
            self._cache.turn_off("this llama-server prefills again what was restored. Update it, or try --swa-full")

    def _note_unpinned_result(self, lease: Lease, states: dict[int, dict[str, Any]]) -> None:
        """Any slot that has run a new task since the request began may have run this one."""
        request = lease.request
        used = [
            slot for slot in self.slots if states[slot.id].get("id_task") != lease.states_before[slot.id].get("id_task")
        ]
        for slot in used:
            slot.scope = request.scope
            slot.is_saved = False
            slot.last_used = time.monotonic()
            if self._leaves_unknown_kv(lease):
                slot.n_cacheable = 0
        if len(used) == 1:
            used[0].note_request(request)
        elif lease.slot in used:
            lease.slot.note_request(request)


def _count_processing(states: dict[int, dict[str, Any]]) -> int:
    return sum(bool(state["is_processing"]) for state in states.values())
