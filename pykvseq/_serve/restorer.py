"""Fills a slot for a request, from the spool or the store."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pykvseq._errors import KvseqError
from pykvseq._serve.completion import Completion
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import ServerFacts, save_slot
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.slot_store import Loaded
from pykvseq._serve.spool import SavedSlot
from pykvseq._serve.support import say_once
from pykvseq._serve.upstream import Refusal, Upstream

# Loading this many tokens from a slot file takes about as long as prefilling one.
_RAW_RESTORE_SPEEDUP = 100


@dataclass
class Restored:
    """What a request was given.

    Attributes:
        n_tokens: How many of its prompt's tokens the file had that replaced the slot's state, or 0 if none did.
        n_gained: How many of those the slot had lacked.
        n_spliced: How many were added later, as approximate KV.
        seconds_saved: What to add to the cache's own estimate, which knows neither the spool nor the time of a load.
        fork_in_spool: Where the prompt leaves the most similar one that is not stored yet, or -1 if it leaves none.
        next_span: Where the store has approximate KV to go on with.
        forks: Where other prompts may leave this one, for a model that cannot rewind.
    """

    n_tokens: int = 0
    n_gained: int = 0
    n_spliced: int = 0
    seconds_saved: float = 0
    fork_in_spool: int = -1
    has_failed: bool = False
    next_span: int | None = None
    forks: set[int] = field(default_factory=set)


class Restorer:
    """A failure is logged, and costs only a miss."""

    def __init__(self, upstream: Upstream, folder: PrivateFolder, cache: SlotCache, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._folder = folder
        self._cache = cache
        self._facts = facts

    @contextlib.contextmanager
    def _attempt(self, restored: Restored) -> Iterator[tuple[Path, Path]]:
        """Yield two paths for slot files, which last for the block."""
        paths = self._folder.new_slot_file(), self._folder.new_slot_file()
        try:
            yield paths
        except (Refusal, KvseqError, OSError, MemoryError) as error:
            say_once(f"not restored: {error}")
            restored.has_failed = True
        finally:
            for path in paths:
                path.unlink(missing_ok=True)

    async def restore(self, slot: Slot, request: Completion) -> Restored:
        """Replace the slot's state if the spool or the store has more of the prompt."""
        restored = Restored()
        if len(request.tokens) >= 2 and request.cache_prompt and self._cache.covers(request.scope):
            with self._attempt(restored) as (spooled, decoded):
                await self._restore(slot, request, restored, spooled, decoded)
                return restored
            if slot.is_approximate:  # The cache may no longer know that it is.
                await self._cache.erase(slot)
        return restored

    async def _restore(self, slot: Slot, request: Completion, restored: Restored, spooled: Path, decoded: Path) -> None:
        n_held = slot.n_likely_held(request) + slot.n_shiftable(request)
        if not request.accepts_shifted_kv:
            n_held = min(n_held, slot.n_cacheable)
        restored.fork_in_spool = self._cache.spool.fork(request.tokens[:-1], request.scope.salt)
        n_spooled, saved = self._link_from_spool(request, n_held, spooled)
        n_exact = ALL if saved else slot.n_exact
        loaded = await self._cache.store.load(slot.id, request, max(n_held, n_spooled), n_exact, decoded)
        if loaded.is_stale and n_exact != ALL:
            await self._cache.erase(slot)
            self._cache.store.discard_request(slot.id)
            await self._restore(slot, request, restored, spooled, decoded)
            return
        restored.next_span = loaded.next_span
        restored.forks.update(loaded.checkpoints)

        n_decoded = loaded.n_tokens if loaded.n_tokens > max(n_held, n_spooled) else 0
        n_restored = n_decoded or n_spooled
        if self._facts.keeps_stale_windows and len(request.tokens) - n_restored > self._facts.n_ubatch:
            return  # Such a build can also drop a restored window, in a batch of several ubatches.
        if n_decoded:
            await self._load_decoded(slot, request, loaded, decoded, restored)
        elif saved:
            await self._load(slot, request, spooled, restored)
            slot.hold(saved.file.tokens)
            slot.n_cacheable = saved.n_cacheable
        else:
            return
        if not self._facts.can_rewind and (n_decoded or not self._facts.files_can_rewind):
            slot.min_rewind = n_restored
        restored.n_tokens = n_restored
        restored.n_gained = n_restored - n_held
        restored.seconds_saved += self._cache.costs.prefill_seconds(max(n_spooled - n_held, 0))

    def _link_from_spool(self, request: Completion, n_held: int, link: Path) -> tuple[int, SavedSlot | None]:
        n_spooled, saved = self._cache.spool.longest_match(request.tokens[:-1], request.scope.salt)
        if saved is None or (n_spooled - n_held) * _RAW_RESTORE_SPEEDUP <= len(saved.file.tokens):
            return 0, None
        link.hardlink_to(saved.file.path)  # The spool may be done with its own name at any moment.
        return n_spooled, saved

    async def splice(self, slot: Slot, request: Completion, restored: Restored) -> None:
        """Add the `next_span` to a slot that holds exactly the tokens before it."""
        n_held, restored.next_span = restored.next_span, None
        with self._attempt(restored) as (own, spliced):
            file = await save_slot(self._upstream, slot.id, own)
            if len(file.tokens) != n_held or not slot.holds(file.tokens):
                raise Refusal("the slot does not hold what it has evaluated")
            loaded = await self._cache.store.splice(slot.id, request, file, spliced)
            if loaded.n_tokens:
                await self._load_decoded(slot, request, loaded, spliced, restored)
                slot.is_saved = False
                restored.n_spliced += loaded.n_tokens - len(file.tokens)
            if not loaded.is_stale:
                restored.next_span = loaded.next_span
                return
        if slot.is_approximate:  # The cache may no longer know that it is.
            await self._cache.erase(slot)

    async def _load_decoded(
        self, slot: Slot, request: Completion, loaded: Loaded, path: Path, restored: Restored
    ) -> None:
        await self._load(slot, request, path, restored)
        slot.hold(request.tokens[: loaded.n_tokens])
        slot.n_exact = loaded.n_exact if loaded.n_exact < loaded.n_tokens else ALL

    async def _load(self, slot: Slot, request: Completion, path: Path, restored: Restored) -> None:
        began = time.monotonic()
        await self._cache.load(slot, request.scope, path)
        restored.seconds_saved -= time.monotonic() - began
