"""With `reuse_edits`, `kvseq serve` splices stored spans into a slot. No other request gets that KV."""

import itertools

import pytest
from llama_server import proxying
from support.marks import in_full
from support.server import message, post, render
from support.stock import ROUNDING, ask, gap, prefill, rows
from support.store import stored_tokens

FLAGS = "-t", 1, "-fa", "off"
APPROXIMATE = {"reuse_edits": True, "logit_bias": [[" jam", 100]]}
INSTRUCTIONS = "You keep the stock of a cellar. Answer in one line, and give the shelf's number with each count."


def n_prompt(reply):
    return reply["cache_n"] + reply["prompt_n"]


def turns(n_turns, rows_in_answer):
    """Return that many questions with their answers."""
    chat = []
    for turn in range(n_turns):
        first = 100 + turn * rows_in_answer
        chat += [
            message("user", f"What is in aisle {turn}?"),
            message("assistant", rows(first, first + rows_in_answer)),
        ]
    return chat


def with_header(turn):
    system = f"Build {turn * 2654435761 % 2**24:06x}\n{INSTRUCTIONS}\n{rows(0, 40)}"
    return [message("system", system), *turns(turn, 3), message("user", f"What is in aisle {turn}?")]


def share_reused_of_each_last_prompt(replies):
    return [reply["cache_n"] / n_prompt(last) for last, reply in itertools.pairwise(replies)]


@pytest.mark.parametrize("layout", [[], *in_full(["-np", 1], ["-np", 2])], ids=str)
def test_a_hash_that_changes_with_each_request(program, tiny, layout):
    with proxying(program, tiny(), *FLAGS, *layout) as server:
        replies = [server.chat(with_header(turn), **APPROXIMATE) for turn in range(4)]
    with proxying(program, tiny(), *FLAGS, *layout) as server:
        n_probed = server.metric("prompt_tokens_total")
        replies += [server.chat(with_header(turn), **APPROXIMATE) for turn in range(4, 6)]
        assert sum(reply["prompt_n"] for reply in replies[4:]) == server.metric("prompt_tokens_total") - n_probed
    assert min(share_reused_of_each_last_prompt(replies)) >= 0.9
    assert stored_tokens() < 1.2 * n_prompt(replies[-1])


def test_the_flag_serves_a_client_that_cannot_ask(program, tiny):
    def n_evaluated(server, turn):
        system, *chat = with_header(turn)
        before = server.metric("prompt_tokens_total")
        reply = server.http.post("/v1/messages", json={"system": system["content"], "messages": chat, "max_tokens": 1})
        if reply.status_code == 404:
            pytest.skip("this build has no Messages route")
        if "cache_read_input_tokens" not in reply.json()["usage"]:
            pytest.skip("this build's Messages route does not say whether it reused the proxy's steps")
        return server.metric("prompt_tokens_total") - before

    with proxying(program, tiny(), *FLAGS, "--reuse-edits") as server:
        first, *later = (n_evaluated(server, turn) for turn in range(3))
        assert max(later) < first / 4
        assert server.chat(with_header(2), reuse_edits=False)["cache_n"] < 20


@pytest.mark.parametrize("route", ["pinned", *in_full("unpinned")])
def test_a_request_that_did_not_ask_gets_exact_kv(program, tiny, tmp_path, route):
    original = f"{rows(0, 4)}\n{rows(10, 40)}"
    edited = f"{rows(0, 4)}\n{rows(200, 203)}\n{rows(10, 40)}"
    (expected,) = prefill(program, tiny(), [edited], *FLAGS)

    def exact(server):
        if route == "unpinned":  # The server chooses the slots for several prompts.
            found, _ = post(server, "/completion", {"prompt": [edited, "Hi"], "n_predict": 1} | APPROXIMATE)
            assert found["timings"]["prompt_n"] > 400
        return ask(server, edited)

    flags = *FLAGS, "-np", 2, "--slot-save-path", tmp_path
    for is_restarted in (False, True):
        store = "--dir", tmp_path / str(is_restarted)
        with proxying(program, tiny(), *flags, *store) as server:
            ask(server, original)
            approximate = ask(server, edited, reuse_edits=True, id_slot=0)
            assert approximate["prompt_n"] < 100
            assert gap(expected, approximate) > ROUNDING
            assert server.http.post("/slots/0?action=save", json={"filename": "slot"}).status_code == 403
            if not is_restarted:
                assert gap(expected, exact(server)) <= ROUNDING
    with proxying(program, tiny(), *flags, *store) as server:
        assert gap(expected, exact(server)) <= ROUNDING


def test_a_restart_after_cache_reuse(usual, tiny):
    flags = *FLAGS, "--cache-reuse", 64
    cut = f"{rows(0, 1)}\n{rows(20, 120)}"
    with proxying(usual, tiny(), *flags, "-np", 1) as server:
        ask(server, rows(0, 120))
        before = ask(server, cut)
        assert before["prompt_n"] == 1
    with proxying(usual, tiny(), *flags) as server:
        assert ask(server, cut, reuse_edits=True)["cache_n"] > 0.95 * before["cache_n"]
        assert ask(server, cut)["cache_n"] < 30


@pytest.mark.full
def test_retrieved_notes_in_another_order(usual, tiny):
    def chat(*firsts):
        system = "\n\n".join(rows(first, first + 10) for first in firsts)
        return [message("system", system), *turns(6, 10), message("user", "Which shelf is fullest?")]

    with proxying(usual, tiny(), *FLAGS) as server:
        server.chat(chat(300, 400), **APPROXIMATE)
        with_a_third = server.chat(chat(500, 300, 400), **APPROXIMATE)
        swapped = server.chat(chat(400, 300), **APPROXIMATE)
        exact = server.chat(chat(400, 300))
        assert "it differs from the stored prompts, after" in server.log
    assert with_a_third["cache_n"] > 0.8 * n_prompt(with_a_third)
    assert swapped["cache_n"] > 0.9 * n_prompt(swapped)
    assert exact["cache_n"] < 20


@pytest.mark.parametrize("weights", ["tiny", *in_full("real")])
def test_the_oldest_messages_are_dropped(usual, tiny, model, weights):
    history = turns(8, 10)
    history[12] = message("user", "Remember that the door code is 7391. What is in aisle 6?")
    fields = {"reuse_edits": True, "grammar": 'root ::= "The door code is " [0-9]{4}'}
    path = model if weights == "real" else tiny()

    def chat(n_dropped):
        return [message("system", rows(0, 20)), *history[2 * n_dropped :], message("user", "What is the door code?")]

    with proxying(usual, path) as server:
        replies = [server.chat(chat(n_dropped), 12, **fields) for n_dropped in (0, 1)]
    with proxying(usual, path) as server:
        replies.append(server.chat(chat(2), 12, **fields))
        if weights == "tiny":
            n_system = len(server.tokenize(render(server, chat(2)[:1])))
            assert server.chat(chat(2))["cache_n"] < n_system + 20
    assert min(reply["cache_n"] / n_prompt(reply) for reply in replies[1:]) >= 0.8
    assert weights == "tiny" or ["7391" in reply["text"] for reply in replies] == [True] * 3


@pytest.mark.full
def test_a_chat_that_slides_on_and_on_is_refreshed(usual, tiny):
    history = turns(40, 10)
    with proxying(usual, tiny(), *FLAGS) as server:
        for first in range(0, 70, 2):
            chat = [message("system", rows(0, 5)), *history[first : first + 7]]
            if "due to be refreshed" in server.log:
                break
            found = ask(server, render(server, chat), reuse_edits=True)
            last = render(server, chat)
            server.metric("kvseq_requests_total")  # which waits for the log
        assert first < 68
        assert gap(ask(server, last, cache_prompt=False), found) <= ROUNDING
