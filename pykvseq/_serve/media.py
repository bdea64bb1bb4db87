"""Images and audio as llama-server's slot files describe them."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pykvseq._errors import FormatError
from pykvseq._tokens import Tokens

MEDIA_TOKEN = -1  # what the server has at each position of a medium
_COUNT = struct.Struct("<I")
# The start of libmtmd's description of a chunk: whether it is an image, and then its grid and its kind of positions.
_GRID = struct.Struct("<20x?III")
_CONSECUTIVE, _M_ROPE = 0, 1
_DIGEST = re.compile(rb"[0-9a-f]{64}")


@dataclass(frozen=True)
class Medium:
    """An image or a sound, or one of the tiles into which the projector cuts it.

    `description` is libmtmd's own. It has the medium's sizes and the SHA-256 of its file, but none of its content.
    """

    start: int
    n_tokens: int
    description: bytes

    @property
    def end(self) -> int:
        return self.start + self.n_tokens

    @property
    def name(self) -> str:
        return hashlib.sha256(self.description).hexdigest()

    def moved_by(self, n_tokens: int) -> Medium:
        return dataclasses.replace(self, start=self.start + n_tokens)

    def grid(self) -> tuple[int, int] | None:
        """Return its width and height under M-RoPE, or None if its positions are like those of text.

        Raises FormatError if it cannot be cached.
        """
        if not _DIGEST.search(self.description):
            raise FormatError("this llama-server does not name media by a cryptographic digest")
        is_image, width, height, kind = _GRID.unpack_from(self.description)
        if not is_image or kind == _CONSECUTIVE:
            return None
        if kind != _M_ROPE or width * height != self.n_tokens:
            raise FormatError("this model numbers an image's positions in a way that the proxy does not know")
        return width, height


def marked(tokens: Tokens, media: list[Medium]) -> Tokens:
    """Return the tokens with a negative number of its own for each medium, so that prompts can be compared."""
    result = tokens.copy()
    for medium in media:
        result[medium.start : medium.end] = -1 - int(medium.name[:7], 16)
    return result


def unpack(words: Tokens, tokens: Tokens) -> list[Medium]:
    """Read the list of media that follows these tokens in a slot file. Raises FormatError."""
    try:
        starts = words[1 : 1 + words[0]].tolist()
        rest = words[1 + len(starts) :].tobytes()
        media = []
        for start, limit in zip(starts, [*starts[1:], len(tokens)], strict=False):
            (size,) = _COUNT.unpack_from(rest)
            n_tokens = int(np.argmin(np.append(tokens[start:limit] == MEDIA_TOKEN, False)))
            media.append(Medium(start, n_tokens, rest[_COUNT.size : _COUNT.size + size]))
            rest = rest[_COUNT.size + size :]
    except (IndexError, struct.error):
        raise FormatError("the slot file's list of media is cut short") from None
    return media


def pack(media: Sequence[Medium]) -> NDArray[np.int32]:
    descriptions = b"".join(_COUNT.pack(len(medium.description)) + medium.description for medium in media)
    padded = np.frombuffer(descriptions + bytes(-len(descriptions) % _COUNT.size), "<i4")
    return np.concatenate([np.array([len(media), *(medium.start for medium in media)], np.int32), padded])
