"""Two sequences prefill their common prefix once, whichever is held up, and wherever.

A server interleaves its requests as the disk and the scheduler have it. This host does so in a fixed order.
"""

import contextlib

import llama_cpp
import numpy as np
import pytest
from llama_server import wait_until
from support.c_api import attach_context
from support.store import open_index

from pykvseq import _native
from pykvseq._native import ffi, lib

N_SHARED = 600
N_OWN = 20
STEP_SECONDS = 0.002
LEADER, FOLLOWER = 0, 1
FAMILIES = ["llama", "gemma3", "lfm2", "mamba"]


class Host:
    """A context of two sequences, and its cache."""

    def __init__(self, path):
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = 2048
        params.n_seq_max = 2
        params.n_threads = params.n_threads_batch = 1
        self.context = llama_cpp.llama_init_from_model(self.model, params)

        self.cache = attach_context(self.context, params, model=path, level="lossless", share_prefills=True)
        self.prompts = {}
        self.n_held = {}

    def close(self):
        lib.kvseq_detach(self.cache)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def begin(self, sequence, prompt):
        _native.check(lib.kvseq_begin(self.cache, sequence, ffi.NULL, prompt, len(prompt), 0))
        self.prompts[sequence] = prompt
        self.n_held[sequence] = 0

    def advance(self, sequence):
        step = ffi.new("kvseq_step *")
        _native.check(lib.kvseq_advance(self.cache, sequence, self.n_held[sequence], STEP_SECONDS, step))
        self.n_held[sequence] = step.n_ready
        return step

    def restore(self, sequence):
        """Advance until there is something to evaluate, and return the position at which to stop."""
        wait_until(lambda: not self.advance(sequence).is_restoring)
        return self.advance(sequence).stop

    def evaluate(self, sequence, stop):
        positions = range(self.n_held[sequence], stop)
        batch = llama_cpp.llama_batch_init(len(positions), 0, 1)
        batch.n_tokens = len(positions)
        for i, position in enumerate(positions):
            batch.token[i] = self.prompts[sequence][position]
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = sequence
            batch.logits[i] = position == stop - 1
        assert llama_cpp.llama_decode(self.context, batch) == 0
        llama_cpp.llama_batch_free(batch)
        self.n_held[sequence] = stop
        return len(positions)

    def finish(self, sequence):
        """Prefill the rest of a prompt and save it. Return how many tokens that evaluated."""
        prompt = self.prompts[sequence]
        n_evaluated = 0
        while self.n_held[sequence] < len(prompt):
            n_evaluated += self.evaluate(sequence, self.restore(sequence))
        _native.check(lib.kvseq_save(self.cache, sequence, prompt, len(prompt)))
        return n_evaluated


@contextlib.contextmanager
def stalled_lookups(store):
    with open_index(store) as index:
        index.execute("BEGIN EXCLUSIVE")
        yield
        index.rollback()


def prompt(ending):
    return [*np.random.default_rng(0).integers(10, 200, N_SHARED).tolist(), *[200 + ending] * N_OWN]


def store_prompt(model, tokens):
    with contextlib.closing(Host(model)) as host:
        host.begin(LEADER, tokens)
        host.finish(LEADER)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n_stored", [2, 300])
@pytest.mark.parametrize("arrives_first", [LEADER, FOLLOWER], ids=["leader first", "follower first"])
def test_a_prompt_gets_its_copy_though_the_other_ends_during_its_lookup(small, store, family, n_stored, arrives_first):
    store_prompt(small(family), prompt(0)[:n_stored])
    with contextlib.closing(Host(small(family))) as host:
        host.begin(LEADER, prompt(0))
        host.begin(FOLLOWER, prompt(1))
        if arrives_first == LEADER:
            host.restore(LEADER)
        with stalled_lookups(store):
            assert host.advance(FOLLOWER).is_restoring
        host.finish(LEADER)
        assert host.finish(FOLLOWER) == N_OWN


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n_steps", [1, 2, 3])
def test_a_prompt_gets_its_copy_though_the_other_ends_during_its_restore(small, family, n_steps):
    store_prompt(small(family), prompt(0)[:300])
    with contextlib.closing(Host(small(family))) as host:
        host.begin(LEADER, prompt(0))
        host.restore(LEADER)
        host.begin(FOLLOWER, prompt(1))
        for _ in range(n_steps):
            assert host.advance(FOLLOWER).is_restoring
        host.finish(LEADER)
        assert host.finish(FOLLOWER) == N_OWN


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_prompt_does_not_wait_for_a_copy(small, family):
    store_prompt(small(family), prompt(1))
    with contextlib.closing(Host(small(family))) as host:
        host.begin(LEADER, prompt(0))
        host.restore(LEADER)
        host.begin(FOLLOWER, prompt(1))
        assert host.finish(FOLLOWER) == 1


def test_a_stored_prefix_is_not_copied_for_a_prompt_that_is_still_in_its_lookup(small, store):
    """That copy would hold up the host, and be of no use if the store had more of the prompt."""
    store_prompt(small(), prompt(0))
    with contextlib.closing(Host(small())) as host:
        host.begin(LEADER, prompt(0))
        host.restore(LEADER)
        host.begin(FOLLOWER, prompt(1))
        with stalled_lookups(store):
            host.advance(FOLLOWER)
        host.finish(LEADER)
        host.restore(FOLLOWER)
        assert _native.call_for_report(lib.kvseq_end, host.cache, FOLLOWER)["tokens_restored"] == N_SHARED
