"""A Llama hits on the traffic that real clients send. Each `attach` empties the context, as a restart would."""

import pytest
from llama_cpp import LlamaGrammar
from llama_server import wait_until
from support.llama import load
from support.marks import in_full
from support.server import message
from support.stock import rows
from support.store import stats, stored_tokens
from support.traffic import odd_answer, sliding, with_header, with_notes

import pykvseq


def chat(llm, cache, messages, max_tokens=1, **options):
    """Return the request's record, once it has been checked against llama.cpp's batches and is on disk."""
    llm.evaluated.clear()
    llm.create_chat_completion(messages, max_tokens=max_tokens, temperature=0, **options)
    record = cache.last_request
    assert record["tokens_evaluated"] == sum(llm.evaluated) - (max_tokens - 1)
    cache.flush()
    return record


def reused(record):
    return record["tokens_from_memory"] + record["tokens_restored"]


@pytest.mark.usefixtures("either_tier")
def test_a_changing_header_reuses_the_chat_for_twenty_turns(tiny):
    llm = load(tiny(), n_ctx=2048)
    n_previous = 0
    for n_turns in range(21):
        with pykvseq.attach(llm, reuse_edits=True) as cache:
            record = chat(llm, cache, with_header(f"{n_turns * 0x0B1D3F:06x}", n_turns))
        assert reused(record) >= 0.9 * n_previous
        n_previous = record["prompt_tokens"]
    assert record["tokens_approximate"] > 0.85 * n_previous
    assert len(pykvseq.Store().list()["entries"]) == 2

    with pykvseq.attach(llm, reuse_edits=True) as cache:
        assert reused(chat(llm, cache, with_header("ffffff", 20))) > 0.95 * n_previous
        cache.reuse_edits = False
        assert reused(chat(llm, cache, with_header("ffffff", 20))) < 32


def test_a_sliding_chat_is_refreshed_now_and_then(tiny):
    llm = load(tiny(), n_ctx=2048)
    with pykvseq.attach(llm, reuse_edits=True) as cache:
        records = [chat(llm, cache, sliding(first, first + 6)) for first in range(40)]
    refreshed = [record for record in records if record["reason"] == "refreshed"]
    assert 1 <= len(refreshed) <= 3
    assert all(record["tokens_approximate"] == 0 for record in refreshed)
    assert all(reused(record) >= 0.8 * record["prompt_tokens"] for record in records[1:] if record not in refreshed)


def test_retrieved_notes_are_reused_in_any_order(tiny):
    llm = load(tiny(), n_ctx=2048)
    with pykvseq.attach(llm) as cache:
        chat(llm, cache, with_notes([1, 2]))
        cache.reuse_edits = True
        assert chat(llm, cache, with_notes([2, 1]))["tokens_evaluated"] < 96
        cache.namespace = "other"
        assert reused(chat(llm, cache, with_notes([2, 1]))) == 0


@pytest.mark.parametrize("is_restarted", [*in_full(False), True])
def test_an_answer_that_comes_back_as_text_matches_its_generated_tokens(tiny, is_restarted):
    llm = load(tiny())
    tokens, grammar = odd_answer(lambda text: llm.tokenize(text.encode()))
    answer = llm.detokenize(tokens).decode()
    opening = [message("system", rows(0, 30)), message("user", "How do I keep jam?")]
    cache = pykvseq.attach(llm)
    chat(llm, cache, opening, len(tokens), grammar=LlamaGrammar.from_string(grammar))
    llm(rows(50, 60) + "\n", max_tokens=len(tokens), grammar=LlamaGrammar.from_string(grammar))
    if is_restarted:
        cache = pykvseq.attach(llm)

    text = f"{rows(50, 60)}\n{answer} Go on."
    llm(text, max_tokens=1)
    assert cache.last_request["tokens_evaluated"] <= 5
    llm(llm.tokenize(text.encode()), max_tokens=1)  # Token ids are taken as given.
    assert cache.last_request["tokens_evaluated"] > len(tokens) - 2

    cache.flush()
    following = [*opening, message("assistant", answer), message("user", "And for how long?")]
    assert chat(llm, cache, following)["tokens_evaluated"] <= 18


def test_a_prefill_is_saved_as_it_goes(tiny):
    llm = load(tiny(), n_ctx=4096)
    decode = llm._ctx.decode

    def decode_once_half_is_stored(batch):
        wait_until(lambda: stored_tokens() >= llm.n_tokens / 2, seconds=30)
        wait_until(lambda: not cache._session.is_saving())
        decode(batch)

    with pykvseq.attach(llm) as cache:
        llm._ctx.decode = decode_once_half_is_stored
        llm(rows(0, 250), max_tokens=1)
    assert len(llm.evaluated) > 6


def test_progress_is_not_saved_once_the_context_has_left_the_prompt(tiny):
    llm = load(tiny(), n_ctx=2048, n_batch=1024)
    prompt, other = (llm.tokenize(text.encode()) for text in (rows(0, 50), "x" + rows(200, 240)))
    with pykvseq.attach(llm):
        suspended = llm.generate(prompt)
        next(suspended)
        llm.n_tokens = 10
        llm.eval(other)
        llm.eval(other[:1])
    with pykvseq.attach(llm) as cache:
        next(llm.generate(prompt))
        assert cache.restored_tokens == 10


def test_every_prompt_ends_in_one_record(tiny):
    llm = load(tiny(), logits_all=True)
    with pykvseq.attach(llm) as cache:
        llm(rows(0, 10), max_tokens=3)
        list(llm(rows(0, 20), max_tokens=3, stream=True))
        llm(rows(0, 3), max_tokens=1, echo=True, logprobs=1)
        counters = cache.counters
    assert counters["requests"] == 3
    assert counters == pytest.approx({name: stats()[name] for name in counters})
