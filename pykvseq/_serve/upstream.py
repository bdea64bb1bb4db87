"""HTTP calls to llama-server, through its private socket."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from pykvseq._tokens import Tokens

# What GET /slots says of each slot, by its id.
SlotStates = dict[int, dict[str, Any]]


class Refusal(Exception):
    """llama-server answered one of the proxy's own calls with an error."""


class Upstream:
    """The methods that make the proxy's own calls raise Refusal, or aiohttp.ClientError if the server is gone."""

    def __init__(self, socket: Path, api_prefix: str, api_key: str) -> None:
        self.api_prefix = api_prefix
        self._own_headers = {"Authorization": f"Bearer {api_key}"}
        self.http = aiohttp.ClientSession(
            # An idle connection would keep one of the server's few threads.
            connector=aiohttp.UnixConnector(str(socket), force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    @staticmethod
    def url(path: str, query: str = "") -> URL:
        """The path is quoted anew, so that the server routes exactly the path that the proxy saw."""
        quoted = quote(path, errors="surrogateescape")
        return URL.build(scheme="http", host="localhost", path=quoted, query_string=query, encoded=True)

    async def send(self, method: str, url: URL, headers: Mapping[str, str], body: bytes) -> aiohttp.ClientResponse:
        return await self.http.request(method, url, headers=headers, data=body or None, allow_redirects=False)

    async def call(self, path: str, body: object = None, query: str = "") -> Any:
        """GET that path, or POST `body` to it, and return the reply's JSON."""
        url = self.url(self.api_prefix + path, query)
        async with self.http.request(
            "GET" if body is None else "POST", url, json=body, headers=self._own_headers
        ) as reply:
            text = await reply.text("utf-8", errors="replace")
        try:
            content = json.loads(text)
            if reply.status == 200:
                return content
            cause = content["error"]["message"]
        except (ValueError, LookupError, TypeError):
            cause = f"status {reply.status} from {path}"
        raise Refusal(cause)

    async def slot_action(self, slot_id: int, action: str, file: Path | None = None) -> Any:
        return await self.call(f"/slots/{slot_id}", {"filename": file.name} if file else {}, f"action={action}")

    async def slot_states(self) -> SlotStates:
        return {state["id"]: state for state in await self.call("/slots")}

    async def evaluate(self, slot_id: int, tokens: Tokens, *, reuses_slot: bool = False) -> int:
        """Leave exactly these tokens in a slot, and return how many of them had to be evaluated."""
        body = {"prompt": tokens.tolist(), "id_slot": slot_id, "cache_prompt": reuses_slot, "n_predict": 1}
        # Some builds fail a request whose answer is not whole UTF-8.
        reply = await self.call("/completion", body | {"grammar": 'root ::= "a"'})
        return int(reply["timings"]["prompt_n"])

    async def start_prefill(self, slot_id: int, tokens: Tokens) -> aiohttp.ClientResponse:
        """Have a slot go on to exactly these tokens. Read the reply with `events`."""
        body = {"prompt": tokens.tolist(), "id_slot": slot_id, "cache_prompt": True, "n_predict": 1}
        body |= {"stream": True, "return_progress": True, "response_fields": ["timings"]}
        body |= {"logit_bias": [["a", 100]]}  # It does what a grammar would, and far sooner.
        return await self.http.post(self.url(f"{self.api_prefix}/completion"), json=body, headers=self._own_headers)

    @staticmethod
    async def events(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
        if reply.status != 200:
            raise Refusal(f"status {reply.status} from {reply.url.path}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))
