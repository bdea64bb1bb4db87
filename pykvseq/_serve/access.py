"""Keeps out the clients that llama-server would, before the proxy does any work for them."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping

from aiohttp import web

from pykvseq._serve import relay
from pykvseq._serve.flags import ServerFlags
from pykvseq._serve.upstream import Upstream

# All that the server's checks of API keys and of origins read.
_CREDENTIALS = ("Authorization", "X-Api-Key", "Origin", "Host", "Sec-Fetch-Site")
_REFUSALS = (401, 403, 503)  # The last comes before the other checks.
_MAX_REMEMBERED = 1024
# With any of these, the server accepts only local pages unless --cors-origins names others.
_FLAGS_THAT_RUN_TOOLS = ("--tools", "--agent", "--mcp", "--ui-mcp", "--webui-mcp")


class Gate:
    """The server itself is the judge, so its rules need no copy here."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._accepted: dict[tuple[str | None, ...], Mapping[str, str]] = {}

    async def refusal(self, request: web.Request) -> web.Response | None:
        """Return the server's refusal of a client with these headers, or None if it accepts them."""
        credentials = _credentials_of(request)
        if credentials in self._accepted:
            return None
        url = self._upstream.url(f"{self._upstream.api_prefix}/detokenize")
        headers = {name: request.headers[name] for name in _CREDENTIALS if name in request.headers}
        async with await self._upstream.send("POST", url, headers, b"{}") as reply:
            body = await reply.read()
        if reply.status in _REFUSALS:
            return relay.whole_response(reply, body)
        if len(self._accepted) >= _MAX_REMEMBERED:
            self._accepted.clear()
        self._accepted[credentials] = reply.headers
        return None

    def reply_headers(self, request: web.Request) -> Mapping[str, str]:
        """Return the headers, such as those for CORS, that the server gives a client that it has just accepted."""
        return self._accepted[_credentials_of(request)]


def _credentials_of(request: web.Request) -> tuple[str | None, ...]:
    return tuple(request.headers.get(name) for name in _CREDENTIALS)


def allowed_hosts(server: ServerFlags, server_help: str) -> set[str] | None:
    """Return the Host headers, besides local ones, that the server would take on loopback. None stands for any."""
    runs_tools = any(word.startswith(_FLAGS_THAT_RUN_TOOLS) for word in server.words)
    origins = server.value("--cors-origins", variable="LLAMA_ARG_CORS_ORIGINS") or ("localhost" if runs_tools else "*")
    if origins == "*" or "--cors-origins" not in server_help:
        return None
    return {origin.strip().lower().partition("://")[2] for origin in origins.split(",")}


def is_rebound(request: web.Request, hosts: set[str] | None) -> bool:
    """Return whether a web page has pointed its own name at loopback. Behind a socket, the server cannot tell."""
    own_address = request.get_extra_info("sockname")
    if hosts is None or not isinstance(own_address, tuple) or not _is_local(own_address[0]):
        return False
    return not _is_local(request.url.host or "") and request.host.lower() not in hosts


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
