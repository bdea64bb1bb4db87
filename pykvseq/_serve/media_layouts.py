"""Remembers what tokens llama-server makes of an image or a sound.

No route tells that, short of encoding the medium. A slot file does, so the proxy learns it from the first save. It
keeps each *layout* in a small file, by which it can look a prompt up after a restart. A wrong one costs only a miss,
since the server compares the prompt with the slot.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pykvseq._serve.media import MEDIA_TOKEN, Medium
from pykvseq._serve.slot_files import SlotFile
from pykvseq._tokens import Tokens

_VERSION = 1
_MAX_FILES = 4096
_MAX_CLOSING_TOKENS = 8  # that a projector puts after a medium
_MAX_TILE_SEPARATOR_TOKENS = 3


class Layout(NamedTuple):
    tokens: Tokens  # with those that the projector puts around and between the tiles
    tiles: list[Medium]


@dataclass(frozen=True)
class MixedPrompt:
    """A prompt's texts, and the SHA-256 of each medium between two of them. A medium at a URL has an empty one."""

    texts: list[Tokens]
    digests: list[str]


class MediaLayouts:
    """`projector` is any text that changes when the projector, its settings or the server's build do."""

    def __init__(self, folder: Path, projector: str) -> None:
        self._folder = folder
        self._projector = projector

    def _path(self, digest: str, salt: str) -> Path:
        key = json.dumps([_VERSION, self._projector, salt, digest])
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json"

    def find(self, digest: str, salt: str) -> Layout | None:
        path = self._path(digest, salt)
        try:
            saved = json.loads(path.read_bytes())
            tiles = [Medium(int(start), int(count), bytes.fromhex(text)) for start, count, text in saved["tiles"]]
            layout = Layout(np.array(saved["tokens"], np.int32), tiles)
            os.utime(path)
        except (OSError, ValueError, LookupError, TypeError, OverflowError):
            return None
        return layout if _is_whole(layout, digest) else None

    def learn(self, prompt: MixedPrompt, file: SlotFile, salt: str) -> None:
        """Keep the layout of each of the prompt's media, for as long as the file agrees with its texts."""
        end = 0
        for digest, before, after in zip(prompt.digests, prompt.texts, prompt.texts[1:], strict=False):
            start = end + len(before)
            found = _end_of_layout(file, start, digest, after) if digest else None
            if found is None or not np.array_equal(file.tokens[end:start], before):
                return
            end = found
            tiles = [tile.moved_by(-start) for tile in file.media or [] if start <= tile.start < end]
            layout = Layout(np.maximum(file.tokens[start:end], MEDIA_TOKEN), tiles)
            known = self.find(digest, salt)
            if known is None or known.tiles != tiles or not np.array_equal(known.tokens, layout.tokens):
                with contextlib.suppress(OSError):
                    self._write(self._path(digest, salt), layout)

    def _write(self, path: Path, layout: Layout) -> None:
        tiles = [(tile.start, tile.n_tokens, tile.description.hex()) for tile in layout.tiles]
        self._folder.mkdir(mode=0o700, exist_ok=True)
        unfinished = path.with_name(secrets.token_hex(16))
        unfinished.write_text(json.dumps({"tokens": layout.tokens.tolist(), "tiles": tiles}))
        unfinished.replace(path)
        files = list(self._folder.iterdir())
        if len(files) > _MAX_FILES:
            for old in sorted(files, key=lambda file: file.stat().st_mtime)[: _MAX_FILES // 8]:
                old.unlink()


def _is_whole(layout: Layout, digest: str) -> bool:
    """Return whether the tiles are of that medium, and cover exactly the positions that are not text."""
    covered = [index for tile in layout.tiles for index in range(tile.start, min(tile.end, len(layout.tokens) + 1))]
    is_named = all(digest.encode() in tile.description for tile in layout.tiles)
    return is_named and bool(covered) and covered == np.flatnonzero(layout.tokens < 0).tolist()


def _end_of_layout(file: SlotFile, start: int, digest: str, next_text: Tokens) -> int | None:
    """Return where the next text begins, after the tiles of the medium that begins at `start`."""
    tiles = [tile for tile in file.media or [] if tile.start >= start]
    for tile, following in zip(tiles, [*tiles[1:], None], strict=False):
        if digest.encode() not in tile.description:
            break
        may_go_on = following is not None and digest.encode() in following.description
        if may_go_on and len(next_text) <= _MAX_TILE_SEPARATOR_TOKENS:
            continue
        for end in range(tile.end, tile.end + _MAX_CLOSING_TOKENS + 1):
            if np.array_equal(file.tokens[end : end + len(next_text)], next_text):
                return end
    return None
