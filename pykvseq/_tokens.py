"""Sequences of tokens, in the form that kvseq.h takes them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

NO_TOKENS: Tokens = np.empty(0, np.int32)


def common_prefix_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """Return how many leading tokens, or bytes, the two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences) == 0:
        return length
    return int(differences[0])
