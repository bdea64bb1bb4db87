"""Lets libkvseq read and write slot files as if they were a sequence of a context."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from pykvseq._engine import STATE_HEAD
from pykvseq._serve.media import Medium
from pykvseq._serve.slot_files import SlotFile
from pykvseq._tokens import NO_TOKENS, Tokens


class FileEngine:
    """An Engine whose sequence is a slot file. It counts positions, of which an image may take fewer than tokens.

    Attributes:
        target: Where a restored file goes.
        n_written: How many tokens the one that has been written there has, or 0.
    """

    def __init__(self, probe: Callable[[Tokens], SlotFile]) -> None:
        self._probe = probe
        self._template: SlotFile | None = None
        self._file: SlotFile | None = None
        self._memory_size = 0
        self._n_tokens = 0
        self.start(NO_TOKENS, [], NO_TOKENS)

    def start(self, prompt: Tokens, media: list[Medium], positions: Tokens, target: Path = Path()) -> None:
        """Name the tokens of which the sequence holds a prefix, and the position of each."""
        self._prompt = prompt
        self._media = media
        self._positions = positions
        self.target = target
        self.n_written = 0

    def hold(self, file: SlotFile) -> None:
        self._file = file
        self._memory_size = file.memory_size()
        self._n_tokens = len(file.tokens)

    def evaluate(self, tokens: Tokens) -> int:
        self._template = self._probe(tokens)
        self.start(tokens, [], np.arange(len(tokens), dtype=np.int32))
        self.hold(self._template)
        return self._n_tokens

    def stand_for(self, n_tokens: int) -> None:
        """Stand for a slot whose state is not at hand. It counts as empty for all but a lookup."""
        self._file = None
        self._n_tokens = n_tokens

    def _n_positions(self) -> int:
        return int(self._positions[self._n_tokens - 1]) + 1 if self._n_tokens else 0

    def length(self) -> int:
        return self._n_positions() if self._file else 0

    def truncate(self, n_positions: int) -> int:
        self._n_tokens = min(self._n_tokens, int(np.searchsorted(self._positions, n_positions)))
        return self._n_positions()

    def state_size(self) -> int:
        return len(STATE_HEAD) + self._memory_size

    def read(self, state: memoryview) -> int:
        assert self._file
        state[: len(STATE_HEAD)] = STATE_HEAD
        return len(STATE_HEAD) + self._file.read_memory(state[len(STATE_HEAD) :])

    def write(self, state: memoryview, n_positions: int) -> int:
        assert self._template
        n_tokens = int(np.searchsorted(self._positions, n_positions))
        media = [medium for medium in self._media if medium.start < n_tokens]
        self._template.write_alike(self.target, self._prompt[:n_tokens], state[len(STATE_HEAD) :], media)
        self.n_written = n_tokens
        self.hold(SlotFile.read(self.target))
        return self._n_positions()
