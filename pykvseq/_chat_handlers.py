"""Take over the prefill of llama-cpp-python's multimodal chat handlers.

Such a handler has libmtmd cut its prompt into chunks, empties the context, and evaluates one chunk after another. So
the prompt never reaches `Llama.generate` before it is evaluated. The handler calls libmtmd through an attribute, and
this stands in for that. When the handler asks how many chunks there are, the cache restores and evaluates the leading
ones, and the handler is told only of the rest.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from pykvseq._errors import KvseqError
from pykvseq._media import Medium
from pykvseq._native import log
from pykvseq._session import Session
from pykvseq._tokens import NO_TOKENS, Tokens

# libmtmd's id for an image or audio is the SHA-256 of its file. Older versions give none, or one that is not secure.
_SECURE_ID = re.compile(rb"[0-9a-f]{64}")
_NO_LIMIT = -1


class MediumChunk(NamedTuple):
    """A medium, with the function that encodes it and adds it to the context."""

    medium: Medium
    evaluate: Callable[[], None]


class ChatPrompt:
    """Runs of text and media, in order."""

    def __init__(self, chunks: list[Tokens | MediumChunk]) -> None:
        self.chunks = chunks
        self.tokens = np.concatenate([NO_TOKENS, *map(_tokens_of, chunks)])
        self.media = [chunk.medium for chunk in chunks if isinstance(chunk, MediumChunk)]
        self.n_positions = len(self.tokens) - sum(len(medium.tokens) - medium.n_positions for medium in self.media)

    def between(self, first: int, last: int) -> Iterator[Tokens | MediumChunk]:
        """Yield the chunks, or the parts of them, that have those tokens. Neither end may lie within a medium."""
        end = 0
        for chunk in self.chunks:
            start, end = end, end + len(_tokens_of(chunk))
            wanted = self.tokens[max(start, first) : min(end, last)]
            if len(wanted) > 0:
                yield chunk if isinstance(chunk, MediumChunk) else wanted


def _tokens_of(chunk: Tokens | MediumChunk) -> Tokens:
    return chunk.medium.tokens if isinstance(chunk, MediumChunk) else chunk


class ChatHandlers:
    """What the cache knows of the handlers of one Llama."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._request: object = None  # the current chat's, as for Session.begin
        self._limits = (_NO_LIMIT, _NO_LIMIT)
        # The handler, and its libmtmd context, whose projector the session has been told of.
        self._known_projector: object = None

    @contextlib.contextmanager
    def intercepting(self, llm: Llama, prefill: Callable[[ChatPrompt], None], request: object) -> Iterator[None]:
        """Within the block, the Llama's handler leaves its prefill to `prefill`, if it is one that uses libmtmd."""
        self._request = request
        handler: Any = llm.chat_handler
        mtmd = getattr(handler, "_mtmd_cpp", None)
        if mtmd is None:
            yield
            return

        def load_projector(path: bytes, model: object, params: Any) -> object:
            self._limits = (
                getattr(params, "image_min_tokens", _NO_LIMIT),
                getattr(params, "image_max_tokens", _NO_LIMIT),
            )
            self._known_projector = None
            return mtmd.mtmd_init_from_file(path, model, params)

        def take_chunks(pointer: object) -> int:
            if llm.n_tokens > 0:  # This handler does not work as those of llama-cpp-python do.
                return 0
            prompt = self._cacheable_prompt(llm, handler, mtmd, pointer)
            if len(prompt.tokens) > 0:
                prefill(prompt)
            return len(prompt.chunks)

        handler._mtmd_cpp = _StandIn(mtmd, load_projector, take_chunks)
        try:
            yield
        finally:
            handler._mtmd_cpp = mtmd

    def _cacheable_prompt(self, llm: Llama, handler: Any, mtmd: Any, pointer: object) -> ChatPrompt:
        """Return the chunks before the first that cannot be cached, or does not fit. The handler deals with that."""
        prompt = ChatPrompt([])
        for index in range(mtmd.mtmd_input_chunks_size(pointer)):
            chunk = mtmd.mtmd_input_chunks_get(pointer, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                longer = ChatPrompt([*prompt.chunks, self._as_stored(prompt.tokens, tokens[: count.value])])
            else:
                try:
                    medium = self._add_medium(llm, handler, mtmd, chunk, prompt.n_positions)
                except KvseqError as error:
                    log.warning("kvseq: %s", error)
                    break
                longer = ChatPrompt([*prompt.chunks, MediumChunk(medium, _evaluator(llm, handler, mtmd, chunk))])
            if len(longer.tokens) > llm.n_ctx():
                break
            prompt = longer
        return prompt

    def _as_stored(self, before: Tokens, text: list[int]) -> Tokens:
        """Return a run of text in the tokens that it is stored in. Those decide where the next medium lies."""
        own = np.array(text, np.int32)
        start, rest = np.split(self.session.retokenize(np.concatenate([before, own]), self._request), [len(before)])
        return rest if np.array_equal(start, before) else own

    def _add_medium(self, llm: Llama, handler: Any, mtmd: Any, chunk: object, position: int) -> Medium:
        is_recent = hasattr(mtmd, "mtmd_image_tokens_get_decoder_pos")
        name = (is_recent and mtmd.mtmd_input_chunk_get_id(chunk)) or b""
        if not _SECURE_ID.fullmatch(name):
            raise KvseqError("a medium is not cached, since libmtmd does not name it by its SHA-256")
        if self._known_projector != (handler, handler.mtmd_ctx):
            settings = "image-min-tokens={} image-max-tokens={}".format(*self._limits)
            self.session.set_projector(handler.clip_model_path, settings)
            self._known_projector = (handler, handler.mtmd_ctx)

        n_tokens = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if n_tokens > llm.n_batch and mtmd.mtmd_decode_use_non_causal(handler.mtmd_ctx, chunk):
            name += b" in batches of %d" % llm.n_batch
        cells = None
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        if image and mtmd.mtmd_decode_use_mrope(handler.mtmd_ctx):
            places = (mtmd.mtmd_image_tokens_get_decoder_pos(image, position, i) for i in range(n_tokens))
            cells = np.array([(place.t, place.x, place.y) for place in places], np.int32)
        n_positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        return Medium(self.session.add_medium(name, n_tokens, n_positions, cells), position, n_positions)


def _evaluator(llm: Llama, handler: Any, mtmd: Any, chunk: object) -> Callable[[], None]:
    def evaluate() -> None:
        end = llama_cpp.llama_pos(0)
        wants_logits = False
        status = mtmd.mtmd_helper_eval_chunk_single(
            handler.mtmd_ctx, llm.ctx, chunk, llm.n_tokens, 0, llm.n_batch, wants_logits, ctypes.byref(end)
        )
        if status != 0:
            raise ValueError(f"libmtmd could not evaluate an image or audio: error {status}")
        llm.input_ids[llm.n_tokens : end.value] = 0
        llm.n_tokens = end.value

    return evaluate


class _StandIn:
    """The module mtmd_cpp, as a handler sees it. `take_chunks` returns how many leading chunks to hide from it."""

    def __init__(self, mtmd: Any, load_projector: Callable[..., object], take_chunks: Callable[[object], int]) -> None:
        self._mtmd = mtmd
        self._take_chunks = take_chunks
        self._n_taken = 0
        self.mtmd_init_from_file = load_projector

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mtmd, name)

    def mtmd_input_chunks_size(self, chunks: object) -> int:
        self._n_taken = self._n_taken or self._take_chunks(chunks)
        return int(self._mtmd.mtmd_input_chunks_size(chunks)) - self._n_taken

    def mtmd_input_chunks_get(self, chunks: object, index: int) -> Any:
        return self._mtmd.mtmd_input_chunks_get(chunks, self._n_taken + index)

    def mtmd_input_chunks_free(self, chunks: object) -> None:
        self._n_taken = 0
        self._mtmd.mtmd_input_chunks_free(chunks)
