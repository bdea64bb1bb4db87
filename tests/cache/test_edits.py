"""Deltas between near-duplicate prompts, and reuse after an edit, happen only for who asks, and strand nothing.

Their fidelity is for tests/fidelity/test_near_duplicates.py to say.
"""

import pytest
from llama_server import serving
from support.command import LOSSLESS, kvseq, report, restored, run
from support.edits import FIRST, LATER, LONGER, MAX_EVALUATED_AFTER_AN_EDIT, policy
from support.llama import load, sequence_buffer
from support.server import post
from support.store import coded_bytes, stats, stored_tokens
from support.texts import letters

import pykvseq

MONDAY = f"Monday{letters(600)}"
FRIDAY = f"Friday{letters(600)}"


def test_deltas_are_only_for_who_asks(small):
    def cost(prompt, *flags):
        before = coded_bytes()
        assert restored(small(), prompt, *flags) < 10
        return coded_bytes() - before

    whole = cost(MONDAY, "--deltas")
    assert cost(FRIDAY, "--deltas") < 0.8 * whole
    assert report("cache", "why", "-m", small(), "-p", FRIDAY)["differences"][0]["part"] == "deltas"
    assert cost(MONDAY) > 0.95 * whole
    assert cost(FRIDAY) > 0.95 * whole
    with serving(small(), "--kvseq-deltas") as server:
        assert post(server, "/completion", {"prompt": FRIDAY, "n_predict": 0})["timings"]["prompt_n"] == 1


@pytest.mark.usefixtures("no_raw_tier")
def test_without_deltas_a_near_duplicate_changes_no_bit_of_what_is_restored(small, small_profile):
    llm = load(small())

    def restored_state(*stored_prompts, deltas):
        pykvseq.Store().purge()
        for prompt in (*stored_prompts, FRIDAY):
            with pykvseq.attach(llm, deltas=deltas) as cache:
                next(llm.generate(list(prompt.encode())))  # with no opening, so that they share no prefix
        assert cache.restored_tokens == len(FRIDAY) - 1
        return sequence_buffer(llm)

    assert restored_state(MONDAY, FRIDAY, deltas=False) == restored_state(FRIDAY, deltas=False)
    assert restored_state(MONDAY, FRIDAY, deltas=True) != restored_state(FRIDAY, deltas=True)


def test_removing_or_evicting_a_delta_reference_strands_no_delta(model, text):
    reference, later, longer = (policy(opening, text(400)) for opening in (FIRST, LATER, LONGER))

    def is_stored(prompt):
        return pykvseq.Store().why(model, prompt, deltas=True)["reason"] == "hit"

    for prompt in (reference, later, longer):
        run(model, prompt, "--deltas")
    kvseq("cache", "remove", "-m", model, "-p", later, "--deltas")
    assert run(model, longer, "--deltas")["evaluated_tokens"] == 1  # so its reference is not the other delta

    # Under pressure, the delta goes before its reference.
    kvseq("warm", "-m", model, "-p", text(30, 5000), "--max-size", stats()["bytes"] - 100_000, "--deltas")
    assert report("cache", "verify")["repairs"] == []
    assert not is_stored(longer)
    assert run(model, reference, "--deltas")["evaluated_tokens"] == 1

    # Removing the reference takes the delta with it.
    run(model, longer, "--deltas")
    kvseq("cache", "remove", "-m", model, "-p", reference, "--deltas")
    assert report("cache", "verify")["repairs"] == []
    assert is_stored(text(30, 5000))
    assert stored_tokens() < 30 + 20  # that prompt, and at most the opening that the others shared


def test_reuse_is_only_for_who_asks(model, text):
    first, later, longer = (policy(opening, text(400)) for opening in (FIRST, LATER, LONGER))
    run(model, first)
    assert run(model, later, "--reuse-edits")["evaluated_tokens"] <= MAX_EVALUATED_AFTER_AN_EDIT
    # What was reused is approximate, so it was not stored as that prompt.
    assert report("cache", "why", "-m", model, "-p", later)["stored_tokens"] <= MAX_EVALUATED_AFTER_AN_EDIT
    assert restored(model, later, "--reuse-edits", "--namespace", "other") == 0

    run(model, first, *LOSSLESS, "--namespace", "exact")
    assert restored(model, later, "--reuse-edits", *LOSSLESS, "--namespace", "exact") < 20

    with serving(model, "-np", 1) as server:
        assert server.complete(longer, reuse_edits=True)["prompt_n"] <= MAX_EVALUATED_AFTER_AN_EDIT
        assert server.complete(longer, reuse_edits=True)["prompt_n"] == 1
        assert server.complete(longer)["prompt_n"] > 300


def test_a_long_edit_is_evaluated_and_what_follows_it_is_reused(model, text):
    run(model, policy(FIRST, text(400)))
    assert 60 < run(model, policy(text(60, 5000), text(400)), "--reuse-edits")["evaluated_tokens"] <= 60 + 40
