"""Carries one request to llama-server and its reply back, as it arrives."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from pykvseq._serve.correction import Correction
from pykvseq._serve.flags import MAX_BODY_BYTES
from pykvseq._serve.reply import ReplyWatcher
from pykvseq._serve.upstream import Upstream

Reply = aiohttp.ClientResponse

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
# The body has been read and decoded by the time it is sent on.
_OF_THE_BODY = {"content-length", "content-encoding", "expect"}

_EVENT_STREAM = "text/event-stream"
_ERROR_TYPES = {
    400: "invalid_request_error",
    403: "permission_error",
    413: "invalid_request_error",
    501: "not_supported_error",
    502: "server_error",
    503: "unavailable_error",
}
SERVER_GONE = "llama-server ended before it had answered"


def _error_json(status: int, message: str) -> str:
    return json.dumps({"error": {"code": status, "message": message, "type": _ERROR_TYPES[status]}})


def error_response(status: int, message: str) -> web.Response:
    """Return an error in llama-server's own form."""
    return web.json_response(text=_error_json(status, message), status=status)


def _without(headers: Mapping[str, str], names: set[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in names)


def request_headers(request: web.Request, *, reads_reply: bool = False) -> CIMultiDict[str]:
    """Return the headers to send on. A reply that the proxy reads must not be compressed."""
    return _without(request.headers, _HOP_BY_HOP | _OF_THE_BODY | ({"accept-encoding"} if reads_reply else set()))


async def send(upstream: Upstream, request: web.Request, body: bytes, *, reads_reply: bool = False) -> Reply:
    url = upstream.url(request.path, request.rel_url.raw_query_string)
    return await upstream.send(request.method, url, request_headers(request, reads_reply=reads_reply), body)


def whole_response(reply: Reply, body: bytes) -> web.Response:
    """Return the server's reply with another body."""
    return web.Response(status=reply.status, headers=_without(reply.headers, _HOP_BY_HOP | _OF_THE_BODY), body=body)


def event_stream(headers: Mapping[str, str]) -> web.StreamResponse:
    """Return a stream with the headers of another of the server's replies."""
    response = web.StreamResponse(headers=_without(headers, _HOP_BY_HOP | _OF_THE_BODY | {"content-type"}))
    response.content_type = _EVENT_STREAM
    return response


async def end_with_error(stream: web.StreamResponse, error_json: bytes = b"") -> web.StreamResponse:
    """Send a stream's last event. By default it says that the server is gone."""
    with contextlib.suppress(ConnectionError):
        await stream.write(b"\n\nevent: error\ndata: %s\n\n" % (error_json or _error_json(502, SERVER_GONE).encode()))
    return stream


async def relay_reply(
    request: web.Request,
    reply: Reply,
    watcher: ReplyWatcher | None = None,
    correction: Correction | None = None,
    opened: web.StreamResponse | None = None,
) -> web.StreamResponse:
    """Stream the reply to the client, and hang up on the server however that ends.

    `opened` is the client's stream, if that has begun already.
    """
    headers = _without(reply.headers, _HOP_BY_HOP | (_OF_THE_BODY if correction else set()))
    response = web.StreamResponse(status=reply.status, headers=headers) if opened is None else opened
    if watcher:
        watcher.status = reply.status
    try:
        if opened is not None and reply.status != 200:
            return await end_with_error(opened, await reply.read())
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            if watcher:
                watcher.see(chunk, is_last=reply.content.at_eof())
            await response.write(correction.apply(chunk) if correction else chunk)
        if watcher:
            watcher.see(b"", is_last=True)
        if correction:
            await response.write(correction.apply(b""))
    except aiohttp.ClientPayloadError:
        if response.content_type == _EVENT_STREAM:
            await end_with_error(response)
        elif request.transport:
            request.transport.close()  # The status has been sent, so this is the only sign that can be given.
    except ConnectionError:
        pass  # The client has hung up.
    finally:
        reply.close()
    return response


def is_websocket(request: web.Request) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket"


async def relay_websocket(upstream: Upstream, request: web.Request) -> web.StreamResponse:
    handshake = {name.lower() for name in request.headers if name.lower().startswith("sec-websocket-")}
    protocols = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    try:
        server = await upstream.http.ws_connect(
            upstream.url(request.path, request.rel_url.raw_query_string),
            headers=_without(request_headers(request), handshake),
            protocols=protocols,
            max_msg_size=MAX_BODY_BYTES,
        )
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status if refusal.status >= 400 else 400)

    client = web.WebSocketResponse(protocols=[server.protocol] if server.protocol else [], max_msg_size=MAX_BODY_BYTES)
    async with server:
        await client.prepare(request)
        await asyncio.gather(_copy_messages(client, server), _copy_messages(server, client), return_exceptions=True)
    return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _copy_messages(source: _Socket, target: _Socket) -> None:
    try:
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await target.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await target.send_bytes(message.data)
    finally:
        await target.close()
