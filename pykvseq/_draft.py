"""Speculative decoding with draft tokens from the sequences in the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel
from numpy.typing import NDArray

from pykvseq._errors import ArgumentError
from pykvseq._tokens import Tokens


class TrieDraftModel(LlamaDraftModel):
    """Proposes what followed the same tokens in a stored sequence of the namespace. The model verifies each proposal.

        llm = Llama("model.gguf", draft_model=pykvseq.TrieDraftModel(), logits_all=True)
        pykvseq.attach(llm)

    An instance serves one Llama. It proposes nothing while no cache is attached to that Llama, and nothing for
    a model that cannot rewind, such as a recurrent one.

    Args:
        num_pred_tokens: The maximum number of tokens to propose at a time.

    Raises:
        ArgumentError: `num_pred_tokens` is less than 1.
    """

    def __init__(self, num_pred_tokens: int = 48) -> None:
        if num_pred_tokens < 1:
            raise ArgumentError(f"num_pred_tokens must be at least 1, not {num_pred_tokens}")
        self.num_pred_tokens = num_pred_tokens
        # A Cache sets this when it is attached. It takes the tokens so far, and the maximum number to return.
        self._propose: Callable[[Tokens, int], Tokens] | None = None

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        """Return the draft tokens that follow `input_ids`. There may be none."""
        if self._propose is None:
            return np.empty(0, np.intc)
        return self._propose(np.ascontiguousarray(input_ids, np.int32), self.num_pred_tokens)
