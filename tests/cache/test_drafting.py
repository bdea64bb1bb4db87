"""Speculative decoding: the trie drafts what it has seen before, and a draft model's KV is cached as well."""

import pytest
from llama_server import serving, wait_until
from support.command import LOSSLESS, restored, run
from support.llama import load
from support.server import LOSSLESS_SERVER
from support.store import stored_tokens
from support.texts import letters

import pykvseq
from pykvseq._native import ffi, lib

STORY = "Here is a story about a lighthouse keeper and a storm.\n\n"
TRIE = "--spec-type", "kvseq-trie"

# A batch of draft tokens rounds differently from single tokens, so two answers may part after a while.
SAME_CHARACTERS = 30


def test_the_command_drafts_from_the_trie_and_from_a_model(model, requantized):
    first = run(model, STORY, *TRIE, *LOSSLESS, n=40)
    assert first["accepted_tokens"] == 0

    again = run(model, STORY, *TRIE, *LOSSLESS, n=40)
    assert again["accepted_tokens"] >= 8
    assert again["text"][:SAME_CHARACTERS] == first["text"][:SAME_CHARACTERS]

    drafted = run(model, STORY, "-md", requantized, *LOSSLESS, n=40)
    assert drafted["accepted_tokens"] > 0
    assert drafted["text"][:SAME_CHARACTERS] == first["text"][:SAME_CHARACTERS]
    assert run(requantized, STORY)["evaluated_tokens"] == 1  # the draft model's KV was stored too


def test_python_drafts_from_the_trie(model):
    expected = run(model, STORY, *LOSSLESS, n=40)["text"]
    llm = load(model, draft_model=pykvseq.TrieDraftModel(), logits_all=True)
    with pykvseq.attach(llm, level="lossless"):
        answer = llm(STORY, max_tokens=40, temperature=0)["choices"][0]["text"]
    assert answer[:SAME_CHARACTERS] == expected[:SAME_CHARACTERS]
    assert max(llm.evaluated[1:]) > 4  # the batches after the prompt's hold draft tokens
    with pytest.raises(pykvseq.ArgumentError, match="logits_all"):
        pykvseq.attach(load(model, draft_model=pykvseq.TrieDraftModel()))


def test_a_draft_never_has_more_tokens_than_were_asked_for(small):
    llm = load(small())
    tokens = llm.tokenize(letters(200).encode())
    untouched = [-1] * 16
    with pykvseq.attach(llm) as cache:
        next(llm.generate(tokens))
        cache.flush()

        def draft(n_known, max_tokens):
            buffer = ffi.new("int32_t[]", untouched)
            n_written = lib.kvseq_draft(cache._session._handle, 0, tokens, n_known, buffer, max_tokens)
            assert list(buffer)[n_written:] == untouched[n_written:]
            return list(buffer)[:n_written]

        wait_until(lambda: draft(50, 8))  # the trie is read in the background
        assert draft(50, 2) == tokens[50:52]
        assert draft(40, 1) == tokens[40:41]
        assert draft(40, 0) == []
        assert draft(30, 3) == tokens[30:33]


def test_the_trie_drafts_an_answer_seen_before_in_its_namespace_alone(model):
    with serving(model, *TRIE, *LOSSLESS_SERVER) as server:
        first = server.complete(STORY, 40, cache_salt="a")
    with serving(model, *TRIE, *LOSSLESS_SERVER) as server:
        other = server.complete(STORY, 40, cache_salt="b")
        again = server.complete(STORY, 40, cache_salt="a")
    assert first.get("draft_n", 0) == other.get("draft_n", 0) == 0
    assert again["draft_n_accepted"] >= 8
    assert again["text"][:SAME_CHARACTERS] == first["text"][:SAME_CHARACTERS]


def test_the_server_drafts_across_a_context_shift(tiny, text):
    lengths = list(range(56, 66))  # after 200 tokens, these reach and pass the context's end
    with serving(tiny(), "-c", 256, "-np", 1, "--context-shift", *TRIE) as server:
        outcomes = [server.complete(text(200), length, ignore_eos=True) for length in lengths]
    assert [outcome["predicted_n"] for outcome in outcomes] == lengths
    assert outcomes[-1]["draft_n_accepted"] > 0


@pytest.mark.full
def test_a_draft_model_is_restored_too(model, requantized, text):
    def ask(server):
        outcome = server.complete(text(400), 24)
        return {key: outcome[key] for key in ("prompt_n", "draft_n_accepted", "text")}

    flags = "-np", 1, "-md", requantized, "--spec-type", "draft-simple", *LOSSLESS_SERVER
    run(model, text(400), *LOSSLESS)
    with serving(model, *flags) as server:
        assert ask(server)["prompt_n"] == 1  # the target is restored, and the draft model prefills
        from_memory = ask(server)
    assert from_memory["draft_n_accepted"] > 5
    assert restored(requantized, text(400), *LOSSLESS) == 399

    n_stored = stored_tokens()
    with serving(model, *flags) as server:
        assert ask(server) == from_memory
        ask(server)
    assert stored_tokens() == n_stored


@pytest.mark.full
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_drafter_that_reads_the_target_is_restored_too(tiny, text, kind):
    flags = ["-np", 1, "-c", 1024, "--spec-type", f"draft-{kind}", *LOSSLESS_SERVER]
    if kind == "eagle3":
        model = tiny("llama")
        flags += ["-md", tiny("eagle3")]
    else:
        model = tiny("mtp")

    with serving(model, *flags) as server:
        server.complete(text(300), 16)
        expected = server.complete(text(300), 16)
    assert len(pykvseq.Store().list()["entries"]) == 2
    with serving(model, *flags) as server:
        again = server.complete(text(300), 16)
        assert "Drafts may degrade" not in server.log
    assert again["prompt_n"] == 1
    assert again["text"] == expected["text"]
    assert again["draft_n"] == expected["draft_n"] > 0
