"""The proxy for a server that is cached. It sorts the routes by what they may do to the slots."""

from __future__ import annotations

import contextlib

import aiohttp
from aiohttp import web

from pykvseq._serve import relay
from pykvseq._serve.access import Gate
from pykvseq._serve.completion import Completion, Defaults, Route, route_of
from pykvseq._serve.correction import Correction
from pykvseq._serve.early_stream import EarlyStream
from pykvseq._serve.flags import Flags
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import ServerFacts, current_loras
from pykvseq._serve.restorer import Restorer
from pykvseq._serve.scheduler import Scheduler
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.slot_routes import SlotRoutes
from pykvseq._serve.support import uninterrupted
from pykvseq._serve.upstream import Refusal, Upstream

_OTHER_LORAS = "the LoRAs' scales are no longer those that the server started with"


class CachingProxy:
    def __init__(
        self, flags: Flags, facts: ServerFacts, upstream: Upstream, folder: PrivateFolder, cache: SlotCache
    ) -> None:
        self._facts = facts
        self._upstream = upstream
        self._cache = cache
        self._gate = Gate(upstream)
        self.scheduler = Scheduler(upstream, cache, Restorer(upstream, folder, cache, facts), facts)
        self._slot_routes = SlotRoutes(upstream, self.scheduler, cache, folder, flags.slot_save_path)
        self._shows_slots = flags.server.switch("--slots", "LLAMA_ARG_ENDPOINT_SLOTS", default=True)
        caches = flags.server.switch("--cache-prompt", "LLAMA_ARG_CACHE_PROMPT", default=True)
        self._defaults = Defaults(caches, flags.cache_reuse, flags.reuse_edits)
        self._ping_seconds = int(
            flags.server.number("--sse-ping-interval", variable="LLAMA_ARG_SSE_PING_INTERVAL", default=30)
        )

    async def handle(self, request: web.Request, path: str, body: bytes) -> web.StreamResponse:
        """`path` is the request's, without the API's prefix."""
        if relay.is_websocket(request):
            return await self._websocket(request)
        if request.method == "POST" and (route := route_of(path)):
            refusal = await self._gate.refusal(request)
            return await self._post(request, path, route, body) if refusal is None else refusal
        if path.startswith("/slots") and request.method != "OPTIONS" and not self._shows_slots:
            refusal = await self._gate.refusal(request)
            return relay.error_response(501, "This server does not show its slots") if refusal is None else refusal
        if path == "/metrics" and request.method == "GET":
            return await self._metrics(request)
        return await relay.relay_reply(request, await relay.send(self._upstream, request, body))

    async def _post(self, request: web.Request, path: str, route: Route, body: bytes) -> web.StreamResponse:
        if path.lstrip("/").startswith("slots"):
            return await self._slot_routes.handle(request, path, body)
        if path == "/lora-adapters":
            async with self.scheduler.all_slots():
                return await uninterrupted(self._set_loras(request, body))

        completion = Completion(route, body, self._defaults)
        early = EarlyStream(request, path, completion, self._gate.reply_headers(request))
        try:
            return await self._complete(request, completion, early)
        except (aiohttp.ClientError, Refusal):
            if early.response is None:
                raise
            return await relay.end_with_error(early.response)

    async def _complete(self, request: web.Request, completion: Completion, early: EarlyStream) -> web.StreamResponse:
        async with contextlib.AsyncExitStack() as stack:
            async with early.kept_alive(self._ping_seconds):
                lease = await stack.enter_async_context(self.scheduler.lease(completion))
                await self.scheduler.prefiller.run(lease, early.report_progress)
            sending = relay.send(self._upstream, request, lease.body(), reads_reply=True)
            reply = await self.scheduler.send(lease, sending)
            correction = Correction(lease.prefilled) if lease.prefilled.n_tokens else None
            return await relay.relay_reply(request, reply, lease.reply, correction, early.response)

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        refusal = await self._gate.refusal(request)
        if refusal is not None:
            return refusal
        async with self.scheduler.lease(Completion(Route.OTHER, b"")):
            return await relay.relay_websocket(self._upstream, request)

    async def _set_loras(self, request: web.Request, body: bytes) -> web.Response:
        """Some builds would go on from KV that was computed with the old scales."""
        for slot in self.scheduler.slots:
            await self._cache.evict(slot)
        async with await relay.send(self._upstream, request, body, reads_reply=True) as reply:
            response = relay.whole_response(reply, await reply.read())
        if await current_loras(self._upstream) == self._facts.loras:
            self._cache.off_because.discard(_OTHER_LORAS)
        else:
            self._cache.turn_off(_OTHER_LORAS)
        return response

    async def _metrics(self, request: web.Request) -> web.Response:
        async with await relay.send(self._upstream, request, b"", reads_reply=True) as reply:
            text = await reply.read()
        if reply.status == 200:
            text += await self.scheduler.metrics()
        return relay.whole_response(reply, text)
