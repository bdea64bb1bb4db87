"""The life of `kvseq serve`: listen, start the server, serve until a signal or its death, save, and clean up."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import sys
import time

import aiohttp

from pykvseq._errors import KvseqError
from pykvseq._serve import access, child, flags
from pykvseq._serve.backend import Backend, ChildExited
from pykvseq._serve.caching_proxy import CachingProxy
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.front import Front
from pykvseq._serve.plain_proxy import PlainProxy
from pykvseq._serve.probe import NotCacheable
from pykvseq._serve.saver import Saver
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import say

# From the signal: until the slots must be in files, and until those must be in the store.
_SLOTS_SECONDS = 15
_EXIT_SECONDS = 27
_GRACE_SECONDS = 2  # in which the requests to a dead server get their errors

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1


class Service:
    def __init__(self, given: flags.Flags, program: str, server_help: str, folder: PrivateFolder) -> None:
        self._flags = given
        self._folder = folder
        self._front = Front(given)
        self._front.allowed_hosts = access.allowed_hosts(given.server, server_help)
        self._backend = Backend(given, program, server_help, folder)
        self._cache: SlotCache | None = None
        self._saver: Saver | None = None
        self._is_ready = False

    async def run(self) -> int:
        """Return the exit status."""
        serving = asyncio.create_task(self._serve())
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, serving.cancel)
        loop.add_signal_handler(signal.SIGINT, serving.cancel)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
            loop.add_signal_handler(signal.SIGHUP, serving.cancel)
        await asyncio.wait([serving])
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            if serving.cancelled():
                await self._save_slots()
                return _EXIT_SUCCESS
            serving.result()
            return await self._report_exit()
        finally:
            await self._backend.stop_child()
            await self._front.close()
            await self._empty_spool(deadline)
            await self._backend.close(max(deadline - time.monotonic(), 0))

    async def _serve(self) -> None:
        """Return when llama-server exits."""
        try:
            addresses = await self._front.listen()
        except OSError as error:
            raise KvseqError(
                f"cannot listen on {', '.join(self._flags.hosts)}, port {self._flags.port}: {error}"
            ) from None
        with contextlib.suppress(ChildExited):
            await self._start_proxy()
            self._is_ready = True
            say(f"listening on {', '.join(addresses)}")
            assert self._backend.child
            async with asyncio.TaskGroup() as tasks:
                saving = tasks.create_task(self._save_when_idle())
                await asyncio.wait([self._backend.child.exited])
                saving.cancel()

    async def _start_proxy(self) -> None:
        backend = self._backend
        try:
            facts = await backend.start_cached()
        except NotCacheable as reason:
            say(f"not caching, and passing every request through: {reason}")
            await backend.start_plain()
            self._front.proxy = PlainProxy(backend.upstream)
            return
        assert backend.store
        self._cache = SlotCache(backend.upstream, self._folder, backend.store, facts)
        proxy = CachingProxy(self._flags, facts, backend.upstream, self._folder, self._cache)
        self._saver = Saver(backend.upstream, proxy.scheduler, self._cache, facts)
        self._front.proxy = proxy
        say(f"caching: {facts.describe()}")

    async def _save_when_idle(self) -> None:
        if self._saver:
            with contextlib.suppress(aiohttp.ClientError):  # The server has died.
                await self._saver.run()

    async def _save_slots(self) -> None:
        await self._front.end_requests("the server is shutting down")
        if self._saver is None:
            return
        saving = asyncio.create_task(self._saver.save_all_slots())
        await asyncio.wait([saving], timeout=_SLOTS_SECONDS)
        if not saving.done():
            say("not stored: llama-server did not save its slots in time")
        await self._backend.stop_child()  # That also ends a save that has run out of time.
        with contextlib.suppress(aiohttp.ClientError):
            await saving

    async def _report_exit(self) -> int:
        exited = self._backend.child
        assert exited
        if exited.exited.result() == 0 and not self._is_ready:  # as for --version
            return _EXIT_SUCCESS
        await self._front.end_requests("llama-server has exited", grace_seconds=_GRACE_SECONDS)
        if self._cache:
            await self._cache.store.catch_up()  # so that no request's line follows the report
        say(exited.describe_exit())
        return _EXIT_FAILURE

    async def _empty_spool(self, deadline: float) -> None:
        if self._cache is None:
            return
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                while self._cache.spool:
                    await self._cache.spool.store_one(newest=True)
        except TimeoutError:
            say("not all prompts were stored before the exit")


async def _run(given: flags.Flags, program: str, server_help: str) -> int:
    with PrivateFolder() as folder:
        return await Service(given, program, server_help, folder).run()


def main() -> None:
    logging.basicConfig(format="%(message)s")
    given = flags.parse(sys.argv[1:])
    try:
        program = child.find_program(given.llama_server)
        sys.exit(asyncio.run(_run(given, program, child.ask(program, "--help"))))
    except (KvseqError, OSError) as error:
        sys.exit(f"kvseq: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
