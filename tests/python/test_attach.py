"""pykvseq.attach on llama-cpp-python. Each `load` is a restart as far as the context is concerned."""

import itertools
import os
import weakref

import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from support import load, prefilled

import pykvseq


def attached(model, level="high", **options):
    llm = load(model, **options)
    return llm, pykvseq.attach(llm, level=level)


def stored_tokens():
    return pykvseq.Store().stats()["tokens"]


def test_a_chat_evaluates_only_its_new_turn(model, text):
    messages = [{"role": "system", "content": text(200)}, {"role": "user", "content": "What is a block?"}]
    llm, _ = attached(model)
    messages.append(llm.create_chat_completion(messages, max_tokens=12, temperature=0)["choices"][0]["message"])
    held = llm.n_tokens
    llm.close()

    llm, cache = attached(model)
    messages.append({"role": "user", "content": "And a name?"})
    usage = llm.create_chat_completion(messages, max_tokens=1)["usage"]
    assert (cache.restored_tokens, sum(llm.evaluated)) == (held, usage["prompt_tokens"] - held)


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "still-referenced"])
def test_an_abandoned_stream_is_saved(model, text, kept):
    llm, cache = attached(model)
    stream = llm(text(150), max_tokens=50, stream=True)
    next(stream)
    if not kept:
        del stream
    llm(text(40, 3000), max_tokens=1)
    cache.close()
    assert prefilled(attached(model)[0], text(150)) == 1


def test_an_interrupted_prefill_keeps_its_progress(model, text):
    llm, cache = attached(model, n_batch=64)
    decode, calls = llm._ctx.decode, itertools.count()

    def interrupt_the_third(batch):
        if next(calls) == 2:
            raise KeyboardInterrupt
        decode(batch)

    llm._ctx.decode = interrupt_the_third
    with pytest.raises(KeyboardInterrupt):
        llm(text(300))
    cache.close()
    assert prefilled(attached(model)[0], text(300)) == 300 - 128


@pytest.mark.full
def test_seeds_and_logprobs_are_unchanged(model, text):
    def ask(llm, **options):
        choice = llm(text(40), max_tokens=6, logprobs=3, temperature=1, **options)["choices"][0]
        return choice["text"], choice["logprobs"]

    plain = load(model, logits_all=True, seed=5)
    cold, warm = ask(plain), ask(plain, seed=9)  # the second evaluates the last token alone, as a hit does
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
    prompt = "one two three four five six seven eight nine ten " * 15
    options = {"draft_model": LlamaPromptLookupDecoding(num_pred_tokens=4), "logits_all": True}
    llm, cache = attached(model, "lossless", **options)
    expected = llm(prompt + "one", max_tokens=12, temperature=0)["choices"][0]["text"]
    cache.close()
    llm, cache = attached(model, "lossless", **options)
    assert llm(prompt + "one", max_tokens=12, temperature=0)["choices"][0]["text"] == expected
    assert (cache.restored_tokens, llm.evaluated[0]) == (150, 1)


def test_several_llamas_share_a_store_while_open(model, text):
    (first, cache), (second, _) = attached(model), attached(model, flash_attn=True)
    assert prefilled(first, text(150)) == 150
    cache.flush()
    assert prefilled(second, text(150)) == 1


def test_a_prompt_comes_back_while_its_save_is_under_way(model, text):
    llm, _ = attached(model)
    prefilled(llm, text(400))
    prefilled(llm, "Hi")
    assert prefilled(llm, text(400)) == 1


def test_a_restore_that_gains_too_little_is_skipped(model, text):
    llm, cache = attached(model)
    prefilled(llm, text(700))
    cache.flush()
    prefilled(llm, text(697) + "☃")
    assert (prefilled(llm, text(700)), cache.restored_tokens) == (3, 0)


@pytest.mark.parametrize("how", ["shift", "image", "load_state"])
def test_kv_that_is_no_function_of_its_tokens_is_not_stored(model, text, how):
    llm = load(model)
    tokens = llm.tokenize(text(100).encode())
    llm.eval(tokens[:60])
    foreign = llm.save_state()
    cache = pykvseq.attach(llm)
    llm.eval(tokens[:40])
    if how == "shift":
        llm._ctx.kv_cache_seq_rm(0, 10, 20)
        llm._ctx.kv_cache_seq_shift(0, 20, 40, -10)
        llm.input_ids[10:30], llm.n_tokens = tokens[20:40], 30
    elif how == "image":  # as the media chat handlers do: decode directly, and leave stale ids at those positions
        llm._batch.set_batch(tokens[70:90], 40, False)
        llm._ctx.decode(llm._batch)
        llm.n_tokens = 60
    else:
        llm.load_state(foreign)
    llm.eval(tokens[:5])
    llm.evaluated.clear()
    llm(llm.input_ids[: llm.n_tokens].tolist(), max_tokens=3)
    assert sum(llm.evaluated) <= 3  # the caller's own state was used
    cache.flush()
    assert stored_tokens() <= 40

    # A later prompt that only begins like it is cached again.
    prefilled(llm, text(200))
    cache.close()
    assert prefilled(attached(model)[0], text(200)) == 1


def test_closing_gives_the_llama_back(model, text):
    llm, cache = attached(model)
    cache.close()
    cache.close()
    prefilled(llm, text(30))
    assert not {"generate", "eval", "reset"} & set(vars(llm))
    assert stored_tokens() == 0


def test_dropping_the_llama_frees_it_and_flushes(model, text):
    llm, _ = attached(model)
    prefilled(llm, text(30))
    alive = weakref.ref(llm)
    del llm
    assert alive() is None
    assert stored_tokens() == 30


def test_a_forked_child_does_not_wait_for_its_parents_save(model, text):
    llm, cache = attached(model)
    prefilled(llm, text(400))
    if (child := os.fork()) == 0:
        cache.close()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    ("options", "cause"), [({"level": "best"}, "unknown level"), ({"max_size": "lots"}, "not a size")]
)
def test_bad_arguments(model, options, cause):
    with pytest.raises(pykvseq.ArgumentError, match=cause):
        pykvseq.attach(load(model), **options)


@pytest.mark.parametrize("by_position", [True, False])
def test_reset_false_keeps_the_context(small, by_position):
    def answer(llm):
        llm.eval(list(range(10, 60)))
        settings = [5, 6, 7], 40, 0.95, 0.05, 1.0, 0.0, 1.0
        tokens = llm.generate(*settings, False) if by_position else llm.generate(*settings, reset=False)
        return list(itertools.islice(tokens, 10)), llm.n_tokens

    assert answer(attached(small())[0]) == answer(load(small()))
