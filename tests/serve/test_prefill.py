"""`kvseq serve` prefills long prompts in steps: requests share them, a kill keeps them, and replies count them."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import proxying, serving, wait_until
from support.command import LOSSLESS
from support.marks import case_in_full, in_full
from support.server import message, post
from support.stock import ROUNDING, ask, child_of, gap, prefill, require_flag, rows
from support.store import stored_tokens

import pykvseq

FLAGS = "-c", 16384, "-t", 1, *LOSSLESS
JAM = {"logit_bias": [[" jam", 100]]}
QUESTIONS = "Which shelf is fullest?", "How many jars are there?", "Is there any plum jam?"


def chat_about(system, question):
    return [message("system", system), message("user", question)]


def events_of(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: {"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ["-np", 3, "-kvu"]),
        ("lfm2", ["-np", 3]),
        case_in_full("llama", ["-np", 3]),
        case_in_full("gemma3", ["-np", 3]),
    ],
    ids=str,
)
def test_requests_that_arrive_together_prefill_their_shared_prefix_once(program, tiny, family, layout):
    def at_once(server, system, salts):
        before = server.metric("prompt_tokens_total")
        with ThreadPoolExecutor() as pool:
            replies = list(
                pool.map(
                    lambda question, salt: server.chat(chat_about(system, question), 4, cache_salt=salt, **JAM),
                    QUESTIONS,
                    salts,
                )
            )
        n_evaluated = sum(reply["prompt_n"] for reply in replies)
        # To empty a hybrid model's slot, the proxy has it evaluate a token.
        assert n_evaluated == pytest.approx(server.metric("prompt_tokens_total") - before, abs=6)
        return n_evaluated / (replies[0]["prompt_n"] + replies[0]["cache_n"])

    if family == "gemma3":
        require_flag(program, "--cache-idle-slots")  # Older builds may lose a window between two steps.
    with proxying(program, tiny(family), *FLAGS, *layout) as server:
        assert at_once(server, rows(0, 200), [None] * 3) <= 1.2
        assert at_once(server, rows(200, 230), "abc") > 2.9


def test_a_request_gets_the_prefix_of_one_that_is_generating(program, tiny):
    flags = *FLAGS[:4], "-np", 2, "-fa", "off"
    first, second = (f"{rows(0, 60)} {question}" for question in QUESTIONS[:2])
    (expected,) = prefill(program, tiny(), [second], *flags)
    with proxying(program, tiny(), *flags, *LOSSLESS) as server, server.stream(first, 7000, **JAM) as stream:
        next(stream)
        found = ask(server, second)
    assert found["prompt_n"] < 10
    assert gap(expected, found) <= ROUNDING


@pytest.mark.parametrize("family", ["llama", *in_full("lfm2")])
@pytest.mark.parametrize("moment", ["prefill", "answer"])
def test_a_kill_keeps_at_least_half_of_what_was_evaluated(program, tiny, family, moment):
    prompt = rows(0, 400 if moment == "prefill" else 100)
    body = {"prompt": prompt, "n_predict": 9000, "stream": True, "return_progress": True, "id_slot": 0} | JAM
    with proxying(program, tiny(family), *FLAGS) as server:
        child, _ = child_of(server)
        with server.http.stream("POST", "/completion", json=body) as response:
            for event in events_of(response):
                n_evaluated = event.get("prompt_progress", {}).get("processed", event["tokens_evaluated"])
                if n_evaluated >= 4000 or event["tokens_predicted"] >= 20:
                    break
            os.kill(child, signal.SIGSTOP)  # so that the request is still running, however slow the store is
            wait_until(lambda: pykvseq.Store().why(tiny(family), prompt)["stored_tokens"] >= n_evaluated / 2)
            server.process.kill()
    with proxying(program, tiny(family), *FLAGS) as server:
        assert ask(server, prompt)["cache_n"] >= n_evaluated / 2


def test_a_client_that_gives_up_during_the_prefill_loses_none_of_it(program, tiny):
    body = {"prompt": rows(0, 300), "n_predict": 1, "stream": True, "return_progress": True} | JAM
    with proxying(program, tiny(), *FLAGS) as server:
        with server.http.stream("POST", "/completion", json=body) as response:
            next(event for event in events_of(response) if event["prompt_progress"]["processed"] >= 2000)
        assert ask(server, body["prompt"])["cache_n"] >= 2000
        assert "Traceback" not in server.log


def counts_in(value):
    """Return the values of a reply that count a prompt's tokens."""
    names = "cache_n", "prompt_n", "cached_tokens", "prompt_tokens", "input_tokens", "cache_read_input_tokens"
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    return [pair for key, item in items for pair in ([(key, item)] if key in names else counts_in(item))]


def test_replies_count_the_steps_as_evaluated_as_the_bare_server_does(program, tiny):
    def counts(server):
        found = []
        for number, stream in enumerate([False, True] * 4):
            prompt = rows(0, 3) + f" Cellar {number}. " + rows(0, 20)
            chat = [message("user", prompt)]
            path, body = [
                ("/completion", {"prompt": prompt, "n_predict": 1}),
                (
                    "/v1/chat/completions",
                    {"messages": chat, "max_tokens": 1, "stream_options": {"include_usage": True}},
                ),
                ("/v1/responses", {"input": chat, "max_output_tokens": 1}),
                ("/v1/messages", {"messages": chat, "max_tokens": 1}),
            ][number // 2]
            body |= {"stream": stream, "temperature": 0}
            # The bare server closes a connection after a stream, and does not say so.
            response = server.http.post(path, json=body, headers={"Connection": "close"})
            found.append(counts_in(list(events_of(response)) if stream else response.json()))
        return found

    with serving(tiny(), "-np", 1, "-t", 1, program=program, kvseq=False) as server:
        expected = counts(server)
    with proxying(program, tiny(), "-np", 1, "-t", 1) as server:
        assert counts(server) == expected
        wait_until(lambda: stored_tokens() > 1000)
    assert dict(expected[1])["cache_n"] > 0


@pytest.mark.parametrize("path", ["/v1/chat/completions", *in_full("/completion", "/v1/completions")])
def test_a_stream_has_the_progress_of_the_whole_prompt(usual, tiny, path):
    body = {"prompt": rows(0, 200)} if "chat" not in path else {"messages": [message("user", rows(0, 200))]}
    body |= {"max_tokens": 2, "stream": True, "return_progress": True} | JAM
    with proxying(usual, tiny(), *FLAGS) as server:
        response = server.http.post(path, json=body, headers={"Origin": "http://app.test"})
        *events, last = events_of(response)
        progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        n_prompt = last["timings"]["prompt_n"]
        assert response.headers["Access-Control-Allow-Origin"] == "http://app.test"
        assert response.headers["Content-Type"] == "text/event-stream"
        assert events[0].keys() >= events[-1].keys() - {"system_fingerprint"}
        assert {(each["total"], each["cache"]) for each in progress} == {(n_prompt, 0)}
        processed = [each["processed"] for each in progress]
        assert processed == sorted(processed)
        assert {0, 1024, 2048, n_prompt} <= set(processed)

        # The stream has begun by the time that the server sees what is wrong with this request.
        refused = server.http.post(path, json=body | {"cache_salt": "a", "dry_sequence_breakers": []})
        assert "dry_sequence_breakers" in list(events_of(refused))[-1]["error"]["message"]


def test_a_stream_is_kept_alive_while_its_prompt_is_prefilled(usual, tiny):
    body = {"prompt": list(range(1000, 1500)), "n_predict": 1, "stream": True, "sse_ping_interval": 1} | JAM
    with proxying(usual, tiny(), *FLAGS) as server:
        post(server, "/completion", {"prompt": [7], "n_predict": 1, "cache_prompt": False} | JAM)
        child, _ = child_of(server)
        os.kill(child, signal.SIGSTOP)
        with server.http.stream("POST", "/completion", json=body, timeout=60) as response:
            lines = response.iter_lines()
            first_line = next(lines)
            os.kill(child, signal.SIGCONT)
            assert first_line == ":"
            assert any('"prompt_n":500' in line for line in lines)
