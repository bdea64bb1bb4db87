"""The Engine for a Llama of any llama-cpp-python, through that package's own bindings of llama.cpp."""

from __future__ import annotations

import ctypes
from typing import Any

import llama_cpp

from pykvseq._engine import STATE_HEAD
from pykvseq._errors import ModelError
from pykvseq._tokens import Tokens

_SEQUENCE_ID = 0
_TO_THE_END = -1
_MAGIC_BYTES = 4


class LlamaEngine:
    """It holds only pointers, so it does not keep the Llama alive, and must not be used once that is closed."""

    def __init__(self, llm: llama_cpp.Llama) -> None:
        self._context: Any = llm.ctx
        self._memory: Any = llama_cpp.llama_get_memory(llm.ctx)
        if not self._memory or llama_cpp.llama_model_has_encoder(llm.model):
            raise ModelError("this model keeps no state that is a function of its prompt")
        self._n_batch = llm.n_batch
        self._window = llama_cpp.llama_model_n_swa(llm.model)

        # Older versions start a state with the memory itself, and so leave its head to this class.
        self._n_missing_head_bytes = 0
        self.truncate(0)
        empty = memoryview(bytearray(self.state_size()))
        llama_cpp.llama_state_seq_get_data(self._context, _c_bytes(empty), len(empty), _SEQUENCE_ID)
        if empty[:_MAGIC_BYTES] != STATE_HEAD[:_MAGIC_BYTES]:
            self._n_missing_head_bytes = len(STATE_HEAD)

    def evaluate(self, tokens: Tokens) -> int:
        self.truncate(0)
        for first in range(0, len(tokens), self._n_batch):
            part = tokens[first : first + self._n_batch]
            array = (llama_cpp.llama_token * len(part)).from_buffer(part.data)
            if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(array, len(part))) != 0:
                return 0
        llama_cpp.llama_synchronize(self._context)
        llama_cpp.llama_perf_context_reset(self._context)
        return self.length()

    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, _SEQUENCE_ID)) + 1

    def truncate(self, n_tokens: int) -> int:
        n_held = self.length()
        if n_tokens >= n_held > 0:
            return n_held
        if self._can_rewind_to(n_tokens) and llama_cpp.llama_memory_seq_rm(
            self._memory, _SEQUENCE_ID, n_tokens, _TO_THE_END
        ):
            return self.length()
        llama_cpp.llama_memory_seq_rm(self._memory, _SEQUENCE_ID, 0, _TO_THE_END)
        return 0

    def _can_rewind_to(self, n_tokens: int) -> bool:
        """Return whether the sequence has all that the next token attends to, which llama.cpp does not always check.

        Recurrent state counts as starting at the last position.
        """
        first_needed = max(n_tokens - self._window + 1, 0) if self._window else 0
        return bool(llama_cpp.llama_memory_seq_pos_min(self._memory, _SEQUENCE_ID) <= first_needed)

    def state_size(self) -> int:
        return self._n_missing_head_bytes + int(llama_cpp.llama_state_seq_get_size(self._context, _SEQUENCE_ID))

    def read(self, state: memoryview) -> int:
        state[: len(STATE_HEAD)] = STATE_HEAD
        own = state[self._n_missing_head_bytes :]
        n_copied = llama_cpp.llama_state_seq_get_data(self._context, _c_bytes(own), len(own), _SEQUENCE_ID)
        return self._n_missing_head_bytes + int(n_copied)

    def write(self, state: memoryview, n_tokens: int) -> int:
        self.truncate(0)
        own = state[self._n_missing_head_bytes :]
        n_taken = llama_cpp.llama_state_seq_set_data(self._context, _c_bytes(own), len(own), _SEQUENCE_ID)
        return self.length() if n_taken == len(own) else self.truncate(0)


def _c_bytes(view: memoryview) -> Any:
    return (ctypes.c_uint8 * len(view)).from_buffer(view)
