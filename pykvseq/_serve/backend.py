"""Starts llama-server, and chooses the proxy that suits it."""

from __future__ import annotations

import asyncio
import contextlib
import secrets

import aiohttp

from pykvseq._serve.child import Child
from pykvseq._serve.flags import Flags
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import NotCacheable, Prober, ServerFacts, require_cacheable_flags
from pykvseq._serve.slot_store import SlotStore
from pykvseq._serve.support import uninterrupted
from pykvseq._serve.upstream import Refusal, Upstream

_POLL_SECONDS = 0.05


class ChildExited(Exception):
    """llama-server has exited by itself."""


class Backend:
    """Call `close` whether or not `start` succeeded.

    Attributes:
        child: The server, once it has been started.
        store: The cache, if `start_cached` has opened one.
    """

    def __init__(self, flags: Flags, program: str, server_help: str, folder: PrivateFolder) -> None:
        self._flags = flags
        self._program = program
        self._server_help = server_help
        self._folder = folder
        self._own_key = secrets.token_hex(16)
        self.upstream = Upstream(folder.socket, flags.api_prefix, self._own_key)
        self.child: Child | None = None
        self.store: SlotStore | None = None

    async def start_cached(self) -> ServerFacts:
        """Start the server so that the proxy alone manages its slots, and probe it.

        Raises NotCacheable or ChildExited.
        """
        require_cacheable_flags(self._flags, self._server_help)
        words = ["--slots", "--slot-save-path", f"{self._folder.slots}/"]
        if "--cache-ram" in self._server_help:
            words += ["--cache-ram", "0"]  # The RAM cache moves state between slots unseen, and knows no salts.
        await self._start(words, {"LLAMA_GRAPH_REUSE_DISABLE": "1"} if self._may_keep_old_lora_scales() else {})
        try:
            return await uninterrupted(self._probe())
        except aiohttp.ClientError:
            raise NotCacheable("llama-server ended when its slot files were tried") from None

    def _may_keep_old_lora_scales(self) -> bool:
        """Older builds reuse a compute graph after the scales have changed, and its KV would be stored as another's.

        The fault was gone before --cache-idle-slots came.
        """
        has_loras = bool(self._flags.server.values("--lora", "--lora-scaled"))
        return has_loras and "--cache-idle-slots" not in self._server_help

    async def _probe(self) -> ServerFacts:
        self.store, facts = await Prober(self._flags, self._server_help, self.upstream, self._folder).open_store()
        return facts

    async def start_plain(self) -> None:
        """Start the server afresh, with the user's flags alone. Raises ChildExited."""
        await self.stop_child()
        words = []
        if self._flags.slot_save_path:
            words += ["--slot-save-path", f"{self._flags.slot_save_path}/"]
        if self._flags.cache_ram:
            words += ["--cache-ram", self._flags.cache_ram]
        if self._flags.cache_reuse:
            words += ["--cache-reuse", str(self._flags.cache_reuse)]
        await self._start(words, variables={})

    async def _start(self, last_words: list[str], variables: dict[str, str]) -> None:
        first_words = []
        if self._flags.server.has_api_keys():
            key_file = self._folder.path / "api-key"  # A command line is there for every user to read.
            key_file.write_text(f"{self._own_key}\n")
            first_words = ["--api-key-file", str(key_file)]
        command = [self._program, *first_words, *self._flags.server.words, *last_words]
        self.child = await Child.start(command, variables, self._folder)
        while not self.child.exited.done():
            with contextlib.suppress(aiohttp.ClientError, Refusal):
                await self.upstream.call("/health")
                return
            await asyncio.wait([self.child.exited], timeout=_POLL_SECONDS)
        raise ChildExited

    async def stop_child(self) -> None:
        if self.child:
            await self.child.stop()
            self.child = None

    async def close(self, flush_seconds: float = 0) -> None:
        await self.stop_child()
        await self.upstream.http.close()
        if self.store:
            await self.store.close(flush_seconds)
