"""Images and audio in a Llama's context.

A Llama counts positions, and has no token ids for those of a medium. kvseq counts tokens, and has negative ones for a
medium. Under M-RoPE, an image has more tokens than positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pykvseq._tokens import Tokens


class Medium(NamedTuple):
    """One chunk of an image or of audio, at its place in a context."""

    tokens: Tokens
    position: int
    n_positions: int

    @property
    def end(self) -> int:
        return self.position + self.n_positions


def with_media(ids: Tokens, media: Sequence[Medium]) -> Tokens:
    """Return kvseq's tokens for a context that has those `ids`, and those media among them."""
    parts = []
    position = 0
    for medium in media:
        parts += [ids[position : medium.position], medium.tokens]
        position = medium.end
    return np.concatenate([*parts, ids[position:]])


def without_media(tokens: Tokens, media: Sequence[Medium]) -> tuple[Tokens, list[Medium]]:
    """Return the ids and the media of a context that holds `tokens`, which start a prompt with those `media`."""
    held = []
    for medium in media:
        if medium.position >= len(tokens):
            break
        placeholders = np.zeros(medium.n_positions, np.int32)
        after = tokens[medium.position + len(medium.tokens) :]
        tokens = np.concatenate([tokens[: medium.position], placeholders, after])
        held.append(medium)
    return tokens, held
