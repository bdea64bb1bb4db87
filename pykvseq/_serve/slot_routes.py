"""A client's own POST /slots/ID. Its files are in the user's --slot-save-path, and never among the proxy's."""

from __future__ import annotations

import json
import re
from pathlib import Path

from aiohttp import web

from pykvseq._errors import ArgumentError, FormatError
from pykvseq._serve import relay
from pykvseq._serve.completion import Scope
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.scheduler import Scheduler
from pykvseq._serve.slot import Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.slot_files import SlotFile
from pykvseq._serve.support import uninterrupted
from pykvseq._serve.upstream import Refusal, Upstream


class SlotRoutes:
    def __init__(
        self, upstream: Upstream, scheduler: Scheduler, cache: SlotCache, folder: PrivateFolder, own_folder: Path | None
    ) -> None:
        self._upstream = upstream
        self._scheduler = scheduler
        self._cache = cache
        self._folder = folder
        self._users_folder = own_folder

    async def handle(self, request: web.Request, path: str, body: bytes) -> web.Response:
        """Raises ArgumentError."""
        if self._users_folder is None:
            return relay.error_response(501, "This server does not support slots action. Give it --slot-save-path")
        found = re.fullmatch(r"/slots/([0-9]{1,9})", path)
        if not found or int(found[1]) >= len(self._scheduler.slots):
            raise ArgumentError("Invalid slot ID")
        action = request.query.get("action")
        if action not in ("save", "restore", "erase"):
            raise ArgumentError("Invalid action")
        file = None if action == "erase" else self._users_folder / _filename_in(body)

        async with self._scheduler.all_slots() as slots:
            slot = slots[int(found[1])]
            if action == "save" and slot.scope and slot.scope.salt:
                return relay.error_response(403, "this slot holds the state of a request with a cache_salt")
            if action == "save" and slot.is_approximate:
                return relay.error_response(403, "this slot holds approximate KV, from a request with reuse_edits")
            try:
                return web.json_response(await uninterrupted(self._act(slot, action, file)))
            except (Refusal, FormatError, OSError) as error:
                raise ArgumentError(f"Unable to {action} slot: {getattr(error, 'strerror', error)}") from None

    async def _act(self, slot: Slot, action: str, file: Path | None) -> object:
        if file is None:
            await self._cache.save(slot)
            reply = await self._upstream.slot_action(slot.id, "erase")
            await self._cache.erase(slot)
            return reply

        if action == "restore":
            tokens = SlotFile.read(file).tokens
            await self._cache.evict(slot)
            slot.scope = Scope()
            slot.n_cacheable = 0  # Nothing tells how its KV was computed.
            slot.hold(tokens)
        link = self._folder.new_slot_file()
        link.symlink_to(file)
        try:
            return await self._upstream.slot_action(slot.id, action, link) | {"filename": file.name}
        finally:
            link.unlink()


def _filename_in(body: bytes) -> str:
    try:
        name = json.loads(body)["filename"]
    except (ValueError, LookupError, TypeError):
        name = None
    is_valid = isinstance(name, str) and name.isprintable() and re.fullmatch(r'[^/\\:*?"<>|]{1,255}', name)
    if not is_valid or ".." in name or name == ".":
        raise ArgumentError("Invalid filename")
    return str(name)
