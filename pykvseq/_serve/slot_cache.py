"""Moves state between llama-server's slots, the spool and the store. The scheduler says when a slot may be touched."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pykvseq._errors import KvseqError
from pykvseq._serve.completion import Completion, Route, Scope
from pykvseq._serve.costs import Costs
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import ServerFacts, save_slot
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_store import SlotStore
from pykvseq._serve.spool import SavedSlot, Spool
from pykvseq._serve.support import say, say_once
from pykvseq._serve.upstream import Refusal, Upstream

# Loading this many tokens from a slot file takes about as long as prefilling one.
_RAW_RESTORE_SPEEDUP = 100
_FEW_SHIFTED_TOKENS = 16


class SlotCache:
    """A failure to save or restore is logged, and costs only a miss. A failure to erase is raised.

    Attributes:
        off_because: The reasons why nothing is saved or restored for now, if there are any.
        misread_routes: Those on which the server has made other tokens of a prompt than the proxy did.
    """

    def __init__(self, upstream: Upstream, folder: PrivateFolder, store: SlotStore, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._folder = folder
        self._facts = facts
        self.store = store
        self.spool = Spool(store, facts.n_slots, files_can_rewind=facts.files_can_rewind)
        self.costs = Costs(facts)
        self.off_because: set[str] = set()
        self.misread_routes: set[Route] = set()
        self.n_hits = 0
        self.n_tokens_restored = 0

    def turn_off(self, reason: str) -> None:
        say_once(f"not caching: {reason}")
        self.off_because.add(reason)

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        self.costs.note_prefill(n_tokens, seconds)
        self.store.note_prefill(n_tokens, seconds)

    def covers(self, scope: Scope) -> bool:
        if scope.loras:
            say_once("requests that choose their own LoRAs are not cached")
        return not scope.loras and not self.off_because

    async def save(self, slot: Slot) -> SavedSlot | None:
        """Put the slot's state in the spool, unless it is saved already or is not safe to store."""
        was_saved = slot.is_saved
        slot.is_saved = True
        is_of_use = slot.n_cacheable == ALL or (slot.n_cacheable > 0 and self._facts.can_rewind)
        if was_saved or not is_of_use or slot.scope is None or not self.covers(slot.scope):
            return None
        try:
            file = await save_slot(self._upstream, slot.id, self._folder.new_slot_file())
        except (Refusal, KvseqError, OSError) as error:
            say_once(f"not stored: {error}")
            return None
        n_prompt = max(len(file.tokens) - slot.n_answer, 0)
        slot.hold(file.tokens)
        has_media = bool((file.tokens < 0).any())
        if has_media:
            say_once("prompts with images or audio are not cached")
        if has_media or len(file.tokens) == 0:
            file.path.unlink()
            return None
        saved = SavedSlot(file, slot.scope.salt, n_prompt, slot.n_cacheable)
        self.spool.add(saved)
        return saved

    async def erase(self, slot: Slot) -> None:
        if slot.scope is None:
            return
        if slot.scope.loras or not self._facts.can_rewind:
            await self._erase_after_a_request(slot)
        else:
            await self._upstream.slot_action(slot.id, "erase")
            slot.clear()

    async def _erase_after_a_request(self, slot: Slot) -> None:
        """Leave the slot empty, with the server's own adapters and no checkpoints.

        Many builds keep a slot's adapters and checkpoints through an erase and a restore, and then apply them to the
        new state. They also drop that state if the next request has other adapters than the last, or is the first.
        """
        with contextlib.suppress(Refusal):
            await self._upstream.evaluate(slot.id, self._facts.some_token)
        await self._upstream.slot_action(slot.id, "erase")
        slot.clear()

    async def evict(self, slot: Slot) -> None:
        await self.save(slot)
        await self.erase(slot)

    async def set_aside(self, slot: Slot) -> None:
        """Move the slot's state to a file that stays, if its last request would find all of its prompt there."""
        last = slot.request
        if last is None or not last.cache_prompt or slot.n_cacheable != ALL or not self._facts.files_can_rewind:
            return
        await last.tokenize(self._upstream, self._facts.n_ctx)
        if slot.is_saved and not slot.holds_prompt_of(last):
            return
        slot.is_saved = False  # An earlier save's file may be gone.
        saved = await self.save(slot)
        if saved and slot.holds_prompt_of(last):
            saved.was_set_aside = True
            await self.erase(slot)

    def is_in_the_way(self, slot: Slot, request: Completion) -> bool:
        """Return whether the slot must be emptied before the request runs in it."""
        if slot.scope != request.scope:
            return True
        n_common = slot.n_common(request)
        if self.needs_exact_prompts(slot) and (n_common < slot.min_rewind or not request.has_exact_tokens):
            return True
        # A few tokens of uncacheable KV would keep all that follows them from being stored.
        n_few = _FEW_SHIFTED_TOKENS if request.accepts_shifted_kv else len(request.tokens) / 2
        builds_on_it = n_common + slot.n_shiftable(request) - slot.n_cacheable > n_few
        return not builds_on_it and (n_common > slot.n_cacheable or slot.n_cacheable == 0)

    def needs_exact_prompts(self, slot: Slot) -> bool:
        """Return whether only the proxy can keep the server from rewinding this slot to a wrong state."""
        return self._facts.rewinds_unchecked and slot.min_rewind > 0

    async def restore(self, slot: Slot, request: Completion, forks: set[int]) -> int:
        """Replace the slot's state if the spool or the store has more of the prompt. Return how much they had, or 0.

        Add to `forks` the positions at which a checkpoint would serve other prompts.
        """
        if len(request.tokens) < 2 or not request.cache_prompt or not self.covers(request.scope):
            return 0
        n_held = slot.n_likely_held(request) + slot.n_shiftable(request)
        if not request.accepts_shifted_kv:
            n_held = min(n_held, slot.n_cacheable)
        spooled = self._folder.new_slot_file()
        decoded = self._folder.new_slot_file()
        try:
            n_spooled, saved = self.spool.longest_match(request.tokens[:-1], request.scope.salt)
            if saved and (n_spooled - n_held) * _RAW_RESTORE_SPEEDUP > len(saved.file.tokens):
                spooled.hardlink_to(saved.file.path)  # The spool may be done with its own name at any moment.
            else:
                n_spooled, saved = 0, None

            loaded = await self.store.load(request.tokens, max(n_held, n_spooled), request.scope.salt, decoded)
            n_decoded = loaded.n_tokens
            forks.update(loaded.checkpoints)
            if (
                self._facts.keeps_stale_windows
                and len(request.tokens) - (n_decoded or n_spooled) > self._facts.n_ubatch
            ):
                return 0  # Such a build can also drop a restored window, in a batch of several ubatches.
            if n_decoded:
                await self._load(slot, request, decoded)
                slot.hold(request.tokens[:n_decoded])
            elif saved:
                await self._load(slot, request, spooled)
                slot.hold(saved.file.tokens)
                slot.n_cacheable = saved.n_cacheable
            else:
                return 0
        except (Refusal, KvseqError, OSError, MemoryError) as error:
            say_once(f"not restored: {error}")
            return 0
        finally:
            spooled.unlink(missing_ok=True)
            decoded.unlink(missing_ok=True)

        n_restored = n_decoded or n_spooled
        if not self._facts.can_rewind and (n_decoded or not self._facts.files_can_rewind):
            slot.min_rewind = n_restored
        self.n_hits += 1
        self.n_tokens_restored += n_restored - n_held
        say(f"slot {slot.id} restored {n_restored} of {len(request.tokens)} tokens")
        return n_restored

    async def _load(self, slot: Slot, request: Completion, path: Path) -> None:
        if self._facts.loras:
            await self._erase_after_a_request(slot)
        else:
            await self.erase(slot)  # Otherwise some builds abort, if they have a draft model.
        slot.scope = request.scope
        try:
            await self._upstream.slot_action(slot.id, "restore", path)
        except Refusal:
            await self.erase(slot)
            raise
