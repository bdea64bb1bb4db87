"""pykvseq.attach makes a Llama restore and store its prompts, and changes nothing else about it.

As far as the context is concerned, each `load` is a restart.
"""

import itertools
import os
import signal
import weakref

import numpy as np
import pytest
from disk import locked
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from support.llama import load, prefilled
from support.processes import python
from support.records import stored
from support.server import message
from support.store import stored_tokens
from support.texts import letters

import pykvseq


def attached(model, level="high", **options):
    llm = load(model, **options)
    return llm, pykvseq.attach(llm, level=level)


def prefilled_after_a_restart(model, prompt):
    llm, cache = attached(model)
    with cache:
        return prefilled(llm, prompt)


def test_a_chat_evaluates_only_its_new_turn(model, text):
    messages = [message("system", text(200)), message("user", "What is a block?")]
    llm, _ = attached(model)
    answer = llm.create_chat_completion(messages, max_tokens=12, temperature=0)["choices"][0]["message"]
    n_held = llm.n_tokens
    llm.close()

    llm, cache = attached(model)
    messages += [answer, message("user", "And a name?")]
    usage = llm.create_chat_completion(messages, max_tokens=1)["usage"]
    assert cache.restored_tokens == n_held
    assert sum(llm.evaluated) == usage["prompt_tokens"] - n_held


@pytest.mark.parametrize("is_kept", [False, True], ids=["dropped", "still-referenced"])
def test_an_abandoned_stream_is_saved(any_model, text, is_kept):
    llm, cache = attached(any_model)
    stream = llm(text(150), max_tokens=50, stream=True)
    next(stream)
    if not is_kept:
        del stream
    llm(text(40, 3000), max_tokens=1)
    cache.close()
    assert prefilled_after_a_restart(any_model, text(150)) == 1


def test_an_interrupted_prefill_keeps_its_progress(any_model, text):
    llm, cache = attached(any_model, n_batch=64)
    decode = llm._ctx.decode

    def interrupt_the_third_batch(batch):
        if len(llm.evaluated) == 2:
            raise KeyboardInterrupt
        decode(batch)

    llm._ctx.decode = interrupt_the_third_batch
    with pytest.raises(KeyboardInterrupt):
        llm(text(300))
    cache.close()
    assert prefilled_after_a_restart(any_model, text(300)) == 300 - 2 * 64


@pytest.mark.full
def test_seeds_and_logprobs_are_unchanged(model, text):
    def ask(llm, **options):
        choice = llm(text(40), max_tokens=6, logprobs=3, temperature=1, **options)["choices"][0]
        return choice["text"], choice["logprobs"]

    plain = load(model, logits_all=True, seed=5)
    cold = ask(plain)
    warm = ask(plain, seed=9)  # this evaluates the last token alone, as a hit does
    plain.reset()
    echoed = ask(plain, seed=3, echo=True)

    llm, cache = attached(model, "lossless", logits_all=True, seed=5)
    assert ask(llm) == cold
    cache.close()
    llm, cache = attached(model, "lossless", logits_all=True)
    assert ask(llm, seed=9) == warm
    assert cache.restored_tokens == 39
    assert np.isnan(llm.scores[:39]).all()
    assert ask(llm, seed=3, echo=True) == echoed


def test_a_draft_model(model):
    prompt = "one two three four five six seven eight nine ten " * 15 + "one"
    options = {"draft_model": LlamaPromptLookupDecoding(num_pred_tokens=4), "logits_all": True}
    llm, cache = attached(model, "lossless", **options)
    expected = llm(prompt, max_tokens=12, temperature=0)["choices"][0]["text"]
    cache.close()

    llm, cache = attached(model, "lossless", **options)
    assert llm(prompt, max_tokens=12, temperature=0)["choices"][0]["text"] == expected
    assert cache.restored_tokens == 150
    assert llm.evaluated[:2] == [1, 5]  # the prompt's last token; then a sampled token and four drafted ones


def test_several_llamas_share_a_store_while_open(any_model, text):
    first, first_cache = attached(any_model)
    second, _ = attached(any_model, flash_attn=True)
    assert prefilled(first, text(150)) == 150
    first_cache.flush()
    assert prefilled(second, text(150)) == 1


ASKS_AGAIN_DURING_THE_SAVE = """
import concurrent.futures, os, sys, pykvseq
from disk import Disk
from support.llama import load, prefilled
from support.store import stored_tokens
from support.texts import letters

llm = load(sys.argv[1])
cache = pykvseq.attach(llm)
cache.flush()
with concurrent.futures.ThreadPoolExecutor() as pool:
    with Disk(os.environ["RULE"]).hanging("sync", "/"):
        prefilled(llm, letters(400))
        prefilled(llm, "1")
        cache._session.note_prefill(10_000, 10_000)  # a prefill is now so slow that the save is worth any wait
        again = pool.submit(prefilled, llm, letters(400))
        concurrent.futures.wait([again], timeout=0.5)
        assert not again.done(), "the request did not wait for the save"
        assert stored_tokens() == 0, "the save was not held"
    print(again.result())
"""


def test_a_prompt_comes_back_while_its_save_is_under_way(small, disk):
    assert python(ASKS_AGAIN_DURING_THE_SAVE, small()).stdout == "1\n"


def test_a_restore_that_gains_too_little_is_skipped(model, text):
    llm, cache = attached(model)
    prefilled(llm, text(700))
    cache.flush()
    prefilled(llm, text(697) + "☃")
    assert prefilled(llm, text(700)) == 3
    assert cache.restored_tokens == 0


@pytest.mark.parametrize("how", ["shift", "image", "load_state"])
def test_kv_that_is_no_function_of_its_tokens_is_not_stored(any_model, text, store, how):
    llm = load(any_model)
    tokens = llm.tokenize(text(100).encode())
    llm.eval(tokens[:60])
    foreign_state = llm.save_state()
    cache = pykvseq.attach(llm)
    llm.eval(tokens[:40])

    if how == "shift":
        cache.flush()  # without this, the hole that comes next would leave nothing whole to store
        llm._ctx.kv_cache_seq_rm(0, 10, 20)
        llm._ctx.kv_cache_seq_shift(0, 20, 40, -10)
        llm.input_ids[10:30] = tokens[20:40]
        llm.n_tokens = 30
    elif how == "image":  # the media chat handlers decode directly, and leave stale ids at those positions
        llm._batch.set_batch(tokens[70:90], 40, False)
        llm._ctx.decode(llm._batch)
        llm.n_tokens = 60
    else:
        llm.load_state(foreign_state)

    llm.eval(tokens[:5])
    llm.evaluated.clear()
    llm(llm.input_ids[: llm.n_tokens].tolist(), max_tokens=3)
    assert sum(llm.evaluated) <= 3  # the caller's own state was used
    cache.flush()
    assert [chunk.tokens for chunk in stored(store)] == [tokens[:40]]

    # A later prompt that only begins like it is cached again.
    prefilled(llm, text(200))
    cache.close()
    assert prefilled_after_a_restart(any_model, text(200)) == 1


def test_a_sequence_with_a_hole_is_not_stored(small, store):
    llm, cache = attached(small())
    llm.eval(list(range(10, 50)))
    llm._ctx.kv_cache_seq_rm(0, 10, 20)
    llm._ctx.kv_cache_seq_shift(0, 20, 40, -10)  # which first saves what it can
    cache.close()
    assert stored(store) == []


def test_closing_gives_the_llama_back(small):
    llm, cache = attached(small())
    hooked = {"generate", "eval", "reset"}
    assert hooked <= set(vars(llm))
    cache.close()
    cache.close()
    prefilled(llm, letters(30))
    assert hooked.isdisjoint(vars(llm))
    assert stored_tokens() == 0


def test_dropping_the_llama_frees_it_and_flushes(any_model, text):
    llm, _ = attached(any_model)
    prefilled(llm, text(30))
    alive = weakref.ref(llm)
    del llm
    assert alive() is None
    assert stored_tokens() == 30


def test_a_forked_child_does_not_wait_for_its_parents_save(tiny, text, store):
    llm, cache = attached(tiny())
    cache.flush()
    with locked(store):
        prefilled(llm, text(400))
        child = os.fork()
        if child == 0:
            signal.alarm(60)  # which ends the child if it does wait
            try:
                cache.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        assert stored_tokens() == 0
    cache.close()
    assert stored_tokens() == 400


@pytest.mark.parametrize(
    ("options", "cause"), [({"level": "best"}, "unknown level"), ({"max_size": "lots"}, "not a size")]
)
def test_bad_arguments(small, options, cause):
    with pytest.raises(pykvseq.ArgumentError, match=cause):
        pykvseq.attach(load(small()), **options)


@pytest.mark.parametrize("by_position", [True, False])
def test_reset_false_keeps_the_context(small, by_position):
    def answer(llm):
        llm.eval(list(range(10, 60)))
        # The arguments before `reset`: tokens, top_k, top_p, min_p, typical_p, temp and repeat_penalty.
        leading = [5, 6, 7], 40, 0.95, 0.05, 1.0, 0.0, 1.0
        tokens = llm.generate(*leading, False) if by_position else llm.generate(*leading, reset=False)
        return list(itertools.islice(tokens, 10)), llm.n_tokens

    llm, _ = attached(small())
    assert answer(llm) == answer(load(small()))


def test_python_needs_no_memory_that_is_writable_and_executable(small):
    """Apple Silicon refuses such memory to ffi.callback()."""
    program = """
import sys, cffi

def refuse(*_):
    raise MemoryError("Cannot allocate write+execute memory for ffi.callback()")

cffi.FFI.callback = refuse

import pykvseq
from support.llama import load, prefilled
from support.texts import letters

llm = load(sys.argv[1])
with pykvseq.attach(llm, shared="file:///no/such/folder"):
    prefilled(llm, letters(300))
"""
    # The warning takes two calls from C into Python: one to fetch, and one to log.
    assert "the folder /no/such does not exist" in python(program, small()).stderr
