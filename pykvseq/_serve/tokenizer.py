"""Has llama-server render and tokenize a request's prompt."""

from __future__ import annotations

import base64
import contextlib
import hashlib
from typing import Any

import numpy as np

from pykvseq._serve import chat_forms, media
from pykvseq._serve.completion import Completion, Route, is_many_prompts
from pykvseq._serve.media_layouts import MixedPrompt
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.upstream import Refusal, Upstream
from pykvseq._tokens import Tokens

# For each kind of part in a chat message, the field that has its content.
_CONTENT_FIELDS = {"image_url": "url", "input_audio": "data"}
_ONE_BYTE = "AA=="


class Tokenizer:
    def __init__(self, upstream: Upstream, facts: ServerFacts) -> None:
        self._upstream = upstream
        self._facts = facts
        self._layouts = facts.media_layouts

    async def tokenize(self, request: Completion) -> None:
        """Find the request's tokens, unless its prompt cannot be known, is refused, or does not fit."""
        if request.is_tokenized:
            return
        # The server says what is wrong with the request, if anything is.
        with contextlib.suppress(Refusal, LookupError, TypeError, AttributeError, OverflowError, ValueError):
            await self._find_prompt(request)
        request.is_tokenized = True

    async def _find_prompt(self, request: Completion) -> None:
        body = request.body
        if request.route is Route.TEXT:
            prompt = body["prompt"]
            if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list):
                prompt = prompt[0]
            elif is_many_prompts(prompt) or not isinstance(prompt, str | list):
                return
            self._set(request, await self._tokens_of(prompt), [])
        elif request.route is Route.CHAT:
            await self._render(request, body)
        elif request.route is Route.RESPONSES:
            await self._render(request, chat_forms.from_responses(body))
        elif request.route is Route.MESSAGES:
            await self._render(request, chat_forms.from_messages(body))

    def _set(self, request: Completion, tokens: Tokens, tiles: list[media.Medium]) -> None:
        if len(tokens) < self._facts.n_ctx:
            request.tokens = media.marked(tokens, tiles)
            request.media = tiles

    async def _tokens_of(self, prompt: str | list[Any], *, is_start: bool = True) -> Tokens:
        if isinstance(prompt, str) or not all(isinstance(item, int) for item in prompt):
            prompt = (await self._upstream.call("/tokenize", {"content": prompt, "add_special": is_start}))["tokens"]
        tokens = np.array(prompt, np.int32)
        if (tokens < 0).any():
            raise ValueError("a token is negative")
        return tokens

    async def _render(self, request: Completion, chat: dict[str, Any]) -> None:
        digests: list[str] = []
        messages = [_without_media(message, digests) for message in chat["messages"]]
        if digests and self._layouts is None:
            return
        text = str((await self._upstream.call("/apply-template", chat | {"messages": messages}))["prompt"])
        pieces = text.split(self._facts.media_marker) if digests else [text]
        if len(pieces) == len(digests) + 1:
            texts = [await self._tokens_of(piece, is_start=index == 0) for index, piece in enumerate(pieces)]
            request.mixed_prompt = MixedPrompt(texts, digests)
            self.lay_out(request)

    def lay_out(self, request: Completion) -> None:
        """Join a chat's texts and media, up to the first medium whose layout is not known."""
        prompt = request.mixed_prompt
        if prompt is None:
            return
        tokens, tiles = prompt.texts[0], []
        request.is_cut_short = False
        for digest, text in zip(prompt.digests, prompt.texts[1:], strict=True):
            layout = self._layouts.find(digest, request.scope.salt) if self._layouts and digest else None
            if layout is None:
                request.is_cut_short = True
                break
            tiles += [tile.moved_by(len(tokens)) for tile in layout.tiles]
            tokens = np.concatenate([tokens, layout.tokens, text])
        self._set(request, tokens, tiles)


def _without_media(message: dict[str, Any], digests: list[str]) -> dict[str, Any]:
    """Return the message with a byte in place of each medium, which the server renders alike, and add their digests."""
    if not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        kind = part["type"]
        if kind == "text":
            parts.append(part)
        else:
            field = _CONTENT_FIELDS[kind]
            digests.append(_digest_of(part[kind][field]))
            parts.append(part | {kind: part[kind] | {field: _ONE_BYTE}})
    return message | {"content": parts}


def _digest_of(content: str) -> str:
    if content.startswith(("http", "file://")):
        return ""
    return hashlib.sha256(base64.b64decode(content.rpartition(",")[2] + "==")).hexdigest()
