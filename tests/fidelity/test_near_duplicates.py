"""Through the cache, on text that calibration never saw, levels keep their promises, and so do near-duplicates."""

import collections
import statistics

import pytest
from quantized_cache import round_cache
from support.command import run
from support.edits import FIRST, LATER, LONGER, MAX_EVALUATED_AFTER_AN_EDIT, policy
from support.fidelity import kl, log_probabilities
from support.llama import load, prefilled, sequence_buffer, set_sequence
from support.marks import in_full
from support.store import coded_bytes, install_profile

import pykvseq


def errors_on_one_text(judge, writer, body):
    """Return the KL of each way to keep a prompt of the body's first 500 tokens.

    `writer` prefills and stores, and `judge`, which keeps all logits, restores.
    """
    near_duplicate = writer.tokenize(b"Ann is the user.\n") + body[:500]
    prompt = writer.tokenize(b"Bob is the user.\n") + body[:500]
    tail = body[500:] + body[150:246]  # what comes next, and a quotation that only an intact cache can predict

    def store(tokens, **options):
        with pykvseq.attach(writer, **options):
            writer.eval(tokens)

    def kl_after_a_restore(**options):
        with pykvseq.attach(judge, **options) as cache:
            next(judge.generate(prompt + tail[:1]))
            assert cache.restored_tokens == len(prompt)
        judge.n_tokens = len(prompt)
        pykvseq.Store().purge()
        return kl(reference, log_probabilities(judge, tail))

    store(prompt, level="high")
    exact = sequence_buffer(writer)
    set_sequence(judge, exact, prompt)
    reference = log_probabilities(judge, tail)
    errors = {"high": kl_after_a_restore(level="high")}

    store(prompt, level="compact")
    errors["compact"] = kl_after_a_restore(level="compact")

    store(near_duplicate, deltas=True)
    store(prompt, deltas=True)
    errors["delta"] = kl_after_a_restore(deltas=True)

    for cache_type in ("q5_0", "q4_0"):
        set_sequence(judge, exact, prompt)
        round_cache(judge, cache_type)
        errors[cache_type] = kl(reference, log_probabilities(judge, tail))
    return errors


@pytest.mark.parametrize("codec", ["uncalibrated", *in_full("calibrated")])
@pytest.mark.usefixtures("no_raw_tier")
def test_levels_keep_their_promise_on_unseen_text_and_its_near_duplicate(request, model, text, codec):
    if codec == "calibrated":
        request.getfixturevalue("profile")
    judge = load(model, logits_all=True, flash_attn=True)
    writer = load(model, flash_attn=True)
    errors = collections.defaultdict(list)
    for start in (0, 8000):  # two texts, since a baseline's KL on one depends on the luck of its rounding
        body = writer.tokenize(text(660, start).encode())
        for name, error in errors_on_one_text(judge, writer, body).items():
            errors[name].append(error)

    mean = {name: statistics.mean(values) for name, values in errors.items()}
    assert 0 < mean["high"] <= mean["q5_0"]
    assert mean["compact"] <= mean["q4_0"]
    assert mean["delta"] <= mean["q4_0"]


def tail_of(llm, text):
    """Return the tokens that follow text(900), and a quotation from it."""
    return llm.tokenize((text(80, 900) + text(80, 300)).encode())


def log_probabilities_after(llm, prompt, tail):
    next(llm.generate(llm.tokenize(prompt.encode())))
    return log_probabilities(llm, tail)


@pytest.mark.full
@pytest.mark.usefixtures("no_raw_tier")
@pytest.mark.parametrize("calibrated", [False, True], ids=["uncalibrated", "calibrated"])
def test_a_delta_is_small_and_nearly_as_faithful(calibration, model, text, store, calibrated):
    if calibrated:
        install_profile(calibration["profile"], store)
    first, later, longer = (policy(opening, text(900)) for opening in (FIRST, LATER, LONGER))

    def cost(prompt):
        before = coded_bytes()
        run(model, prompt, "--deltas")
        return coded_bytes() - before

    whole = cost(first)
    assert cost(later) < 0.35 * whole
    assert cost(longer) < 0.6 * whole

    llm = load(model, n_ctx=1280, logits_all=True)
    tail = tail_of(llm, text)
    reference = log_probabilities_after(llm, longer, tail)
    run(model, longer)

    def kl_after_a_restore(deltas):
        with pykvseq.attach(llm, deltas=deltas) as cache:
            error = kl(reference, log_probabilities_after(llm, longer, tail))
        assert cache.restored_tokens > 900
        return error

    assert kl_after_a_restore(deltas=True) < 1.4 * kl_after_a_restore(deltas=False)


@pytest.mark.parametrize("opening", [LATER, LONGER])
def test_reuse_keeps_the_fidelity_of_high(profile, model, text, opening):
    edited = policy(opening, text(900))
    llm = load(model, n_ctx=1280, logits_all=True)
    tail = tail_of(llm, text)
    reference = log_probabilities_after(llm, edited, tail)
    run(model, policy(FIRST, text(900)))
    with pykvseq.attach(llm, reuse_edits=True):
        llm.evaluated.clear()
        assert kl(reference, log_probabilities_after(llm, edited, tail)) < 0.008
        assert sum(llm.evaluated) - len(tail) <= MAX_EVALUATED_AFTER_AN_EDIT

    # Once the cache is closed, nothing approximate is left in the context. The prompt's start is enough to show it.
    opening_of_edited = llm.tokenize(edited.encode())[:200]
    assert prefilled(llm, opening_of_edited) >= len(opening_of_edited) - MAX_EVALUATED_AFTER_AN_EDIT


def test_a_chat_that_is_reused_from_pieces_stays_close_to_a_prefill(model, text):
    def prompt(n_turns):
        return policy(
            f"Build {'7f3' * n_turns}", text(200) + "".join(text(70, 1000 * i) for i in range(1, n_turns + 1))
        )

    llm = load(model, logits_all=True)
    tail = llm.tokenize((text(40, 3070) + text(60, 2000)).encode())  # the next tokens, and a quotation from a piece
    reference = log_probabilities_after(llm, prompt(3), tail)
    for n_turns in range(3):
        with pykvseq.attach(llm, reuse_edits=True):
            llm(prompt(n_turns), max_tokens=1)
    with pykvseq.attach(llm, reuse_edits=True) as cache:
        result = log_probabilities_after(llm, prompt(3), tail)
    assert cache.last_request["tokens_approximate"] > 300
    assert kl(reference, result) < 0.02
