"""What a streaming client is sent while the proxy prefills its prompt, before llama-server has its request."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from pykvseq._serve import relay
from pykvseq._serve.completion import Completion, Route
from pykvseq._serve.lease import Lease


class EarlyStream:
    """The stream is opened as late as can be, since an error can no longer have a status once it is.

    Attributes:
        response: The stream, once it has been opened.
    """

    def __init__(self, request: web.Request, path: str, completion: Completion, headers: Mapping[str, str]) -> None:
        self._request = request
        self._path = path
        self._completion = completion
        self._headers = headers
        self.response: web.StreamResponse | None = None

    async def _write(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # A hang-up also cancels the request's handler.
            if self.response is None:
                self.response = relay.event_stream(self._headers)
                await self.response.prepare(self._request)
            await self.response.write(data)

    @contextlib.asynccontextmanager
    async def kept_alive(self, default_seconds: int) -> AsyncIterator[None]:
        """Send a comment at the request's `sse_ping_interval`, as llama-server does."""
        seconds = self._completion.integer("sse_ping_interval", default_seconds)
        pinging = asyncio.create_task(self._ping(seconds))
        try:
            yield
        finally:
            pinging.cancel()

    async def _ping(self, seconds: int) -> None:
        while seconds > 0 and self._completion.is_on("stream"):
            await asyncio.sleep(seconds)
            if len(self._completion.tokens) > 0:  # Otherwise the server may well refuse the prompt.
                await self._write(b":\n\n")

    async def report_progress(self, lease: Lease, progress: dict[str, int]) -> None:
        """Send llama-server's own event for `prompt_progress`, if the client has asked for it."""
        completion = self._completion
        if completion.is_on("stream") and completion.is_on("return_progress") and (event := self._empty_event(lease)):
            await self._write(f"data: {json.dumps(event | {'prompt_progress': progress})}\n\n".encode())

    def _empty_event(self, lease: Lease) -> dict[str, object] | None:
        """Return None for the routes whose streams must begin with an id that the server has yet to choose."""
        completion = self._completion
        choice = {"index": 0, "finish_reason": None}
        head = {"id": "", "created": int(time.time()), "model": ""}
        if completion.route is Route.CHAT:
            delta = {"role": "assistant", "content": None}
            return head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
        if self._path == "/v1/completions":
            return head | {"object": "text_completion", "choices": [choice | {"text": "", "logprobs": None}]}
        if completion.route is Route.TEXT:
            counts = {"tokens_predicted": 0, "tokens_evaluated": len(completion.tokens)}
            return {"index": 0, "content": "", "tokens": [], "stop": False, "id_slot": lease.slot.id} | counts
        return None
