"""Find out what a running llama-server does, by trying it. No version number is trusted."""

from __future__ import annotations

import asyncio
import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pykvseq._errors import FormatError, KvseqError
from pykvseq._serve.flags import Flags
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.media_layouts import MediaLayouts
from pykvseq._serve.slot_files import SlotFile
from pykvseq._serve.slot_store import SlotStore
from pykvseq._serve.upstream import Refusal, Upstream
from pykvseq._store import Store
from pykvseq._tokens import Tokens

_PROBED_SLOT = 0


class NotCacheable(Exception):
    """This server cannot be cached safely. The message says why, and what to do about it."""


@dataclass(frozen=True)
class ServerFacts:
    n_slots: int
    n_ctx: int  # of one slot
    is_unified: bool  # Whether all slots share those cells.
    clears_idle_slots: bool  # Whether it would move idle slots to its RAM cache, if that were on.
    token_bytes: int
    fixed_bytes: int  # of a slot file, whatever its tokens
    slot_file_version: int
    can_rewind: bool  # False for a model that needs checkpoints.
    has_window: bool
    has_full_window: bool  # With --swa-full, the server takes a restored window to have all its earlier cells.
    keeps_stale_windows: bool  # Nothing drops a slot's checkpoints of a short prompt, and a later rewind may load one.
    n_ubatch: int
    reports_last_task: bool  # Whether GET /slots has the `id_task` of an idle slot.
    may_shift: bool
    n_keep: int
    sleep_seconds: float | None
    min_similarity: float
    loras: list[str]  # each as PATH:SCALE
    model_files: list[Path]  # that the server loads anew when it wakes
    some_token: Tokens
    has_projector: bool
    media_marker: str  # in a rendered prompt
    media_layouts: MediaLayouts | None  # None if media are not cached

    @property
    def rewinds_unchecked(self) -> bool:
        """Whether the server may rewind a slot to a wrong state, unless the proxy keeps it from trying."""
        return self.has_full_window or self.keeps_stale_windows

    @property
    def files_can_rewind(self) -> bool:
        """Whether the server can go on from any prefix of one of its own files.

        From version 4 they have its checkpoints. But from a window's, it can resume with the first cell missing.
        """
        return self.can_rewind or (self.slot_file_version >= 4 and not self.has_window)

    @property
    def windows_collide(self) -> bool:
        """Whether an idle slot is unsafe beside a running one, as they share the cells for windows.

        With --swa-full, the running one overwrites cells that a rewind of the idle one would need. Older builds save
        a window with the cells that it has passed, so a checkpoint may need them all, and aborts the server without.
        """
        return self.has_window and self.is_unified and (self.has_full_window or self.slot_file_version == 2)

    def describe(self) -> str:
        resumes = "at any token" if self.can_rewind else "only where a slot was saved, as this model cannot rewind"
        return f"slot files of version {self.slot_file_version}, and prompts resume {resumes}"


def require_cacheable_flags(flags: Flags, server_help: str) -> None:
    """Raise NotCacheable if the flags alone rule the cache out."""
    if flags.cache_reuse and "--cache-idle-slots" not in server_help:  # A request's n_cache_reuse came before that.
        raise NotCacheable("in this build, --cache-reuse shifts KV without a trace. Update it, or leave the flag out")
    switches = {
        "--embedding": "",
        "--embeddings": "LLAMA_ARG_EMBEDDINGS",
        "--rerank": "",
        "--reranking": "LLAMA_ARG_RERANKING",
    }
    if any(flags.server.switch(name, variable) for name, variable in switches.items()):
        raise NotCacheable("an embedding or reranking server has no prompts to resume")


async def current_loras(upstream: Upstream) -> list[str]:
    adapters = await upstream.call("/lora-adapters")
    if any(adapter.get("alora_invocation_tokens") for adapter in adapters):
        raise NotCacheable("with an activated LoRA, a prefix's KV depends on what follows it")
    return [f"{adapter['path']}:{adapter['scale']!r}" for adapter in adapters]


async def save_slot(upstream: Upstream, slot_id: int, path: Path) -> SlotFile:
    """Raises Refusal, FormatError or OSError, and then leaves no file."""
    try:
        reply = await upstream.slot_action(slot_id, "save", path)
        file = SlotFile.read(path)
        if reply["n_written"] != file.size:  # Some builds report a failed write only like this.
            raise FormatError(f"llama-server could not write a whole slot file in {path.parent}")
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return file


class Prober:
    def __init__(self, flags: Flags, server_help: str, upstream: Upstream, folder: PrivateFolder) -> None:
        self._flags = flags
        self._server_help = server_help
        self._upstream = upstream
        self._folder = folder
        self._files: list[SlotFile] = []

    async def open_store(self) -> tuple[SlotStore, ServerFacts]:
        """Open the cache for the server's model, and leave its slots empty. Raises NotCacheable."""
        try:
            return await self._open_store()
        except (Refusal, KvseqError, OSError) as error:
            raise NotCacheable(str(error)) from None
        except (LookupError, TypeError) as error:
            raise NotCacheable(f"this llama-server answers in a form that kvseq does not know ({error!r})") from None
        finally:
            for path in self._folder.slots.iterdir():
                path.unlink()

    async def _open_store(self) -> tuple[SlotStore, ServerFacts]:
        props = await self._upstream.call("/props")
        if props.get("role") == "router":
            raise NotCacheable("this is a router, whose models kvseq cannot reach. Name one model, with -m or -hf")
        await self._require_slot_files(props)

        server = self._flags.server
        model = props["model_path"]
        loras = await current_loras(self._upstream)
        n_ctx = props["default_generation_settings"]["n_ctx"]
        options = self._flags.store | server.model_options() | {"model": model, "lora_scaled": loras, "ctx_size": n_ctx}
        store = SlotStore(options, self._flags.namespace)
        await store.open(self._slot_file_of)
        shorter, longer = self._files
        try:
            await self._require_restore(longer)
            states = await self._upstream.slot_states()
            layouts = await self._open_media(store, props) if _has_projector(props) else None
        except BaseException:
            await store.close(seconds=0)
            raise

        is_unified = _count_streams(longer) == 1
        token_bytes = (longer.size - shorter.size) // (len(longer.tokens) - len(shorter.tokens))
        sleep_seconds = server.number("--sleep-idle-seconds", variable="LLAMA_ARG_SLEEP_IDLE_SECONDS", default=-1)
        # Builds that have only the flag to turn it off shift by default.
        shifts_by_default = "--context-shift" not in self._server_help
        return store, ServerFacts(
            n_slots=props["total_slots"],
            n_ctx=n_ctx,
            is_unified=is_unified,
            clears_idle_slots=is_unified and self._would_cache_idle_slots(),
            token_bytes=token_bytes,
            fixed_bytes=longer.size - len(longer.tokens) * token_bytes,
            slot_file_version=longer.version,
            can_rewind=store.can_rewind,
            has_window=store.has_window,
            has_full_window=store.has_window and server.switch("--swa-full", "LLAMA_ARG_SWA_FULL"),
            # Trying this would take a prompt longer than the window. The fault was gone before that flag came.
            keeps_stale_windows=store.has_window and "--cache-idle-slots" not in self._server_help,
            n_ubatch=int(server.number("-ub", "--ubatch-size", variable="LLAMA_ARG_UBATCH", default=512)),
            reports_last_task="id_task" in states[_PROBED_SLOT],
            may_shift=server.switch("--context-shift", "LLAMA_ARG_CONTEXT_SHIFT", default=shifts_by_default),
            n_keep=int(server.number("--keep", default=0)),
            sleep_seconds=sleep_seconds if sleep_seconds > 0 else None,
            min_similarity=server.number("-sps", "--slot-prompt-similarity", default=0.1),
            loras=loras,
            model_files=[Path(model), *(Path(lora.rpartition(":")[0]) for lora in loras)],
            some_token=longer.tokens[:1],
            has_projector=_has_projector(props),
            media_marker=props.get("media_marker", "<__media__>"),
            media_layouts=layouts,
        )

    async def _open_media(self, store: SlotStore, props: dict[str, Any]) -> MediaLayouts | None:
        server = self._flags.server
        projector = server.projector(Path(props["model_path"]))
        if projector is None:
            return None
        # Builds differ in how they scale and cut an image, and no probe would show all of that.
        settings = json.dumps([props.get("build_info"), *server.projector_settings()])
        await store.set_projector(projector, settings)
        stats = await asyncio.to_thread(Store(self._flags.store["directory"]).stats)
        return MediaLayouts(Path(stats["directory"]) / "media-layouts", f"{projector.resolve()} {settings}")

    def _would_cache_idle_slots(self) -> bool:
        is_on = self._flags.server.switch("--cache-idle-slots", "LLAMA_ARG_CACHE_IDLE_SLOTS", default=True)
        return is_on and "--cache-idle-slots" in self._server_help and self._flags.cache_ram != "0"

    async def _require_slot_files(self, props: dict[str, Any]) -> None:
        path = self._folder.new_slot_file()
        try:
            await save_slot(self._upstream, _PROBED_SLOT, path)
        except Refusal as error:
            if _has_projector(props):
                raise NotCacheable(
                    "this llama-server saves no slot while a projector is loaded. Update it, or give --no-mmproj"
                ) from None
            raise NotCacheable(f"this llama-server saves no slot: {error}") from None

    async def _slot_file_of(self, tokens: Tokens) -> SlotFile:
        await self._upstream.evaluate(_PROBED_SLOT, tokens)
        file = await save_slot(self._upstream, _PROBED_SLOT, self._folder.new_slot_file())
        if not np.array_equal(file.tokens, tokens):
            raise FormatError("a slot file does not hold the tokens that were evaluated")
        self._files.append(file)
        return file

    async def _require_restore(self, file: SlotFile) -> None:
        """Check that the server goes on from a file that the proxy wrote."""
        memory = memoryview(bytearray(file.memory_size()))
        file.read_memory(memory)
        copy = self._folder.new_slot_file()
        file.write_alike(copy, file.tokens, memory)
        await self._upstream.slot_action(_PROBED_SLOT, "erase")
        await self._upstream.slot_action(_PROBED_SLOT, "restore", copy)
        one_more = np.append(file.tokens, file.tokens[0])
        n_evaluated = await self._upstream.evaluate(_PROBED_SLOT, one_more, reuses_slot=True)
        await self._upstream.slot_action(_PROBED_SLOT, "erase")
        if n_evaluated == len(one_more):
            raise NotCacheable(
                "with this model, this llama-server does not reuse a restored slot. Update it, or try --swa-full"
            )


def _has_projector(props: dict[str, Any]) -> bool:
    return any(props.get("modalities", {}).values())


def _count_streams(file: SlotFile) -> int:
    first_word = memoryview(bytearray(4))
    file.read_memory(first_word)
    return int(struct.unpack("<I", first_word)[0])
