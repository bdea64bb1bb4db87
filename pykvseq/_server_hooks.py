"""Give llama-cpp-python's server what the patched llama-server has: fields in requests, counts in replies, /metrics.

That server has no interface for extensions, and its schemas drop the fields that they do not know. So one wrapper
around each route reads the request's own JSON and amends the reply's, and a second sets up the model, at the moment
when the request has it to itself.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any

from fastapi import Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from llama_cpp import Llama
from llama_cpp.server.errors import RouteErrorHandler
from llama_cpp.server.model import LlamaProxy

import pykvseq
from pykvseq._hooks import Hook, Method
from pykvseq._metrics import format_metrics
from pykvseq._native import log
from pykvseq._salt import checked_salt

_Handler = Callable[[Request], Awaitable[Response]]


@dataclasses.dataclass
class _Completion:
    """What one request asks of the cache, and what came of it."""

    salt: str
    reuse_edits: bool
    streams_usage: bool
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


_current: contextvars.ContextVar[_Completion] = contextvars.ContextVar("completion")


def _read_fields(body: dict[str, Any], *, reuse_edits: bool) -> _Completion:
    """Raise ValueError for a field that is not valid. As in llama-server, a null stands for the default."""
    fields = {"reuse_edits": reuse_edits} | {k: v for k, v in body.items() if v is not None}
    salt = checked_salt(fields.get("cache_salt"))
    if not isinstance(fields["reuse_edits"], bool):
        raise ValueError("Field 'reuse_edits': must be true or false")
    stream_options = fields.get("stream_options")
    streams_usage = isinstance(stream_options, dict) and stream_options.get("include_usage") is True
    return _Completion(salt, fields["reuse_edits"], streams_usage)


class _Model:
    """A loaded model, with its cache."""

    def __init__(self, llm: Llama, settings: dict[str, Any]) -> None:
        self.cache: pykvseq.Cache | None = None
        try:
            self.cache = pykvseq.attach(llm, **settings)
        except pykvseq.KvseqError as error:
            log.warning("kvseq: running without the cache: %s", error)
        self._own_cache = llm.cache  # what llama-cpp-python's --cache gives
        self._completion = _Completion("", reuse_edits=False, streams_usage=False)
        Hook(llm, "generate", self._on_generate)

    def prepare(self, llm: Llama, completion: _Completion) -> None:
        llm.cache = None if completion.salt else self._own_cache  # It knows nothing of salts.
        if self.cache:
            self.cache.namespace = completion.salt
            self.cache.reuse_edits = completion.reuse_edits
        elif completion.salt != self._completion.salt:
            llm.reset()
        self._completion = completion

    def _on_generate(
        self, _llm: Llama, original: Method, /, tokens: list[int], *args: Any, **kwargs: Any
    ) -> Generator[int, None, None]:
        """Count for the reply's usage. Some chat formats generate several times, and each time has a record."""
        completion = self._completion
        try:
            with contextlib.closing(original(tokens, *args, **kwargs)) as generated:
                for token in generated:
                    completion.completion_tokens += 1
                    yield token
        finally:
            if self.cache and (record := self.cache.last_request):
                completion.prompt_tokens += record["prompt_tokens"]
                completion.cached_tokens += record["tokens_from_memory"] + record["tokens_restored"]
            else:
                completion.prompt_tokens += len(tokens)


class ServerHooks:
    """Attaches a cache with these settings to each model that the server loads, and serves the fields and routes."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._model: _Model | None = None  # The server holds one at a time.
        self._earlier_counters: collections.Counter[str] = collections.Counter()

    def install(self) -> None:
        """Call this before anything imports `llama_cpp.server.app`, which builds the routes."""
        load = LlamaProxy.load_llama_from_model_settings
        make_handler = RouteErrorHandler.get_route_handler
        _replace(LlamaProxy, "load_llama_from_model_settings", staticmethod(functools.partial(self._load, load)))
        _replace(RouteErrorHandler, "get_route_handler", lambda route: self._wrap_handler(make_handler(route)))

        from llama_cpp.server import app

        _replace(app, "prepare_request_resources", functools.partial(self._prepare, app.prepare_request_resources))
        _replace(app, "get_event_publisher", functools.partial(_publish_stream, app.get_event_publisher))
        app.router.add_api_route(
            "/metrics", self._metrics, dependencies=[Depends(app.authenticate)], response_class=PlainTextResponse
        )

    def _load(self, original: Method, model_settings: Any) -> Llama:
        llm: Llama = original(model_settings)
        model = _Model(llm, self._settings)
        self._earlier_counters, self._model = self._counters(), model
        return llm

    def _prepare(self, original: Method, *args: Any, **kwargs: Any) -> Llama:
        llm: Llama = original(*args, **kwargs)
        if self._model:
            self._model.prepare(llm, _current.get())
        return llm

    def _wrap_handler(self, handler: _Handler) -> _Handler:
        async def handle(request: Request) -> Response:
            if not request.url.path.endswith("/completions"):
                return await handler(request)
            try:
                completion = _read_fields(await _json_object_of(request), reuse_edits=self._settings["reuse_edits"])
            except ValueError as error:
                details = {"code": 400, "message": str(error), "type": "invalid_request_error"}
                return JSONResponse({"error": details}, status_code=400)
            _current.set(completion)
            response = await handler(request)
            if response.status_code == 200 and response.media_type == "application/json":
                _amend_usage(response, completion)
            return response

        return handle

    def _counters(self) -> collections.Counter[str]:
        counters = self._earlier_counters.copy()
        if self._model and self._model.cache:
            counters.update(self._model.cache.counters)
        return counters

    def _metrics(self) -> str:
        store_bytes = self._model.cache.store_size() if self._model and self._model.cache else 0
        return format_metrics(self._counters(), store_bytes)


def _replace(owner: object, name: str, function: object) -> None:
    setattr(owner, name, function)


async def _json_object_of(request: Request) -> dict[str, Any]:
    """Return the body, or an empty object for one that the route itself will refuse."""
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _amend_usage(response: Response, completion: _Completion) -> None:
    reply = json.loads(bytes(response.body))
    completion.completion_tokens = reply["usage"]["completion_tokens"]
    reply["usage"] = completion.usage()
    response.body = json.dumps(reply).encode()
    response.headers["content-length"] = str(len(response.body))


async def _publish_stream(original: Method, *, llama_call: Method, **arguments: Any) -> None:
    """Stream a completion, and end with a chunk that holds its usage if the request's stream_options ask for that."""
    completion = _current.get()

    def stream(llm: Llama, **kwargs: Any) -> Iterator[dict[str, Any]]:
        chunk = {}
        # `llama_call` is a method of the class, and would pass by the cache's hooks on this instance.
        for chunk in getattr(llm, llama_call.__name__)(**kwargs):
            yield chunk
        if completion.streams_usage:
            yield chunk | {"choices": [], "usage": completion.usage()}

    await original(llama_call=stream, **arguments)
