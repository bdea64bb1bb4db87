"""Drives llama.cpp through llama-cpp-python, to use the cache and to check it."""

import ctypes
import os

import llama_cpp
import numpy as np


def load(model, **options):
    """Return a Llama with one more attribute: `evaluated`, the size of each batch that reached llama.cpp."""
    defaults = {"n_ctx": 1024, "verbose": False, "n_threads": os.cpu_count()}
    llm = llama_cpp.Llama(str(model), **(defaults | options))
    decode = llm._ctx.decode
    batch_sizes = []

    def count_and_decode(batch):
        batch_sizes.append(batch.n_tokens())
        decode(batch)

    llm._ctx.decode = count_and_decode
    llm.evaluated = batch_sizes
    return llm


def prefilled(llm, prompt):
    """Complete a prompt, and return how many of its tokens were evaluated to get the first new one."""
    llm.evaluated.clear()
    llm(prompt, max_tokens=1, temperature=0)
    return sum(llm.evaluated)


def last_logits(llm):
    return np.ctypeslib.as_array(llm._ctx.get_logits_ith(-1), (llm.n_vocab(),)).copy()


def token_array(tokens):
    return (llama_cpp.llama_token * len(tokens))(*tokens)


def sequence_buffer(llm):
    """Return the state of the Llama's sequence."""
    buffer = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llm.ctx, 0))()
    assert llama_cpp.llama_state_seq_get_data(llm.ctx, buffer, len(buffer), 0) == len(buffer)
    return bytes(buffer)


def set_sequence(llm, state, tokens):
    """Replace the Llama's sequence with a `sequence_buffer` of those tokens."""
    buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
    assert llama_cpp.llama_state_seq_set_data(llm.ctx, buffer, len(buffer), 0) == len(state)
    llm.input_ids[: len(tokens)] = tokens
    llm.n_tokens = len(tokens)


def state_of(model, text, **options):
    """Prefill a text, and return its `sequence_buffer`."""
    llm = load(model, **options)
    llm.eval(llm.tokenize(text.encode()))
    return sequence_buffer(llm)


def save_sequence_file(llm, path, tokens):
    assert llama_cpp.llama_state_seq_save_file(llm.ctx, os.fsencode(path), 0, token_array(tokens), len(tokens))


def save_state(model, path, text, **options):
    """Prefill a text, write its sequence file, and return the Llama that holds it."""
    llm = load(model, **options)
    tokens = llm.tokenize(text.encode())
    llm.eval(tokens)
    save_sequence_file(llm, path, tokens)
    return llm
