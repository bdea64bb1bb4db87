"""The command line of `kvseq dashboard`."""

from __future__ import annotations

import argparse
import ipaddress
import socket
import sys

from aiohttp import web

from pykvseq import _native
from pykvseq._dashboard.access import Guard
from pykvseq._dashboard.routes import Routes
from pykvseq._errors import KvseqError

_DEFAULT_PORT = 8090


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kvseq dashboard", description="Serve a page that shows what is cached, and why requests missed."
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=_DEFAULT_PORT, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--dir", dest="directory", metavar="DIR", help="the cache's folder (default: $KVSEQ_DIR)")
    parser.add_argument("--max-size", metavar="SIZE", help="its cap (default: $KVSEQ_MAX_SIZE)")
    parser.add_argument("--hot-size", metavar="SIZE", help="how much of that may be raw (default: $KVSEQ_HOT_SIZE)")
    parser.add_argument("--auto-calibrate", metavar="VALUE", help="on, off or all (default: $KVSEQ_AUTO_CALIBRATE)")
    parser.add_argument("-m", "--model", metavar="GGUF", help="a model whose file has moved, to show its text")
    return parser


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:  # The last is for a name that cannot be encoded.
        sys.exit(f"kvseq: cannot listen on {host}, port {port}: {error}")


def main() -> None:
    parser = _make_parser()
    flags = vars(parser.parse_args())
    host = flags.pop("host")
    port = flags.pop("port")
    try:
        routes = Routes(_native.options(**flags))
    except KvseqError as error:
        parser.error(str(error))

    listener = _listen(host, port)
    address_text, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(address_text)
    guard = Guard(host, is_loopback=address.is_loopback)
    application = web.Application(middlewares=[guard.check])
    application.on_response_prepare.append(guard.add_headers)
    routes.add_to(application)

    if not address.is_loopback:
        print("kvseq: warning: this is plain HTTP, so stored prompts cross the network unencrypted", file=sys.stderr)
    if address.is_unspecified:
        address_text = "127.0.0.1" if address.version == 4 else "::1"
    authority = f"{address_text}:{port}" if address.version == 4 else f"[{address_text}]:{port}"

    def announce(_: str) -> None:
        print(f"http://{authority}/#key={guard.key}", flush=True)

    web.run_app(application, sock=listener, print=announce, access_log=None, shutdown_timeout=2)
