"""The patched server hits on the traffic that real clients send. tests/server/test_media.py has their images."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import serving, wait_until
from support.marks import in_full
from support.server import LOSSLESS_SERVER, message, post, render
from support.stock import rows
from support.store import stats, stored_tokens
from support.traffic import odd_answer, sliding, with_header, with_notes

import pykvseq

BUILDS = ["3fa9c1", "b07e22", "51d8f4", "e6c03a", "9a47bd", "0c1f68"]
FAMILIES = ["llama", "lfm2", *in_full("gemma3", "mamba")]
COUNTERS = ["requests", "hits", "misses", "prompt_tokens", "tokens_from_memory", "tokens_restored", "tokens_evaluated"]


def total(reply):
    return reply["cache_n"] + reply["prompt_n"]


def only(server, word):
    """Return a logit bias that makes an answer that word, over and over."""
    return [[token, 100] for token in server.tokenize(word)]


def log_probabilities(reply):
    return {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}


def predict(server, prompt, **fields):
    return post(server, "/completion", {"prompt": prompt, "n_predict": 1, "n_probs": 10, "temperature": 0} | fields)


def assert_same_prediction(reply, expected):
    ours, theirs = log_probabilities(reply), log_probabilities(expected)
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 8
    assert max(abs(ours[token] - theirs[token]) for token in shared) < 0.02


# ---- Approximate reuse ----


@pytest.mark.parametrize("instructions", [{}, *in_full({"instructions": ""})], ids=["instructions first", "rows first"])
def test_a_changing_header_reuses_the_chat_as_it_grows(model, instructions):
    with serving(model, "-np", 1) as server:
        previous = server.chat(with_header(BUILDS[0], 0, **instructions), reuse_edits=True)
        for n_turns in range(1, 5):  # with no pause
            reply = server.chat(with_header(BUILDS[n_turns], n_turns, **instructions), reuse_edits=True)
            assert reply["cache_n"] >= 0.9 * total(previous)
            previous = reply
    # The first request is stored, and one piece that has all the later turns.
    assert len(pykvseq.Store().list()["entries"]) == 2
    assert stored_tokens() < total(previous) + 32

    with serving(model, "-np", 1) as server:
        chat = with_header(BUILDS[5], 5, **instructions)
        assert server.chat(chat, reuse_edits=True)["cache_n"] >= 0.9 * total(previous)
        assert server.chat(chat)["cache_n"] < 32


def test_a_header_that_changes_once_is_reused_after_a_later_restart(tiny):
    with serving(tiny(), "-np", 1) as server:
        server.chat(with_header(BUILDS[0], 0))
    with serving(tiny(), "-np", 1, "--reuse-edits") as server:
        replies = [server.chat(with_header(BUILDS[1], n_turns)) for n_turns in (1, 2, 3)]
    assert replies[0]["cache_n"] > 0.7 * total(replies[0])
    with serving(tiny(), "-np", 1, "--reuse-edits") as server:
        assert server.chat(with_header(BUILDS[1], 4))["cache_n"] >= 0.9 * total(replies[-1])


def test_what_cache_reuse_shifted_is_reused_after_a_restart(tiny):
    whole, cut = rows(0, 120), rows(0, 1) + rows(20, 120)
    longer = cut + rows(500, 520)
    with serving(tiny(), "-np", 1, "--cache-reuse", 64) as server:
        server.complete(whole)
        before = server.complete(cut, reuse_edits=True)
        assert before["prompt_n"] == 1
        server.complete(longer, reuse_edits=True)
    with serving(tiny(), "-np", 1, "--cache-reuse", 64) as server:
        assert server.complete(cut, reuse_edits=True)["cache_n"] >= 0.97 * before["cache_n"]
        assert server.complete(longer, reuse_edits=True)["prompt_n"] <= 32
        assert server.complete(cut)["cache_n"] < 48


def test_retrieved_notes_are_reused_in_any_order(tiny):
    with serving(tiny(), "-np", 1) as server:
        server.chat(with_notes([1, 2]))
    with serving(tiny(), "-np", 1) as server:
        n_of_note = len(server.tokenize(rows(300, 310)))
        assert server.chat(with_notes([3, 1, 2]), reuse_edits=True)["prompt_n"] < n_of_note + 64
        assert server.chat(with_notes([2, 1]), reuse_edits=True)["prompt_n"] < 96
        assert server.chat(with_notes([1, 4, 2]), reuse_edits=True)["prompt_n"] < n_of_note + 96
    with serving(tiny(), "-np", 1) as server:
        assert server.chat(with_notes([4, 3]), reuse_edits=True)["prompt_n"] < 96  # Note 4 is known from a piece.
        miss = server.chat(with_notes([2, 1]))
        assert miss["cache_n"] < 48
    record = pykvseq.Store().log()["requests"][-1]
    assert record["reason"] == "differs"
    assert 0 < record["position"] < 48


def test_a_sliding_chat_is_reused_and_recalls_what_it_kept(model):
    def chat(first, last):
        messages = sliding(first, last, n_rows=6)
        messages[1 + 2 * (4 - first)] = message("user", "Remember this: the code of the cellar door is 48213.")
        return render(server, [*messages[:-1], message("user", "What is the code of the cellar door?")])

    cue = "The code of the cellar door is"
    with serving(model, "-np", 1) as server:
        server.complete(chat(0, 8) + cue)
        reply = server.complete(chat(1, 8) + cue, reuse_edits=True)
        assert reply["cache_n"] >= 0.8 * total(reply)
    with serving(model, "-np", 1) as server:
        reply = server.complete(chat(2, 8) + cue, 6, reuse_edits=True)
        assert reply["cache_n"] >= 0.8 * total(reply)
        assert reply["text"] == " 48213"
        assert server.complete(chat(2, 8) + cue)["cache_n"] < len(server.tokenize(rows(0, 20))) + 48


def test_salts_share_no_spans(tiny):
    with serving(tiny(), "-np", 1) as server:
        server.chat(with_notes([1, 2]), cache_salt="one")
    with serving(tiny(), "-np", 1) as server:
        assert server.chat(with_notes([2, 1]), cache_salt="two", reuse_edits=True)["cache_n"] == 0
        assert server.chat(with_notes([2, 1]), cache_salt="one", reuse_edits=True)["prompt_n"] < 96


# ---- The same text in other tokens ----


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_comes_back_as_text_matches_its_generated_tokens(tiny, family):
    opening = [message("system", rows(0, 30)), message("user", "How do I keep jam?")]
    question = message("user", "And for how long?")
    with serving(tiny(family), "-np", 1, *LOSSLESS_SERVER) as server:
        tokens, grammar = odd_answer(server.tokenize)
        first = server.chat(opening, len(tokens) + 1, grammar=grammar)
        chat = [*opening, message("assistant", first["text"]), question]
        n_new = len(server.tokenize(question["content"]))
        as_text = render(server, chat)
        start = render(server, opening)
        as_generated = server.tokenize(start) + tokens + server.tokenize(as_text.removeprefix(start + first["text"]))

        running = predict(server, as_text)
        assert running["timings"]["prompt_n"] <= n_new + 12
    pykvseq.Store().purge()
    with serving(tiny(family), "-np", 1, *LOSSLESS_SERVER) as server:
        server.chat(opening, len(tokens) + 1, grammar=grammar)

    with serving(tiny(family), "-np", 1, *LOSSLESS_SERVER) as server:
        assert server.chat(chat)["prompt_n"] <= n_new + 12
        restarted = predict(server, as_text)
        # It predicts what a server with no cache does from the generated tokens.
        expected = predict(server, as_generated, cache_prompt=False)
        assert_same_prediction(running, expected)
        assert_same_prediction(restarted, expected)

        as_given = predict(server, server.tokenize(as_text))
        assert as_given["timings"]["cache_n"] <= total(first)
        assert total(as_given["timings"]) == len(as_generated) - 1


def test_reuse_of_an_answer_ends_at_a_changed_word_or_at_a_control_token(tiny):
    with serving(tiny(), "-np", 1) as server:
        tokens, grammar = odd_answer(server.tokenize)
        opening = rows(0, 10) + "\n"
        first = server.complete(opening, len(tokens), grammar=grammar)
        changed = server.complete(opening + first["text"].replace("dark", "damp", 1))
        assert changed["cache_n"] == total(first) + 3 + len(server.tokenize(" need a cool"))

        # The model spells a control token out, and the client sends the real one.
        spelled = [token for piece in ("<|", "im_start", "|>", rows(10, 20)) for token in server.tokenize(piece)]
        server.complete([*server.tokenize(opening), *spelled])
        assert server.complete(f"{opening}<|im_start|>{rows(10, 20)}")["cache_n"] == total(first)


# ---- Requests that arrive together ----


@pytest.mark.parametrize("family", ["llama", "gemma3", *in_full("lfm2", "mamba")])
@pytest.mark.parametrize("layout", ["--no-kv-unified", "--kv-unified"])
def test_requests_that_arrive_together_prefill_their_prefix_once(tiny, family, layout):
    with serving(tiny(family), "-c", 12288, "-np", 3, layout, *LOSSLESS_SERVER) as server:
        system = message("system", rows(0, 200))
        prompts = [render(server, [system, message("user", word)]) for word in ("Why?", "Which jam?", "How many jars?")]
        replies = predict(server, prompts)
        assert sum(reply["timings"]["prompt_n"] for reply in replies) <= 1.2 * total(replies[0]["timings"])
        # One of them is given a copy, and predicts what a server with no cache does.
        assert_same_prediction(replies[2], predict(server, prompts[2], cache_prompt=False))


def test_a_request_copies_the_prompt_of_one_that_is_generating(tiny):
    shared = rows(0, 30)  # too short to be saved while its request runs
    with (
        serving(tiny(), "-c", 12288, "-np", 3) as server,
        server.stream(shared + "Why?", 3000, logit_bias=only(server, " jam")) as stream,
    ):
        next(iter(stream))
        assert server.complete(shared + "How many?")["prompt_n"] < 8


def test_requests_with_different_salts_share_no_prefill(tiny):
    with serving(tiny(), "-c", 12288, "-np", 3) as server, ThreadPoolExecutor() as pool:
        replies = pool.map(lambda salt: server.complete(rows(0, 200), cache_salt=salt), ["one", "two", "three"])
        assert [reply["cache_n"] for reply in replies] == [0, 0, 0]


# ---- A kill ----


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_survives_a_kill_during_its_answer(tiny, family):
    with serving(tiny(family), "-c", 65536, "-np", 1) as server:
        n_prompt = len(server.tokenize(rows(0, 200)))
        with server.stream(rows(0, 200), 60000, logit_bias=only(server, " jam")) as stream:
            next(iter(stream))
            wait_until(lambda: pykvseq.Store().why(tiny(family), rows(0, 200))["stored_tokens"] >= n_prompt / 2)
            assert stats()["requests"] == 0
            server.process.kill()
    with serving(tiny(family), "-c", 65536, "-np", 1) as server:
        assert server.complete(rows(0, 200))["cache_n"] >= n_prompt / 2


def test_a_prefill_is_saved_as_it_goes(model):
    body = {"prompt": rows(0, 500), "n_predict": 1, "stream": True, "return_progress": True}
    with (
        serving(model, "-c", 8192, "-np", 1, "-b", 256) as server,
        server.http.stream("POST", "/completion", json=body) as response,
    ):
        events = (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if "progress" in line)
        next(event for event in events if event["prompt_progress"]["processed"] >= 1024)
        wait_until(lambda: stored_tokens() >= 1024)
        assert stats()["requests"] == 0
        server.process.kill()
    with serving(model, "-c", 8192, "-np", 1) as server:
        assert server.complete(rows(0, 70))["cache_n"] >= 1024


@pytest.mark.full  # It needs a disk that can keep up.
def test_a_kill_in_a_fast_prefill_leaves_half_of_it(tiny):
    body = {"prompt": rows(0, 600), "n_predict": 1, "stream": True, "return_progress": True}
    with serving(tiny(), "-c", 16384) as server, server.http.stream("POST", "/completion", json=body) as response:
        next(line for line in response.iter_lines() if '"processed":6144' in line)
        server.process.kill()
    with serving(tiny(), "-c", 16384) as server:
        assert server.complete(rows(0, 600))["cache_n"] >= 6144 / 2


# ---- The record ----


def test_the_log_the_metrics_and_the_stats_agree(tiny):
    with serving(tiny(), "-np", 1, "--cache-ram", 0) as server:
        replies = [server.complete(rows(0, 40)), server.complete(rows(0, 50))]
        wait_until(lambda: stored_tokens() >= total(replies[1]))
        replies.append(server.complete(rows(0, 2) + rows(100, 140)))
        replies.append(server.complete(rows(0, 50)))
        replies.append(server.complete(rows(0, 50), cache_prompt=False))
        metrics = {name: server.metric(f"kvseq_{name}_total") for name in COUNTERS}
        wait_until(lambda: server.log.count(" from disk, ") == len(replies))
        lines = server.log

    assert metrics == {name: stats()[name] for name in COUNTERS}
    records = pykvseq.Store().log()["requests"]
    assert [record["reason"] for record in records] == ["empty", "hit", "differs", "hit", "not_cached"]
    for record, reply in zip(records, replies, strict=True):
        assert record["tokens_from_memory"] + record["tokens_restored"] == reply["cache_n"]
        assert record["tokens_evaluated"] == reply["prompt_n"]
        assert record["summary"] in lines
    assert records[3]["tokens_restored"] > 600
    assert "Shelf" not in json.dumps(records)
