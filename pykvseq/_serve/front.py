"""The listening side: takes clients' requests, and turns every failure into an error in llama-server's form."""

from __future__ import annotations

import asyncio
import ssl
from pathlib import Path
from typing import Any, Protocol

import aiohttp
from aiohttp import web
from yarl import URL

from pykvseq._errors import ArgumentError
from pykvseq._serve import access, relay
from pykvseq._serve.flags import MAX_BODY_BYTES, Flags
from pykvseq._serve.upstream import Refusal

_MAX_HEADER_BYTES = 1 << 15


class Proxy(Protocol):
    async def handle(self, request: web.Request, path: str, body: bytes) -> web.StreamResponse: ...


class Front:
    """It listens from the start, as llama-server does while it loads.

    Attributes:
        proxy: What answers requests. Without one, they get a 503 with `unavailable_because`.
    """

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self.proxy: Proxy | None = None
        self.unavailable_because = "Loading model"
        self.allowed_hosts: set[str] | None = None
        self._handlers: set[asyncio.Task[Any]] = set()
        self._sockets: list[Path] = []
        application = web.Application(client_max_size=MAX_BODY_BYTES + 1)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            application,
            handler_cancellation=True,  # That is how a hang-up reaches the server.
            access_log=None,
            shutdown_timeout=1,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def listen(self) -> list[str]:
        """Return the addresses that it listens on. Raises OSError."""
        flags = self._flags
        tls = None
        if flags.ssl_files:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(*flags.ssl_files)
        await self._runner.setup()
        for host in flags.hosts:
            if host.endswith(".sock"):
                await web.UnixSite(self._runner, host, ssl_context=tls).start()
                self._sockets.append(Path(host))
            else:
                await web.TCPSite(self._runner, host, flags.port, ssl_context=tls, reuse_port=flags.reuses_port).start()
        scheme = "https" if tls else "http"
        return [
            address if isinstance(address, str) else str(URL.build(scheme=scheme, host=address[0], port=address[1]))
            for address in self._runner.addresses
        ]

    async def end_requests(self, reason: str, *, grace_seconds: float = 0) -> None:
        """Refuse new requests, and cancel those that have not ended within the grace."""
        self.proxy = None
        self.unavailable_because = reason
        if self._handlers and grace_seconds:
            await asyncio.wait(self._handlers, timeout=grace_seconds)
        for handler in self._handlers:
            handler.cancel()

    async def close(self) -> None:
        await self._runner.cleanup()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        try:
            return await self._answer(request)
        except web.HTTPRequestEntityTooLarge:
            return relay.error_response(413, f"the request's body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
        except ArgumentError as error:
            return relay.error_response(400, str(error))
        except aiohttp.ClientError:
            return relay.error_response(502, relay.SERVER_GONE)
        except Refusal as error:
            return relay.error_response(502, f"llama-server refused to prepare a slot: {error}")
        finally:
            self._handlers.remove(handler)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        if access.is_rebound(request, self.allowed_hosts):
            return relay.error_response(403, "Cross-origin request not allowed (see --cors-origins)")
        body = await request.read()
        if self.proxy is None:
            return relay.error_response(503, self.unavailable_because)
        return await self.proxy.handle(request, request.path.removeprefix(self._flags.api_prefix), body)
