"""What the page asks for. These routes are private to it, and may change with any release."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from pykvseq import _native
from pykvseq._dashboard import differences, overview
from pykvseq._errors import ArgumentError, KvseqError
from pykvseq._native import Report, ffi, lib

_PAGE = Path(__file__).with_name("page")

# Reading the store takes time in proportion to its size, and must not take the CPU from the model. So a reading is used
# for this many times as long as it took.
_READING_LIFETIMES = 20


class Routes:
    def __init__(self, options: Any) -> None:
        self._options = options
        self._reading: overview.Reading | None = None
        self._reading_expires = 0.0
        self._reading_lock = asyncio.Lock()

    def add_to(self, application: web.Application) -> None:
        application.middlewares.append(_explain_errors)
        application.router.add_get("/", self._page)
        application.router.add_static("/page", _PAGE)
        application.router.add_get("/api/overview", self._overview)
        application.router.add_get("/api/misses/{branch}", self._miss)
        application.router.add_get("/api/entries/{id}", self._text)
        application.router.add_post("/api/entries/{id}/{action:pin|unpin|remove}", self._change)

    async def _manage(self, action: str, name: str | None = None) -> Report:
        c_name = ffi.NULL if name is None else _native.c_string(name)
        arguments = (self._options, action.encode(), c_name, ffi.NULL, 0)
        return await asyncio.to_thread(_native.call_for_report, lib.kvseq_manage, *arguments)

    async def _read_store(self) -> overview.Reading:
        async with self._reading_lock:
            started = time.monotonic()
            if self._reading is None or started >= self._reading_expires:
                self._reading = overview.Reading(await self._manage("stats"), await self._manage("trie"))
                self._reading_expires = started + _READING_LIFETIMES * (time.monotonic() - started)
            return self._reading

    async def _page(self, _: web.Request) -> web.StreamResponse:
        return web.FileResponse(_PAGE / "index.html")

    async def _overview(self, request: web.Request) -> web.Response:
        view = overview.View.parse(request.query)
        log = await self._manage("log")
        return web.json_response(overview.select(await self._read_store(), log["requests"], view))

    async def _miss(self, request: web.Request) -> web.Response:
        return web.json_response(differences.mark(await self._manage("compare", request.match_info["branch"])))

    async def _text(self, request: web.Request) -> web.Response:
        return web.json_response(await self._manage("text", request.match_info["id"]))

    async def _change(self, request: web.Request) -> web.Response:
        try:
            return web.json_response(await self._manage(request.match_info["action"], request.match_info["id"]))
        finally:
            async with self._reading_lock:  # A reading that is under way may have missed the change.
                self._reading = None


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except KvseqError as error:
        status = 400 if isinstance(error, ArgumentError) else 500
        return web.Response(status=status, text=str(error).encode(errors="replace").decode())
