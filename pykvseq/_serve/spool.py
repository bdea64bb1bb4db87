"""Slot files that wait to be compressed into the store. Meanwhile they can be restored as they are."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from pykvseq._errors import KvseqError
from pykvseq._serve.slot_files import SlotFile
from pykvseq._serve.slot_store import SlotStore
from pykvseq._serve.support import say_once
from pykvseq._tokens import Tokens, common_prefix_length

# Past the first two limits, files are compressed even while the server is busy. Past the others, they are dropped.
_CROWDED_FILES = 8
_CROWDED_BYTES = 2**30
_MAX_FILES = 64
_MAX_BYTES = 8 * 2**30
_MIN_FILES = 2  # however large they are


@dataclass(eq=False)
class SavedSlot:
    file: SlotFile
    salt: str
    n_prompt: int  # The tokens after these are the answer.
    n_cacheable: int
    was_set_aside: bool = False
    is_urgent: bool = False  # Whether it is to be stored even while the server is busy.

    @property
    def tokens(self) -> Tokens:
        return self.file.tokens[: self.n_cacheable]


class Spool:
    """Its length is the number of files that wait.

    Two kinds of file stay once they are stored, within the same limits, in place of the server's RAM cache. One is a
    file that can be rewound only through the server's own checkpoints, which the store does not take. The other is
    that of a slot that was set aside, of which there are at most as many as slots.
    """

    def __init__(self, store: SlotStore, n_slots: int, *, files_can_rewind: bool) -> None:
        self._store = store
        self._files_can_rewind = files_can_rewind
        self._keeps_all = files_can_rewind and not store.can_rewind
        self._max_stored = _MAX_FILES if self._keeps_all else n_slots
        self._stored: list[SavedSlot] = []
        self._waiting: list[SavedSlot] = []  # the oldest first
        self._in_progress: SavedSlot | None = None
        self._storing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def is_urgent(self) -> bool:
        is_crowded = len(self) > _CROWDED_FILES or _total_size(self._waiting) > _CROWDED_BYTES
        return is_crowded or any(saved.is_urgent for saved in self._waiting)

    def add(self, saved: SavedSlot) -> None:
        """Take over the file. A checkpoint is of use only at its own position, so only then do its prefixes stay."""
        for other in self._stored + self._waiting:
            is_prefix = common_prefix_length(other.tokens, saved.tokens) == len(other.tokens)
            is_redundant = is_prefix and (self._store.can_rewind or len(other.tokens) == len(saved.tokens))
            if other.salt == saved.salt and is_redundant:
                self._drop(other)
        self._waiting.append(saved)
        while self._stored and _is_too_much(self._stored + self._waiting):
            self._drop(self._stored[0])
        while _is_too_much(self._waiting):
            say_once("some prompts are not stored: slots are reused faster than their states can be compressed")
            self._drop(self._waiting[0])

    def _drop(self, saved: SavedSlot) -> None:
        (self._stored if saved in self._stored else self._waiting).remove(saved)
        saved.file.path.unlink(missing_ok=True)

    def longest_match(self, prefix: Tokens, salt: str) -> tuple[int, SavedSlot | None]:
        """Return the most of these tokens that a file can supply, and that file."""
        best: tuple[int, SavedSlot | None] = 0, None
        for saved in filter(None, [*reversed(self._waiting), self._in_progress, *reversed(self._stored)]):
            n_common = common_prefix_length(saved.tokens, prefix)
            is_usable = self._files_can_rewind or n_common == len(saved.file.tokens)
            if saved.salt == salt and is_usable and n_common > best[0]:
                best = n_common, saved
        return best

    def unstored(self, salt: str) -> list[SavedSlot]:
        return [saved for saved in (*self._waiting, self._in_progress) if saved and saved.salt == salt]

    def fork(self, prefix: Tokens, salt: str) -> int:
        """Return where the tokens leave the most similar file that waits, or -1 if they leave none."""
        matches = [(common_prefix_length(saved.tokens, prefix), -len(saved.tokens)) for saved in self.unstored(salt)]
        n_common, negated_length = max(matches, default=(-1, 0))
        return n_common if n_common < min(len(prefix), -negated_length) else -1

    async def store_all(self, salt: str) -> None:
        """Return once the store has all the files of that salt."""
        async with self._storing:
            while saved := next((saved for saved in self._waiting if saved.salt == salt), None):
                await self._store_file(saved)

    async def store_one(self, *, newest: bool = False) -> None:
        """Compress the oldest file that waits, or the newest. Urgent ones go first."""
        async with self._storing:
            if candidates := [saved for saved in self._waiting if saved.is_urgent] or self._waiting:
                await self._store_file(candidates[-1 if newest else 0])

    async def _store_file(self, saved: SavedSlot) -> None:
        self._waiting.remove(saved)
        self._in_progress = saved
        try:
            await self._store.save(saved.file, len(saved.tokens), saved.n_prompt, saved.salt)
        except (KvseqError, OSError, MemoryError) as error:
            say_once(f"not stored: {error}")
        finally:
            self._in_progress = None
            self._stored.append(saved)
            if not (self._keeps_all or saved.was_set_aside):
                self._drop(saved)
            elif len(self._stored) > self._max_stored:
                self._drop(self._stored[0])


def _total_size(files: list[SavedSlot]) -> int:
    return sum(saved.file.size for saved in files)


def _is_too_much(files: list[SavedSlot]) -> bool:
    return len(files) > _MAX_FILES or (len(files) > _MIN_FILES and _total_size(files) > _MAX_BYTES)
