"""With a profile, the lossy levels keep attention sinks and long repeats of one token exactly, and nothing else."""

import numpy as np
import pytest
from support.llama import load, sequence_buffer

import pykvseq


def round_trip(model, tokens, level):
    """Return the positions that come back bit for bit, and the coded size as a share of the lossless size."""
    llm = load(model, flash_attn=True)  # so that the state ends with the last layer's values, a token at a time
    llm.eval(tokens)
    exact = sequence_buffer(llm)
    packed = pykvseq.compress(exact, model, level=level)
    restored = pykvseq.decompress(packed, model)

    head_size = llm.n_embd() // int(llm.metadata["llama.attention.head_count"])
    row_bytes = 2 * head_size * int(llm.metadata["llama.attention.head_count_kv"])

    def last_layers_values(state):
        return np.frombuffer(state[-row_bytes * len(tokens) :], np.uint8).reshape(len(tokens), row_bytes)

    is_exact = (last_layers_values(exact) == last_layers_values(restored)).all(axis=1)
    share = len(packed) / len(pykvseq.compress(exact, model, level="lossless"))
    return np.flatnonzero(is_exact).tolist(), share


def test_sinks_that_come_with_the_text_are_exact(profile, model, vocabulary, text):
    words = vocabulary.tokenize(text(100).encode())
    end_of_text = vocabulary.tokenize(b"<|endoftext|>", special=True)
    tokens = [words[0], *words[:50], *end_of_text, *words[50:]]  # a repeat of the first token is a sink too
    exact_positions, _ = round_trip(model, tokens, "compact")
    assert exact_positions == [0, 1, 51]


@pytest.mark.parametrize(("n_before", "level"), [(0, "high"), (256, "compact")])
def test_a_long_run_of_one_token_is_exact(any_profile, any_model, vocabulary, text, n_before, level):
    tokens = vocabulary.tokenize(text(300).encode())[:n_before] + vocabulary.tokenize(b" the" * 100)
    exact_positions, share = round_trip(any_model, tokens, level)
    first_token = {0}  # a sink
    assert set(exact_positions) == first_token | set(range(n_before, n_before + 100))
    assert share <= (0.6 if n_before > 0 else 1)


@pytest.mark.parametrize(("n_others", "is_exact"), [(57, True), (58, False)])
def test_a_chunk_is_exact_once_three_fifths_of_its_pairs_are_equal(small, small_profile, n_others, is_exact):
    """With 57 other tokens among 256, 0.604 of the pairs of positions hold equal tokens. With 58, 0.598 do."""
    chunk = [100] * 256
    for i in range(n_others):
        chunk[5 + 4 * i] = 101 + i
    opening = list(range(3, 259))  # a chunk of its own, which takes the sinks
    exact_positions, _ = round_trip(small(), opening + chunk, "high")
    n_exact = sum(position >= len(opening) for position in exact_positions)
    assert n_exact == (len(chunk) if is_exact else 0)
