"""Near-duplicate prompts: deltas, which always apply, and reuse after an edit, which must be asked for."""

import pytest
from llama_server import serving
from support import in_full, kl, kvseq, load, log_probabilities, prefilled, report, run

import pykvseq


@pytest.fixture
def prompt(text):
    def make(opening="The current time is 2024-05-15 15:00:00 EST."):
        return f"# Policy\n\n{opening}\n\n{text(900)}"

    return make


LATER, LONGER = "The current time is 2025-11-03 09:41:27 EST.", "The current time is 9:41 on 3 November 2025, a Monday."


def stats():
    return pykvseq.Store().stats()


def coded_bytes():
    return stats()["raw_bytes"] - stats()["bytes_saved_by_sharing"] - stats()["bytes_saved_by_coding"]


def tail_after(llm, prompt, tail):
    next(llm.generate(llm.tokenize(prompt.encode())))
    return log_probabilities(llm, tail)


@pytest.mark.full
@pytest.mark.parametrize("calibrated", [False, True], ids=["uncalibrated", "calibrated"])
def test_a_delta_changes_bytes_and_not_fidelity(request, model, prompt, text, calibrated):
    if calibrated:
        request.getfixturevalue("profile")
    llm = load(model, n_ctx=1280, logits_all=True)
    tail = llm.tokenize((text(80, 900) + text(80, 300)).encode())
    run(model, prompt())
    first = coded_bytes()
    for opening in (LATER, LONGER):
        before = coded_bytes()
        run(model, prompt(opening))
        assert coded_bytes() - before < (0.35 if opening == LATER else 0.6) * first

    reference, errors = tail_after(llm, prompt(LONGER), tail), []
    run(model, prompt(LONGER), "--namespace", "alone")
    for namespace in (None, "alone"):
        with pykvseq.attach(llm, namespace=namespace) as cache:
            errors.append(kl(reference, tail_after(llm, prompt(LONGER), tail)))
        assert cache.restored_tokens > 900
    assert errors[0] < 1.4 * errors[1]


def test_removing_or_evicting_a_base_strands_no_delta(model, prompt, text):
    for opening in (prompt(), prompt(LATER), prompt(LONGER)):
        run(model, opening)
    kvseq("cache", "remove", "-m", model, "-p", prompt(LATER))
    assert run(model, prompt(LONGER))["evaluated_tokens"] == 1  # its base is not the other delta

    run(model, text(100, 5000), "--max-size", stats()["bytes"] - 100_000)
    assert report("cache", "verify")["repairs"] == []
    assert run(model, prompt())["evaluated_tokens"] == 1  # the delta gave way first

    run(model, prompt(LONGER))
    kvseq("cache", "remove", "-m", model, "-p", prompt())
    assert report("cache", "verify")["repairs"] == []
    assert stats()["tokens"] < 150


@pytest.mark.parametrize("opening", [*in_full(LATER), LONGER])
def test_reuse_keeps_the_fidelity_of_high(profile, model, prompt, text, opening):
    llm = load(model, n_ctx=1280, logits_all=True)
    tail = llm.tokenize((text(80, 900) + text(80, 300)).encode())
    reference = tail_after(llm, prompt(opening), tail)
    run(model, prompt())
    with pykvseq.attach(llm, reuse_edits=True):
        llm.evaluated.clear()
        assert kl(reference, tail_after(llm, prompt(opening), tail)) < 0.008
        assert sum(llm.evaluated) - len(tail) < 92
    assert prefilled(llm, prompt(opening)) > 800  # once the cache is closed, nothing approximate is left


def test_reuse_is_only_for_who_asks(model, prompt):
    run(model, prompt())
    run(model, prompt(), "--level", "lossless", "--namespace", "exact")
    assert run(model, prompt(LATER), "--reuse-edits")["evaluated_tokens"] < 92
    assert report("cache", "why", "-m", model, "-p", prompt(LATER))["stored_tokens"] < 92
    assert run(model, prompt(LATER), "--reuse-edits", "--namespace", "other")["cached_tokens"] == 0
    assert (
        run(model, prompt(LATER), "--reuse-edits", "--namespace", "exact", "--level", "lossless")["cached_tokens"] < 20
    )

    with serving(model, "-np", 1) as server:
        assert server.complete(prompt(LONGER), reuse_edits=True)["prompt_n"] < 92
        assert server.complete(prompt(LONGER), reuse_edits=True)["prompt_n"] == 1
        assert server.complete(prompt(LONGER))["prompt_n"] > 800


def test_a_long_edit_is_prefilled(model, prompt, text):
    run(model, prompt())
    assert run(model, prompt(text(60, 5000)), "--reuse-edits")["cached_tokens"] < 20
