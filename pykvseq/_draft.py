"""Speculative decoding from the sequences in the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel
from numpy.typing import NDArray

from pykvseq._errors import ArgumentError
from pykvseq._session import Tokens


class TrieDraftModel(LlamaDraftModel):
    """Drafts what followed the same tokens in any stored sequence of the namespace. The model verifies each draft.

        llm = Llama("model.gguf", draft_model=pykvseq.TrieDraftModel(), logits_all=True)
        pykvseq.attach(llm)

    It serves one Llama, and drafts nothing while no cache is attached to that.
    """

    def __init__(self, num_pred_tokens: int = 48) -> None:
        if num_pred_tokens < 1:
            raise ArgumentError(f"num_pred_tokens must be at least 1, not {num_pred_tokens}")
        self.num_pred_tokens = num_pred_tokens
        self._source: Callable[[Tokens, int], Tokens] | None = None

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        if self._source is None:
            return np.empty(0, np.intc)
        return self._source(np.ascontiguousarray(input_ids, np.int32), self.num_pred_tokens)
