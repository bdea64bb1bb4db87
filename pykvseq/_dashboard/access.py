"""Keeps stored prompts from other sites in the user's browser, and from other users of the machine."""

from __future__ import annotations

import ipaddress
import os
import secrets
import sys
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

# Another site's script can send this header only with the consent of CORS, which is never given. The key is not in a
# cookie, since a browser sends those to every port of a host.
KEY_HEADER = "X-Kvseq-Key"

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}

_TCP_ESTABLISHED = "01"


class Guard:
    """The page's own files hold nothing of the cache. All that does is under /api/."""

    def __init__(self, host: str, *, is_loopback: bool) -> None:
        self.key = secrets.token_urlsafe(16)
        self._host_names = {"localhost", host.lower()}
        self._is_loopback = is_loopback

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._has_own_host(request):
            raise web.HTTPForbidden(text="Open the dashboard by its IP address, or by the name given as --host.")
        if request.path.startswith("/api/"):
            own_origin = f"http://{request.host}"
            if KEY_HEADER not in request.headers or request.headers.get("Origin", own_origin) != own_origin:
                raise web.HTTPForbidden(text="Only the dashboard's own page may ask this.")
            if not self._has_key(request) and not (self._is_loopback and _peer_user(request) == os.getuid()):
                raise web.HTTPUnauthorized(text="Open the whole link that kvseq dashboard printed.")
        return await handler(request)

    async def add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_RESPONSE_HEADERS)

    def _has_key(self, request: web.Request) -> bool:
        return secrets.compare_digest(request.headers[KEY_HEADER].encode(errors="replace"), self.key.encode())

    def _has_own_host(self, request: web.Request) -> bool:
        """A site can point its own name at this machine, which is DNS rebinding. It cannot do so with an address."""
        try:
            name = request.url.host or ""
            if name not in self._host_names:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _peer_user(request: web.Request) -> int | None:
    """Return the user whose process is at the other end of an IPv4 connection on loopback. Only Linux tells."""
    ends = [request.get_extra_info(name) for name in ("peername", "sockname")]
    if None in ends:
        return None
    wanted = [_as_linux_lists(*end[:2]) for end in ends]
    try:
        table = Path("/proc/net/tcp").read_text()
    except OSError:
        return None
    for line in table.splitlines()[1:]:
        _, local, remote, state, _, _, _, user, *_ = line.split()
        # A socket that was closed is listed as root's.
        if [local, remote] == wanted and state == _TCP_ESTABLISHED:
            return int(user)
    return None


def _as_linux_lists(address: str, port: int) -> str:
    return f"{int.from_bytes(ipaddress.ip_address(address).packed, sys.byteorder):08X}:{port:04X}"
