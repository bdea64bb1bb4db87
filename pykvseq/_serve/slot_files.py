"""The head and the end of llama-server's slot files. The memory between them is left to libkvseq."""

from __future__ import annotations

import functools
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pykvseq._errors import FormatError
from pykvseq._serve.media import MEDIA_TOKEN, Medium, marked, pack, unpack
from pykvseq._tokens import Tokens

_MAGIC = b"qsgg"
_VERSIONS = range(2, 5)
_HEAD = struct.Struct("<4sII")  # the magic, the version, and the number of words in the token area
_WORD = np.dtype("<i4")
# Newer builds start the token area with these two words and the number of tokens, and end it with a list of media.
_PACKED_MARK = [-1, 1]
# From version 4, the server's own checkpoints and its draft model's state may follow the memory.
_APPENDIX_MARKS = (b"SCKP\1\0\0\0", b"SDFT\1\0\0\0")


@dataclass(frozen=True)
class SlotFile:
    path: Path
    version: int
    tokens: Tokens  # in which each medium is marked
    media: list[Medium] | None  # None unless the token area is packed
    memory_offset: int
    size: int

    @classmethod
    def read(cls, path: Path) -> SlotFile:
        """Read the file's head. Raises OSError or FormatError."""
        size = path.stat().st_size
        with path.open("rb") as file:
            magic, version, n_words = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
            memory_offset = _HEAD.size + n_words * _WORD.itemsize
            if magic != _MAGIC or memory_offset >= size:
                raise FormatError("the slot file is truncated, or is not one that kvseq knows")
            if version not in _VERSIONS:
                raise FormatError(f"the slot file has version {version}, and kvseq knows versions 2 to 4")
            words = np.fromfile(file, _WORD, n_words)
        if n_words < 3 or words[:2].tolist() != _PACKED_MARK:
            return cls(path, version, words, None, memory_offset, size)
        end = 3 + int(words[2])
        media = unpack(words[end:], words[3:end])
        return cls(path, version, marked(words[3:end], media), media, memory_offset, size)

    def memory_size(self) -> int:
        end = self.size
        if self.version >= 4:
            with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                for mark in _APPENDIX_MARKS:
                    found = content.find(mark, self.memory_offset, end)
                    end = end if found < 0 else found
        return end - self.memory_offset

    def read_memory(self, into: memoryview) -> int:
        with self.path.open("rb") as file:
            file.seek(self.memory_offset)
            return file.readinto(into)

    def write_alike(self, path: Path, tokens: Tokens, memory: memoryview, media: Sequence[Medium] = ()) -> None:
        """Write another file in this one's format.

        A truncated file would abort the server, so none is left behind.
        """
        words = np.maximum(tokens, MEDIA_TOKEN)
        if self.media is not None:
            words = np.concatenate([_PACKED_MARK, [len(tokens)], words, pack(media)])
        try:
            # Always a new file: ext4 sends one that was opened with truncation to the disk as soon as it is closed.
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_HEAD.pack(_MAGIC, self.version, len(words)) + words.astype(_WORD).tobytes())
                file.write(memory)
        except OSError:
            path.unlink(missing_ok=True)
            raise
