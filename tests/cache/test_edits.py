"""Near-duplicate prompts: deltas, and reuse after an edit. Both must be asked for."""

import collections

import numpy as np
import pytest
from baseline import round_cache
from llama_server import serving
from support import (
    in_full,
    kl,
    kvseq,
    letters,
    load,
    log_probabilities,
    prefilled,
    report,
    run,
    sequence_buffer,
    set_sequence,
)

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


def test_levels_keep_their_promise_on_unseen_text_and_its_near_duplicate(profile, model, text):
    llm, writer = load(model, logits_all=True, flash_attn=True), load(model, flash_attn=True)

    def error_once_stored(prompts, tail, reference, **options):
        for tokens in prompts:
            with pykvseq.attach(writer, **options):
                writer.eval(tokens)
        with pykvseq.attach(llm, **options) as cache:
            next(llm.generate(tokens + tail[:1]))
            assert cache.restored_tokens == len(tokens)
        llm.n_tokens = len(tokens)
        pykvseq.Store().purge()
        return kl(reference, log_probabilities(llm, tail))

    errors = collections.defaultdict(list)
    for start in (0, 8000):
        body = llm.tokenize(text(660, start).encode())
        first, edited = (llm.tokenize(f"{name} is the user.\n".encode()) + body[:500] for name in ("Ann", "Bob"))
        tail = body[500:] + body[150:246]
        writer.reset()
        writer.eval(edited)
        exact = sequence_buffer(writer)
        set_sequence(llm, exact, edited)
        reference = log_probabilities(llm, tail)
        for baseline in ("q5_0", "q4_0"):
            set_sequence(llm, exact, edited)
            round_cache(llm, baseline)
            errors[baseline].append(kl(reference, log_probabilities(llm, tail)))
        errors["high"].append(error_once_stored([first, edited], tail, reference))
        assert errors["high"][-1] == error_once_stored([edited], tail, reference)  # the first changes nothing
        errors["compact"].append(error_once_stored([edited], tail, reference, level="compact"))
        errors["delta"].append(error_once_stored([first, edited], tail, reference, deltas=True))

    mean = {name: np.mean(values) for name, values in errors.items()}
    assert mean["high"] <= mean["q5_0"]
    assert max(mean["compact"], mean["delta"]) <= mean["q4_0"]


def test_deltas_are_only_for_who_asks(small):
    first, edited = (f"{day}{letters(600)}" for day in ("Monday", "Friday"))

    def cost(prompt, *flags):
        before = coded_bytes()
        assert run(small(), prompt, *flags)["cached_tokens"] < 10
        return coded_bytes() - before

    whole = cost(first, "--deltas")
    assert cost(edited, "--deltas") < 0.8 * whole
    assert report("cache", "why", "-m", small(), "-p", edited)["differences"][0]["part"] == "deltas"
    assert min(cost(first), cost(edited)) > 0.95 * whole
    with serving(small(), "--kvseq-deltas") as server:
        assert (
            server.http.post("/completion", json={"prompt": edited, "n_predict": 0}).json()["timings"]["prompt_n"] == 1
        )


@pytest.mark.full
@pytest.mark.parametrize("calibrated", [False, True], ids=["uncalibrated", "calibrated"])
def test_a_delta_is_small_and_nearly_as_faithful(request, model, prompt, text, calibrated):
    if calibrated:
        request.getfixturevalue("profile")
    llm = load(model, n_ctx=1280, logits_all=True)
    tail = llm.tokenize((text(80, 900) + text(80, 300)).encode())
    run(model, prompt(), "--deltas")
    first = coded_bytes()
    for opening in (LATER, LONGER):
        before = coded_bytes()
        run(model, prompt(opening), "--deltas")
        assert coded_bytes() - before < (0.35 if opening == LATER else 0.6) * first

    reference, errors = tail_after(llm, prompt(LONGER), tail), []
    run(model, prompt(LONGER))
    for deltas in (True, False):
        with pykvseq.attach(llm, deltas=deltas) as cache:
            errors.append(kl(reference, tail_after(llm, prompt(LONGER), tail)))
        assert cache.restored_tokens > 900
    assert errors[0] < 1.4 * errors[1]


def test_removing_or_evicting_a_base_strands_no_delta(model, prompt, text):
    for opening in (prompt(), prompt(LATER), prompt(LONGER)):
        run(model, opening, "--deltas")
    kvseq("cache", "remove", "-m", model, "-p", prompt(LATER), "--deltas")
    assert run(model, prompt(LONGER), "--deltas")["evaluated_tokens"] == 1  # its base is not the other delta

    kvseq("warm", "-m", model, "-p", text(100, 5000), "--max-size", stats()["bytes"] - 100_000, "--deltas")
    assert report("cache", "verify")["repairs"] == []
    assert run(model, prompt(), "--deltas")["evaluated_tokens"] == 1  # the delta gave way first

    run(model, prompt(LONGER), "--deltas")
    kvseq("cache", "remove", "-m", model, "-p", prompt(), "--deltas")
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
