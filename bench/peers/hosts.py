"""The ways to keep a prompt's KV across restarts, behind one interface. All run on llama-cpp-python."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
import zstandard
from harness.host import Host
from llama_cpp.llama_cache import LlamaDiskCache
from report.results import BenchError

import pykvseq

NO_CACHE = "prefill"
RAW_FILE = "slot file"
ZSTD_FILE = "slot file, zstd -3"
DISK_CACHE = "LlamaDiskCache"
CACHE_TYPE_OF_PEER = {f"slot file, {cache_type}": cache_type for cache_type in ("q8_0", "q5_0", "q4_0")}
LEVEL_OF_PEER = {f"kvseq {level}": level for level in ("lossless", "high", "compact")}
PEERS = (NO_CACHE, RAW_FILE, ZSTD_FILE, *CACHE_TYPE_OF_PEER, DISK_CACHE, *LEVEL_OF_PEER)

# A sequence file starts with a magic number, a version, a count and the tokens. A state in memory has another
# magic number and a sequence id in their place. docs/format.md has both layouts.
_FILE_HEADER_BYTES = 12
_BUFFER_HEADER = bytes.fromhex("d83c14af00000000")


class SlotFiles(Host):
    """A file for each conversation, as a careful client of llama-server keeps them. The oldest are evicted first."""

    def __init__(self, model: Path, n_ctx: int, folder: Path, max_bytes: int, cache_type: str = "f16") -> None:
        super().__init__(model, n_ctx, cache_type)
        self._folder = folder
        self._max_bytes = max_bytes

    def ask(self, prompt: list[int]) -> None:
        reusable = prompt[:-1]  # The last token is evaluated anyway, for its logits.
        n_best = self.llm.longest_token_prefix(self.held_tokens(), reusable)
        best_file = None
        for token_file in self._folder.glob("*.tokens"):
            n_shared = self.llm.longest_token_prefix(np.fromfile(token_file, np.int32).tolist(), reusable)
            if n_shared > n_best:
                n_best = n_shared
                best_file = token_file.with_suffix(".slot")
        if best_file:
            self._read_slot(best_file)
            self.set_held_tokens(prompt[:n_best])
        super().ask(prompt)

    def persist(self, conversation: str) -> None:
        slot = self._folder / f"{conversation}.slot"
        self._write_slot(slot)
        np.array(self.held_tokens(), np.int32).tofile(slot.with_suffix(".tokens"))
        self._evict()

    def _read_slot(self, slot: Path) -> None:
        self.load(slot)

    def _write_slot(self, slot: Path) -> None:
        self.save(slot)

    def _evict(self) -> None:
        slots = sorted(self._folder.glob("*.slot"), key=lambda slot: slot.stat().st_mtime_ns)
        while sum(slot.stat().st_size for slot in slots) > self._max_bytes:
            oldest = slots.pop(0)
            oldest.with_suffix(".tokens").unlink()
            oldest.unlink()


class ZstdSlotFiles(SlotFiles):
    def _read_slot(self, slot: Path) -> None:
        # The state goes to llama.cpp from memory, so that this peer does not pay for a temporary file.
        content = zstandard.decompress(slot.read_bytes())
        token_bytes = slot.with_suffix(".tokens").stat().st_size
        state = _BUFFER_HEADER + content[_FILE_HEADER_BYTES + token_bytes :]
        pointer = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
        if not llama_cpp.llama_state_seq_set_data(self.llm.ctx, pointer, len(state), 0):
            raise BenchError(f"llama.cpp refused {slot}")

    def _write_slot(self, slot: Path) -> None:
        self.save(slot)
        slot.write_bytes(zstandard.compress(slot.read_bytes(), level=3))


class DiskCache(Host):
    """llama-cpp-python's own cache, used as `Llama` uses it. But it saves in `persist`, as the other peers do."""

    def __init__(self, model: Path, n_ctx: int, folder: Path, max_bytes: int) -> None:
        super().__init__(model, n_ctx)
        self._cache = LlamaDiskCache(str(folder), max_bytes)

    def ask(self, prompt: list[int]) -> None:
        if prompt in self._cache:
            state = self._cache[prompt]
            n_stored = self.llm.longest_token_prefix(state.input_ids.tolist(), prompt)
            if n_stored > self.llm.longest_token_prefix(self.held_tokens(), prompt):
                self.llm.load_state(state)
        super().ask(prompt)

    def persist(self, conversation: str) -> None:
        self._cache[self.held_tokens()] = self.llm.save_state()


class Kvseq(Host):
    def __init__(
        self, model: Path, n_ctx: int, folder: Path, max_bytes: int, level: str, hot_size: int | None = None
    ) -> None:
        super().__init__(model, n_ctx)
        self._cache = pykvseq.attach(self.llm, folder, level, max_bytes, hot_size=hot_size)  # type: ignore[arg-type]

    def persist(self, conversation: str) -> None:
        self._cache.flush()


def start(peer: str, model: Path, n_ctx: int, folder: Path, max_bytes: int) -> Host:
    """Load the model with one of `PEERS`, which keeps at most `max_bytes` in `folder`."""
    if peer == NO_CACHE:
        return Host(model, n_ctx)
    if peer == RAW_FILE:
        return SlotFiles(model, n_ctx, folder, max_bytes)
    if peer == ZSTD_FILE:
        return ZstdSlotFiles(model, n_ctx, folder, max_bytes)
    if peer == DISK_CACHE:
        return DiskCache(model, n_ctx, folder, max_bytes)
    if peer in CACHE_TYPE_OF_PEER:
        return SlotFiles(model, n_ctx, folder, max_bytes, CACHE_TYPE_OF_PEER[peer])
    return Kvseq(model, n_ctx, folder, max_bytes, LEVEL_OF_PEER[peer])


class FileVersion(NamedTuple):
    size: int
    modified_ns: int


def files_in(folder: Path) -> dict[Path, FileVersion]:
    """Return a peer's files. Profiles are not among them: they are behind a link, which `os.walk` does not follow."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            status = path.stat()
            files[path] = FileVersion(status.st_size, status.st_mtime_ns)
    return files
