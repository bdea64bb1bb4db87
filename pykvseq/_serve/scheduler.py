"""Decides when each request runs, and in which slot."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from pykvseq._serve.completion import Completion
from pykvseq._serve.lease import Lease
from pykvseq._serve.outcome import OutcomeRecorder
from pykvseq._serve.prefill import Prefiller
from pykvseq._serve.preparation import Preparer
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.relay import Reply
from pykvseq._serve.request_log import RequestLog
from pykvseq._serve.restorer import Restorer
from pykvseq._serve.slot import Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.slot_choice import SlotChooser
from pykvseq._serve.support import uninterrupted
from pykvseq._serve.upstream import SlotStates, Upstream

_POLL_SECONDS = 0.02
# The server notices a hang-up within a second. A slot that is still busy after this long is not worth waiting for.
_ENDING_SECONDS = 2


class Scheduler:
    """The queue of requests.

    Attributes:
        n_requests: How many requests are running or waiting.
        last_activity: When the last one ended, by `time.monotonic`.
    """

    def __init__(self, upstream: Upstream, cache: SlotCache, restorer: Restorer, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._cache = cache
        self.slots = [Slot(slot_id) for slot_id in range(facts.n_slots)]
        self.n_requests = 0
        self.last_activity = 0.0
        self._leases: set[Lease] = set()
        self._chooser = SlotChooser(cache, facts, self._leases)
        self._preparer = Preparer(upstream, cache, restorer, facts, self.slots, self._chooser)
        self.prefiller = Prefiller(upstream, cache, restorer, facts, self.send, self._notify)
        self._log = RequestLog(cache)
        self._recorder = OutcomeRecorder(cache, facts, self.slots)
        # Whoever touches a slot that is not its own holds this. It is fair, so it also keeps the requests in order.
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        cache.store.set_idle(True)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the requests, the slots or the spool."""
        while not condition():
            await self._changed.wait()

    async def metrics(self) -> bytes:
        """Return the lines for /metrics, which count every request that has been answered."""
        await self.until(lambda: not any(lease.reply.is_complete for lease in self._leases))
        return await self._log.metrics()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def all_slots(self) -> AsyncIterator[list[Slot]]:
        """Wait for the running requests to end, and hold back any others."""
        async with self._turn:
            await self.until(lambda: not self._leases)
            try:
                yield self.slots
            finally:
                self._notify()

    @contextlib.asynccontextmanager
    async def lease(self, request: Completion) -> AsyncIterator[Lease]:
        """Wait for a slot, and restore what there is. The block must have hung up on the server by the time it ends."""
        self.n_requests += 1
        self._cache.store.set_idle(False)
        lease = None
        try:
            if chosen := self._chosen_slot(request):
                await self.until(lambda: not chosen.is_leased)  # Others need not queue behind this.
            while lease is None:
                async with self._turn:
                    slot = await self._wait_for_slot(request)
                    if not self._is_being_prefilled(request, slot):
                        lease = self._admit(request, slot)
                        await uninterrupted(self._preparer.prepare(lease, self._leases - {lease}))
                        self.prefiller.plan(lease)
                if lease is None:  # Others need not queue behind this either.
                    await self.until(functools.partial(self._is_past_prefix, request, slot))
            self._notify()
            try:
                yield lease
            finally:
                await uninterrupted(self._finish(lease))
        finally:
            self.n_requests -= 1
            self._cache.store.set_idle(self.n_requests == 0)
            self.last_activity = time.monotonic()
            if lease:
                self._release(lease)
            self._notify()

    def _chosen_slot(self, request: Completion) -> Slot | None:
        return None if request.chosen_slot is None else self.slots[request.chosen_slot % len(self.slots)]

    def _is_being_prefilled(self, request: Completion, slot: Slot) -> bool:
        return any(self.prefiller.will_supply(leader, request, slot) for leader in self._leases)

    def _is_past_prefix(self, request: Completion, slot: Slot) -> bool:
        return not self._is_being_prefilled(request, slot)

    async def _wait_for_slot(self, request: Completion) -> Slot:
        if not self._leases:
            await self._preparer.notice_sleep()
        chosen = self._chosen_slot(request)
        while True:
            changed = self._changed
            available = [slot for slot in ([chosen] if chosen else self.slots) if not slot.is_leased or slot.is_ending]
            if available:
                slot = await self._chooser.best_slot(request, available)
                if self._is_being_prefilled(request, slot):
                    return slot
                if not self._can_pin(request):
                    for lease in self._leases:  # Between two steps, the server could give it their slots.
                        lease.may_prefill = False
                if not slot.is_leased and (self._can_pin(request) or self._may_run_unpinned(request)):
                    return slot
            await changed.wait()

    def _admit(self, request: Completion, slot: Slot) -> Lease:
        slot.is_leased = True
        lease = Lease(request, slot, self._can_pin(request))
        self._leases.add(lease)
        return lease

    def _can_pin(self, request: Completion) -> bool:
        has_unknown_prompt = request.is_tokenized and not request.is_known
        if not request.takes_one_given_slot or (has_unknown_prompt and request.chosen_slot is None):
            return False
        # It could otherwise find its slot taken by an unpinned request, and wait while others are free.
        return all(lease.is_pinned for lease in self._leases)

    def _may_run_unpinned(self, request: Completion) -> bool:
        return all(
            lease.request.scope == request.scope
            and not self._cache.needs_exact_prompts(lease.slot)
            and lease.stop is None
            and (request.reuse_edits or not lease.slot.is_approximate)
            for lease in self._leases
        )

    async def send(self, lease: Lease, request: Coroutine[Any, Any, Reply]) -> Reply:
        """Send a request under that lease, and return once its reply begins."""
        sending = asyncio.create_task(request)
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            await uninterrupted(self._hang_up(lease, sending))
            raise

    async def _hang_up(self, lease: Lease, sending: asyncio.Task[Reply]) -> None:
        try:
            await self._wait_until_started(lease, sending)
        finally:
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                (await sending).close()

    async def _wait_until_started(self, lease: Lease, sending: asyncio.Task[Any]) -> None:
        """Wait until it is safe to hang up. Before, the request could still start once its slot has been given away."""
        while not sending.done() and not self._is_running(lease, await self._upstream.slot_states()):
            await asyncio.wait([sending], timeout=_POLL_SECONDS)

    def _is_running(self, lease: Lease, states: SlotStates) -> bool:
        if lease.is_pinned:
            return bool(states[lease.slot.id]["is_processing"])
        return sum(bool(state["is_processing"]) for state in states.values()) >= len(self._leases)

    async def _wait_until_stopped(self, lease: Lease) -> SlotStates:
        """Wait for the server to notice a hang-up. Some builds lose track of tasks that queue for a busy slot."""
        give_up_time = time.monotonic() + _ENDING_SECONDS
        while self._is_running(lease, states := await self._upstream.slot_states()):
            if lease.slot.is_ending and time.monotonic() > give_up_time:
                lease.slot.is_ending = False
                self._notify()
            await asyncio.sleep(_POLL_SECONDS)
        return states

    async def _finish(self, lease: Lease) -> None:
        lease.slot.is_ending = True
        states: SlotStates = {}
        if not lease.reply.is_complete:
            states = await self._wait_until_stopped(lease)
        elif not lease.is_pinned:
            states = await self._upstream.slot_states()
        self._recorder.record(lease, states, self._leases - {lease})

    def _release(self, lease: Lease) -> None:
        self._log.add(lease)
        self._leases.remove(lease)
        lease.slot.is_leased = False
        lease.slot.is_ending = False
        lease.slot.last_used = time.monotonic()
