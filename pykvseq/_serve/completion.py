"""A client's request that may use a slot: what it asks of the cache."""

from __future__ import annotations

import enum
import json
from typing import Any, NamedTuple

import numpy as np

from pykvseq._salt import checked_salt
from pykvseq._serve.media import Medium
from pykvseq._serve.media_layouts import MixedPrompt
from pykvseq._tokens import NO_TOKENS, Tokens

_MAX_SLOTS = 256
# The fields that make up a prompt on any route, with those that grow from turn to turn last.
_PROMPT_FIELDS = ("chat_template_kwargs", "tools", "system", "instructions", "messages", "input", "prompt")


class Route(enum.Enum):
    TEXT = enum.auto()
    CHAT = enum.auto()
    RESPONSES = enum.auto()
    MESSAGES = enum.auto()
    INFILL = enum.auto()
    OTHER = enum.auto()  # It may do anything to a slot.


_ROUTES = {
    "/completion": Route.TEXT,
    "/completions": Route.TEXT,
    "/chat/completions": Route.CHAT,
    "/api/chat": Route.CHAT,
    "/responses": Route.RESPONSES,
    "/messages": Route.MESSAGES,
    "/infill": Route.INFILL,
}
_ROUTES_WITHOUT_SLOTS = {
    "/apply-template",
    "/tokenize",
    "/detokenize",
    "/props",
    "/tools",
    "/cors-proxy",
    "/api/show",
    "/streams/lookup",
    "/chat/completions/control",
    "/chat/completions/input_tokens",
    "/responses/input_tokens",
    "/messages/count_tokens",
}


def route_of(path: str) -> Route | None:
    """Return the kind of a POST to that path, or None if it is known to use no slot."""
    name = path.removeprefix("/v1")
    return None if name in _ROUTES_WITHOUT_SLOTS else _ROUTES.get(name, Route.OTHER)


class Scope(NamedTuple):
    """Requests may share KV only if they are equal in these."""

    salt: str = ""
    loras: str = ""  # the request's own choice of adapters, as JSON


class Defaults(NamedTuple):
    """What the flags give a request that does not have these fields."""

    cache_prompt: bool = True
    n_cache_reuse: int = 0
    reuse_edits: bool = False


_NO_FLAGS = Defaults()


class Completion:
    """A body that is no JSON object counts as an empty one, and goes to the server as it came.

    Attributes:
        text: All that makes up the prompt, as bytes. Requests whose prompts start alike have texts that start alike.
        n_cache_reuse: The shortest chunk that the server may shift to another place for this request, or 0 for none.
        accepts_shifted_kv: Whether the client asked for that, though the proxy may have found nothing to shift.
        reuse_edits: Whether it accepts the cache's approximate KV.
        tokens: The prompt's tokens, once a Tokenizer has found them. Until then, and if it cannot, there are none.
        is_cut_short: Whether they end before a medium of which the proxy does not know the tokens.

    Raises:
        ArgumentError: `cache_salt` is not valid.
    """

    def __init__(self, route: Route, raw: bytes, defaults: Defaults = _NO_FLAGS) -> None:
        self._raw = raw
        self.body = _parse_object(raw)
        self.route = route if self.body else Route.OTHER
        if route is Route.RESPONSES and isinstance(self.body.get("extra_params"), dict):
            self.body |= self.body.pop("extra_params")  # as the server would

        loras = self.body.get("lora")
        self.scope = Scope(checked_salt(self.body.get("cache_salt")), json.dumps(loras) if loras else "")
        self.cache_prompt = self.is_on("cache_prompt", default=defaults.cache_prompt)
        # The Messages route drops the field.
        self.n_cache_reuse = 0 if route is Route.MESSAGES else self.integer("n_cache_reuse", defaults.n_cache_reuse)
        self.accepts_shifted_kv = self.reuses_shifted_chunks
        self.reuse_edits = self.is_on("reuse_edits", default=defaults.reuse_edits) and self.has_one_answer
        self.text = np.frombuffer(json.dumps([self.body.get(name) for name in _PROMPT_FIELDS]).encode(), np.uint8)
        self.tokens = NO_TOKENS
        self.media: list[Medium] = []
        self.mixed_prompt: MixedPrompt | None = None
        self.is_cut_short = False
        self.is_tokenized = False
        self._is_retokenized = False

    def integer(self, name: str, default: int) -> int:
        value = self.body.get(name)
        return value if isinstance(value, int) else default

    def is_on(self, name: str, *, default: bool = False) -> bool:
        value = self.body.get(name)
        return value if isinstance(value, bool) else default

    @property
    def chosen_slot(self) -> int | None:
        slot_id = self.integer("id_slot", -1)
        return slot_id if slot_id >= 0 and self.route is not Route.MESSAGES else None

    @property
    def takes_one_given_slot(self) -> bool:
        """Whether `id_slot` keeps the request to that slot, on every build, without slowing it."""
        return self.route in (Route.TEXT, Route.CHAT, Route.RESPONSES) and self.has_one_answer

    @property
    def has_one_answer(self) -> bool:
        has_one_choice = all(self.body.get(name) in (None, 1) for name in ("n", "n_cmpl"))
        return has_one_choice and not (self.route is Route.TEXT and is_many_prompts(self.body.get("prompt")))

    @property
    def has_exact_tokens(self) -> bool:
        return self.route in (Route.TEXT, Route.CHAT) and self.is_known

    @property
    def is_known(self) -> bool:
        return len(self.tokens) > 0 and not self.is_cut_short

    @property
    def is_plain_text(self) -> bool:
        """Whether the prompt came as text, on a route that would take tokens too."""
        return self.route is Route.TEXT and isinstance(self.body.get("prompt"), str)

    @property
    def reuses_shifted_chunks(self) -> bool:
        return self.n_cache_reuse > 0

    def single_prompts(self) -> list[Completion]:
        """Return a request for each of this one's prompts."""
        if self.route is not Route.TEXT or not is_many_prompts(self.body.get("prompt")):
            return [self]
        fields = {"cache_salt": self.scope.salt, "lora": self.body.get("lora"), "cache_prompt": self.cache_prompt}
        bodies = (fields | {"prompt": prompt} for prompt in self.body["prompt"][:_MAX_SLOTS])
        return [Completion(self.route, json.dumps(body).encode()) for body in bodies]

    def encode(self, **fields: object) -> bytes:
        """Return the body for the server, with those fields replaced."""
        if self.reuses_shifted_chunks or self.body.get("n_cache_reuse"):
            fields["n_cache_reuse"] = self.n_cache_reuse
        if self._is_retokenized:
            fields["prompt"] = self.tokens.tolist()
        return json.dumps(self.body | fields).encode() if self.body and fields else self._raw

    def retokenize(self, tokens: Tokens) -> None:
        """Have the server take these tokens, in place of those that it would make of the prompt's text."""
        if not np.array_equal(tokens, self.tokens):
            self.tokens = tokens
            self._is_retokenized = True


def _parse_object(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def is_many_prompts(prompt: object) -> bool:
    """A list with a token in it is one prompt, whose other items are text."""
    return isinstance(prompt, list) and len(prompt) > 1 and not any(isinstance(item, int) for item in prompt)
