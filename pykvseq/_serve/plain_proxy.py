"""The proxy for a server that cannot be cached. It changes nothing, until a client asks to be kept apart."""

from __future__ import annotations

from aiohttp import web

from pykvseq._serve import relay
from pykvseq._serve.access import Gate
from pykvseq._serve.completion import Completion, route_of
from pykvseq._serve.support import say_once
from pykvseq._serve.upstream import Upstream


class PlainProxy:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._gate = Gate(upstream)
        self._has_seen_salt = False

    async def handle(self, request: web.Request, path: str, body: bytes) -> web.StreamResponse:
        """`path` is the request's, without the API's prefix."""
        if relay.is_websocket(request):
            return await relay.relay_websocket(self._upstream, request)
        if request.method == "POST" and (route := route_of(path)):
            completion = Completion(route, body)
            if completion.scope.salt and not self._has_seen_salt and await self._gate.refusal(request) is None:
                say_once("a request has a cache_salt, which this server ignores, so from now on no request reuses KV")
                self._has_seen_salt = True
            if self._has_seen_salt and path.startswith("/slots"):
                return relay.error_response(403, "slot files are off, since a slot may hold the state of a cache_salt")
            if self._has_seen_salt:
                body = completion.encode(cache_prompt=False)
        return await relay.relay_reply(request, await relay.send(self._upstream, request, body))
