"""The ways of keeping a prompt's KV across restarts, behind one interface, all on llama-cpp-python."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

import llama_cpp
import numpy as np
import zstandard
from llama_cpp.llama_cache import LlamaDiskCache
from numpy.typing import NDArray

import pykvseq

NAMES = (
    "prefill",
    "slot file",
    "slot file, zstd -3",
    "slot file, q8_0",
    "slot file, q5_0",
    "slot file, q4_0",
    "LlamaDiskCache",
    "kvseq lossless",
    "kvseq high",
    "kvseq compact",
)


class Host:
    """A model that keeps nothing."""

    def __init__(self, model: Path, n_ctx: int, cache_type: str = "f16") -> None:
        kind = getattr(llama_cpp, f"GGML_TYPE_{cache_type.upper()}")
        self.llm = llama_cpp.Llama(
            str(model), n_ctx=n_ctx, flash_attn=True, type_k=kind, type_v=kind, n_threads=os.cpu_count(), verbose=False
        )

    def ask(self, prompt: list[int]) -> None:
        """Get the first token after the prompt."""
        self.llm(prompt, max_tokens=1, temperature=0)  # type: ignore[arg-type]

    def keep(self, conversation: str) -> None:
        """Wait until what the context holds is on disk."""

    def evaluated(self) -> int:
        counts = llama_cpp.llama_perf_context(self.llm.ctx)
        return int(counts.n_p_eval + counts.n_eval)

    def logits_after(self, position: int, tokens: list[int]) -> NDArray[np.float32]:
        """Cut the context at `position`, and return the logits that follow each of the tokens there."""
        self.llm._ctx.kv_cache_seq_rm(-1, position, -1)
        self.llm._batch.set_batch(tokens, position, True)
        self.llm._ctx.decode(self.llm._batch)
        return np.ctypeslib.as_array(self.llm._ctx.get_logits(), (len(tokens), self.llm.n_vocab())).copy()

    def save(self, path: Path) -> None:
        tokens = self.llm.input_ids[: self.llm.n_tokens]
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_state_seq_save_file(self.llm.ctx, bytes(path), 0, array, len(tokens))

    def load(self, path: Path) -> None:
        room, count = (llama_cpp.llama_token * self.llm.n_ctx())(), ctypes.c_size_t()
        assert llama_cpp.llama_state_seq_load_file(self.llm.ctx, bytes(path), 0, room, len(room), ctypes.byref(count))
        self.llm.input_ids[: count.value], self.llm.n_tokens = room[: count.value], count.value


class SlotFiles(Host):
    """A file for each conversation, as a careful client of llama-server keeps them. The oldest go first."""

    def __init__(self, model: Path, n_ctx: int, folder: Path, cap: int, form: str) -> None:
        super().__init__(model, n_ctx, form if form.startswith("q") else "f16")
        self.folder, self.cap, self.is_compressed = folder, cap, form.startswith("zstd")

    def ask(self, prompt: list[int]) -> None:
        def shared_with(tokens: NDArray[np.intc]) -> int:
            return int(self.llm.longest_token_prefix(tokens.tolist(), prompt[:-1]))

        known = {path: shared_with(np.fromfile(path, np.intc)) for path in self.folder.glob("*.tokens")}
        best = max(known, key=known.__getitem__, default=None)
        if best and known[best] > shared_with(self.llm.input_ids[: self.llm.n_tokens]):
            path = best.with_suffix(".slot")
            if self.is_compressed:
                raw = zstandard.decompress(path.read_bytes())
                body = bytes.fromhex("d83c14af00000000") + raw[12 + best.stat().st_size :]  # a buffer's head
                pointer = ctypes.cast(body, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
                assert llama_cpp.llama_state_seq_set_data(self.llm.ctx, pointer, len(body), 0)
            else:
                self.load(path)
            self.llm.input_ids[: known[best]], self.llm.n_tokens = prompt[: known[best]], known[best]
        super().ask(prompt)

    def keep(self, conversation: str) -> None:
        path = self.folder / f"{conversation}.slot"
        self.save(path)
        if self.is_compressed:
            path.write_bytes(zstandard.compress(path.read_bytes(), 3))
        self.llm.input_ids[: self.llm.n_tokens].tofile(path.with_suffix(".tokens"))
        slots = sorted(self.folder.glob("*.slot"), key=lambda slot: slot.stat().st_mtime_ns)
        while sum(slot.stat().st_size for slot in slots) > self.cap:
            slots[0].with_suffix(".tokens").unlink()
            slots.pop(0).unlink()


class DiskCache(Host):
    def __init__(self, model: Path, n_ctx: int, folder: Path, cap: int) -> None:
        super().__init__(model, n_ctx)
        self.cache = LlamaDiskCache(str(folder), cap)

    def ask(self, prompt: list[int]) -> None:
        # As Llama._create_completion uses it, but with the save left for keep(), as it is for the others.
        try:
            state = self.cache[prompt]
            known, held = state.input_ids.tolist(), self.llm.input_ids[: self.llm.n_tokens].tolist()
            if self.llm.longest_token_prefix(known, prompt) > self.llm.longest_token_prefix(held, prompt):
                self.llm.load_state(state)
        except KeyError:
            pass
        super().ask(prompt)

    def keep(self, conversation: str) -> None:
        self.cache[self.llm.input_ids[: self.llm.n_tokens].tolist()] = self.llm.save_state()


class Kvseq(Host):
    def __init__(self, model: Path, n_ctx: int, folder: Path, cap: int, level: str) -> None:
        super().__init__(model, n_ctx)
        self.cache = pykvseq.attach(self.llm, folder, level, cap)  # type: ignore[arg-type]

    def keep(self, conversation: str) -> None:
        self.cache.flush()


def start(name: str, model: Path, n_ctx: int, folder: Path, cap: int) -> Host:
    """Load the model with one of NAMES, which keeps its files in `folder`."""
    if name.startswith("slot file"):
        return SlotFiles(model, n_ctx, folder, cap, name.partition(", ")[2])
    if name.startswith("kvseq"):
        return Kvseq(model, n_ctx, folder, cap, name.split()[1])
    return DiskCache(model, n_ctx, folder, cap) if name == "LlamaDiskCache" else Host(model, n_ctx)


def files_in(folder: Path) -> dict[Path, tuple[int, int]]:
    """Return each file's size and time. Profiles are behind a link, which this does not follow."""
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}
