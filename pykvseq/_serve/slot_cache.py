"""Saves, empties and loads llama-server's slots. The scheduler says when a slot may be touched."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pykvseq._errors import KvseqError
from pykvseq._serve.completion import Completion, Route, Scope
from pykvseq._serve.costs import Costs
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import ServerFacts, save_slot
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_files import SlotFile
from pykvseq._serve.slot_store import SlotStore
from pykvseq._serve.spool import SavedSlot, Spool
from pykvseq._serve.support import say_once
from pykvseq._serve.tokenizer import Tokenizer
from pykvseq._serve.upstream import Refusal, Upstream

_FEW_SHIFTED_TOKENS = 16


class SlotCache:
    """A failure to save is logged, and costs only a miss. A failure to erase is raised.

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
        self.tokenizer = Tokenizer(upstream, facts)
        self.off_because: set[str] = set()
        self.misread_routes: set[Route] = set()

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
        """Put the slot's state in the spool, unless it is saved already or is not safe to store.

        Approximate KV goes straight to the store, so that any request may have any of the spool's files.
        """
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
        if slot.is_approximate:
            await self._store_approximate(slot, file)
        elif len(file.tokens) > 0 and await self._learn_media(slot, file):
            saved = SavedSlot(file, slot.scope.salt, n_prompt, slot.n_cacheable)
            self.spool.add(saved)
            return saved
        file.path.unlink()
        return None

    async def _store_approximate(self, slot: Slot, file: SlotFile) -> None:
        n_text = min((medium.start for medium in file.media or []), default=ALL)
        try:
            await self.store.save_approximate(slot.id, file, min(slot.n_cacheable, n_text))
        except (KvseqError, OSError, MemoryError) as error:
            say_once(f"not stored: {error}")

    async def _learn_media(self, slot: Slot, file: SlotFile) -> bool:
        """Learn the layouts of the file's media, and return whether it can be cached."""
        if not (file.tokens < 0).any():
            return True
        layouts = self._facts.media_layouts
        if layouts is None or not file.media:
            say_once("prompts with images or audio are not cached: give the projector's file with --mmproj")
            return False
        if last := slot.request:
            await self.tokenizer.tokenize(last)
            if last.mixed_prompt:
                layouts.learn(last.mixed_prompt, file, last.scope.salt)
                self.tokenizer.lay_out(last)
        return True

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
        if slot.is_approximate:  # Its next request is spliced anew.
            await self.evict(slot)
        last = slot.request
        if last is None or not last.cache_prompt or slot.n_cacheable != ALL or not self._facts.files_can_rewind:
            return
        await self.tokenizer.tokenize(last)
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
        if slot.is_approximate and n_common <= slot.n_exact:
            return True
        if self.needs_exact_prompts(slot) and (n_common < slot.min_rewind or not request.has_exact_tokens):
            return True
        # A few tokens of uncacheable KV would keep all that follows them from being stored.
        n_few = _FEW_SHIFTED_TOKENS if request.accepts_shifted_kv else len(request.tokens) / 2
        builds_on_it = n_common + slot.n_shiftable(request) - slot.n_cacheable > n_few
        return not builds_on_it and (n_common > slot.n_cacheable or slot.n_cacheable == 0)

    def needs_exact_prompts(self, slot: Slot) -> bool:
        """Return whether only the proxy can keep the server from rewinding this slot to a wrong state."""
        return self._facts.rewinds_unchecked and slot.min_rewind > 0

    async def load(self, slot: Slot, scope: Scope, path: Path) -> None:
        """Replace the slot's state with that file's. Raises Refusal, and then leaves the slot empty."""
        if self._facts.loras:
            await self._erase_after_a_request(slot)
        else:
            await self.erase(slot)  # Otherwise some builds abort, if they have a draft model.
        slot.scope = scope
        try:
            await self._upstream.slot_action(slot.id, "restore", path)
        except Refusal:
            await self.erase(slot)
            raise
