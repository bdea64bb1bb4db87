"""Saves slots and compresses their files at the times when no request has to wait for it."""

from __future__ import annotations

import asyncio
import contextlib
import time

from pykvseq._serve.costs import SAVE_SECONDS_PER_BYTE
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.scheduler import Scheduler
from pykvseq._serve.slot import Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import uninterrupted
from pykvseq._serve.upstream import Upstream

# A save starts after a pause of a second, plus five times as long as it will stall the server.
_MIN_PAUSE_SECONDS = 1
_PAUSE_SECONDS_PER_BYTE = 5 * SAVE_SECONDS_PER_BYTE


class Saver:
    def __init__(self, upstream: Upstream, scheduler: Scheduler, cache: SlotCache, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._scheduler = scheduler
        self._cache = cache
        self._facts = facts

    def _unsaved_slots(self) -> list[Slot]:
        return sorted((slot for slot in self._scheduler.slots if not slot.is_saved), key=lambda slot: slot.last_used)

    def _is_idle_with_work(self) -> bool:
        return self._scheduler.n_requests == 0 and bool(self._unsaved_slots() or self._cache.spool)

    def _seconds_until_due(self) -> float:
        n_bytes = max((slot.size for slot in self._unsaved_slots()), default=0) * self._facts.token_bytes
        pause = _MIN_PAUSE_SECONDS + n_bytes * _PAUSE_SECONDS_PER_BYTE
        if self._facts.sleep_seconds:
            pause = min(pause, self._facts.sleep_seconds / 2)  # Sleep loses the slots.
        return self._scheduler.last_activity + pause - time.monotonic()

    async def run(self) -> None:
        """Work until cancelled, one slot or file at a time, so that one state at most is in memory."""
        spool = self._cache.spool
        while True:
            await self._scheduler.until(lambda: spool.is_urgent or self._is_idle_with_work())
            if spool.is_urgent:
                await spool.store_one()
            elif self._seconds_until_due() > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(self._seconds_until_due(), _MIN_PAUSE_SECONDS)):
                        await self._scheduler.until(lambda: spool.is_urgent)
            elif self._unsaved_slots():
                await self._save(self._unsaved_slots()[0])
            else:
                await spool.store_one()

    async def _save(self, slot: Slot) -> None:
        async with self._scheduler.all_slots():
            if self._facts.sleep_seconds and (await self._upstream.call("/props")).get("is_sleeping"):
                slot.clear()  # A save would wake the server, and find nothing.
            else:
                await uninterrupted(self._cache.save(slot))

    async def save_all_slots(self) -> None:
        """Wait for the requests to end, and save what they leave."""
        await self._scheduler.until(lambda: self._scheduler.n_requests == 0)
        for slot in self._unsaved_slots():
            await self._save(slot)
