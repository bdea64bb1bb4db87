"""The same seeded random traffic goes to llama-server with and without --kvseq.

A logit bias makes each answer one word, repeated, so that rounding cannot lead the two servers to different texts.
The probabilities that they report are those before the bias.
"""

import json
import math
import random
from dataclasses import dataclass

import pytest
from llama_server import serving, wait_until
from support import in_full

import pykvseq

FAMILIES = ["llama", "lfm2", "gemma3"]  # plain, hybrid, sliding window
CONTEXT = 768  # of a slot
UBATCH = 128  # small enough that a window's cells are overwritten within that context
LAYOUTS = [("-np", 3), ("-np", 3, "-kvu"), ("-np", 1), ("-np", 2, "--cache-ram", 0)]
WORDS = ["shelf", "holds", "jars", "of", "plum", "jam", "and", "the", "red", "box", "has", "ten", "green", "apples"]
ACTIONS = ["new", "turn", "turn", "retry", "fork", "edit", "edit", "tool loop", "cancel", "shift"]
ROUNDING = 0.005  # in a log probability


@dataclass
class Request:
    action: str
    messages: list
    word: str
    n_predict: int


@dataclass
class Reply:
    slot: int
    n_reused: int
    n_predicted: int
    logprobs: list  # for each token of the answer, those of the likeliest tokens by their id


@dataclass
class Exchange:
    action: str
    prompt: list
    plain: Reply
    cached: Reply


@dataclass
class Life:
    """What one process with the cache did, beside one without it."""

    exchanges: list
    n_restored: int
    log: str


def message(role, content):
    return {"role": role, "content": content}


def length(messages):
    """Return the tokens in their prompt: a word is one, and the template adds the rest."""
    return sum(len(each["content"].split()) + 5 + (each["role"] == "assistant") for each in messages) + 4


class Traffic:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.system_prompts = [self.words(30), self.words(150)]
        self.chats = []

    def words(self, *counts):
        return "".join(f" {word}" for word in self.dice.choices(WORDS, k=self.dice.choice(counts)))

    def request(self, action, chat, n_predict=None):
        """Ask for the chat's next message, and add that to it."""
        request = Request(action, list(chat), self.dice.choice(WORDS), n_predict or self.dice.choice([2, 4, 12]))
        chat.append(message("assistant", f" {request.word}" * request.n_predict))
        return request

    def requests(self, action):
        if action == "new":
            self.chats.append([message("system", self.dice.choice(self.system_prompts))])
        chat = self.chats[-1] if action == "new" or self.dice.random() < 0.6 else self.dice.choice(self.chats)
        while length(chat) > CONTEXT - 400:  # leave room for the longest tool loop
            del chat[-2:]
        earlier = self.dice.choice(range(1, len(chat), 2) or [1])  # a message of the user's or a tool's

        if action == "retry":
            chat.pop()
        elif action == "fork":
            chat = [*chat[:earlier], message("user", self.words(5, 30))]
            self.chats.append(chat)
        elif action == "edit":
            del chat[self.dice.choice([earlier + 1, -1]) :]
            words = chat[-1]["content"].split()
            kept = words[: self.dice.choice([0, len(words) // 2, len(words) - 1])]
            chat[-1] = message(chat[-1]["role"], "".join(f" {word}" for word in kept) + self.words(3))
        elif action == "shift":  # the answer outgrows the context
            return [self.request(action, [*chat, message("user", self.words(CONTEXT - length(chat) - 6))], 12)]
        else:
            chat.append(message("user", self.words(5, 30, 160)))
        requests = [self.request(action, chat)]

        if action == "tool loop":
            first_call = len(chat) - 1
            for _ in range(3):
                chat.append(message("tool", self.words(10, 40)))
                requests.append(self.request(action, chat))
            for i in range(first_call, len(chat), 2):  # as a template drops their reasoning
                chat[i] = message("assistant", self.words(2))
        return requests

    def life(self):
        """Return the requests to one process: those sent in turn, and those then sent at once."""
        actions = ["retry" if self.chats else "new", *self.dice.sample(ACTIONS, len(ACTIONS))]
        in_turn = [request for action in actions for request in self.requests(action)]
        earlier = self.dice.sample([request for request in in_turn if request.action != "shift"], 3)
        return in_turn, [Request("at once", request.messages, WORDS[0], 4) for request in earlier]


def sampling(server, request):
    [token] = server.tokenize(f" {request.word}")
    return {"temperature": 0, "logit_bias": [[token, 100]], "n_predict": request.n_predict, "n_probs": 20}


def post(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def prompt_of(server, request):
    return server.tokenize(post(server, "/apply-template", {"messages": request.messages})["prompt"])


def reply_of(result):
    logprobs = [
        {each["id"]: each["logprob"] for each in token["top_logprobs"]}
        for token in result.get("completion_probabilities", [])
    ]
    return Reply(result["id_slot"], result["timings"]["cache_n"], result["tokens_predicted"], logprobs)


def ask(server, request, **fields):
    body = sampling(server, request) | {"messages": request.messages, "verbose": True} | fields
    return reply_of(post(server, "/v1/chat/completions", body)["__verbose"])


def ask_at_once(server, requests):
    body = sampling(server, requests[0]) | {"prompt": [prompt_of(server, request) for request in requests]}
    return [reply_of(result) for result in post(server, "/completion", body)]


def cancel(server, request):
    """Hang up on an endless answer, once it has begun."""
    before = server.metric("tokens_predicted_total")
    body = sampling(server, request) | {"messages": request.messages, "n_predict": -1, "n_probs": 0}
    body |= {"stream": True, "timings_per_token": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        event = json.loads(next(line for line in response.iter_lines() if '"timings"' in line).removeprefix("data:"))
    wait_until(lambda: server.metric("requests_processing") == 0)
    return Reply(-1, event["timings"]["cache_n"], int(server.metric("tokens_predicted_total") - before), [])


def difference(plain, cached):
    """Return the largest gap in the log probabilities of each position's ten likeliest tokens."""
    gaps = (
        abs(expected[token] - found.get(token, -math.inf))
        for expected, found in zip(plain.logprobs, cached.logprobs, strict=True)
        for token in list(expected)[:10]
    )
    return max(gaps, default=0)


def live(model, flags, folder, in_turn, at_once):
    with serving(model, *flags, "--kvseq-level", "lossless", "--kvseq-dir", folder) as server:
        cached = [(cancel if request.action == "cancel" else ask)(server, request) for request in in_turn]
        cached += ask_at_once(server, at_once)
        n_restored, log = server.metric("kvseq_tokens_restored_total"), server.log
    with serving(model, *flags, kvseq=False) as server:
        # Where a cancel lands is up to the clock, so this server is told to stop where the other one did.
        plain = [
            ask(server, request, n_predict=other.n_predicted, n_probs=20 if other.logprobs else 0)
            for request, other in zip(in_turn, cached, strict=False)
        ]
        plain += ask_at_once(server, at_once)
        exchanges = []
        for request, expected, found in zip(in_turn + at_once, plain, cached, strict=True):
            # When a prompt ends one token before a checkpoint, llama.cpp resumes with the window's first cell
            # missing. So where the two disagree, a prefill of the whole prompt is the referee.
            if difference(expected, found) > ROUNDING:
                expected = ask(server, request, cache_prompt=False)
            exchanges.append(Exchange(request.action, prompt_of(server, request), expected, found))
    return Life(exchanges, n_restored, log)


def follows_a_restore(exchange, earlier):
    """Whether the plain server resumed among tokens that it had prefilled, and that the other one had restored."""
    n_reused = exchange.plain.n_reused
    return any(
        other.cached.n_reused > other.plain.n_reused
        and other.cached.n_reused >= n_reused
        and other.prompt[:n_reused] == exchange.prompt[:n_reused]
        for other in earlier
    )


@pytest.mark.parametrize("seed", [0, *in_full(*range(1, 8))])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_traffic(tiny, store, family, seed):
    layout = LAYOUTS[seed % len(LAYOUTS)]
    flags = [*layout, "-t", 1, "-ub", UBATCH, "--context-shift", "--keep", 24]
    flags += ["--override-kv", f"{family}.context_length=int:{CONTEXT}"]
    can_shift = family != "gemma3" or seed >= len(LAYOUTS)  # llama.cpp shifts a window only with --swa-full
    flags += ["--swa-full"] if family == "gemma3" and can_shift else []
    traffic = Traffic(seed)
    lives = [live(tiny(family), flags, store, *traffic.life()) for _ in range(2)]

    for life in lives:
        for i, exchange in enumerate(life.exchanges):
            where = f"request {i}, {exchange.action}"
            assert exchange.cached.logprobs or exchange.action == "cancel", where
            assert difference(exchange.plain, exchange.cached) <= ROUNDING, where
            # The one exception is a known shortfall, which the last test holds to the full measure.
            if family == "llama" or not follows_a_restore(exchange, life.exchanges[:i]):
                assert exchange.cached.n_reused >= exchange.plain.n_reused, where
            assert sum(each.cached.n_reused - each.plain.n_reused for each in life.exchanges[: i + 1]) >= 0, where

    exchanges = [exchange for life in lives for exchange in life.exchanges]
    assert {exchange.action for exchange in exchanges} == {*ACTIONS, "at once"}
    assert len({exchange.plain.slot for exchange in exchanges}) == layout[1]
    assert any("cancel task" in life.log for life in lives)
    assert all(("slot context shift" in life.log) == can_shift for life in lives)
    assert lives[1].n_restored > 0
    assert any(exchange.cached.n_reused > exchange.plain.n_reused for exchange in lives[1].exchanges)


def test_a_batch_that_wraps_around_the_windows_cache_still_sees_the_restored_window(tiny):
    """The window is restored behind another slot's cells, which are then freed, so the batch starts before it."""
    traffic = Traffic(0)
    chat, other = [message("user", traffic.words(100))], [message("user", traffic.words(20))]
    with serving(tiny("gemma3"), "-t", 1, "-np", 2, "-kvu", "-ub", UBATCH, "--kvseq-level", "lossless") as server:
        ask(server, traffic.request("new", chat), id_slot=0)
        ask(server, traffic.request("new", other), id_slot=0)
        turn = traffic.request("turn", [*chat, message("user", traffic.words(500))])
        found = ask(server, turn)
        assert found.n_reused > 100
        assert difference(ask(server, turn, cache_prompt=False), found) <= ROUNDING


@pytest.mark.parametrize("ubatch", [UBATCH, 512])  # the second is llama.cpp's default
@pytest.mark.parametrize("family", FAMILIES)
def test_an_edit_among_restored_tokens_reuses_no_less_than_without_the_cache(request, tiny, family, ubatch):
    first, other, edited = ([message("user", text)] for text in (" jam" * 700, " box" * 90, " jam" * 680 + " of" * 20))

    def reused(kvseq):
        with serving(tiny(family), "-t", 1, "-np", 1, "-ub", ubatch, "--cache-ram", 0, kvseq=kvseq) as server:
            server.chat(first)
            server.chat(other)
            wait_until(lambda: not kvseq or pykvseq.Store().stats()["tokens"] >= length(first) + 50)
            server.chat(first)
            return server.chat(edited)["cache_n"]

    n_lost = reused(kvseq=False) - reused(kvseq=True)
    assert n_lost <= ubatch
    if family == "gemma3":
        reason = "a prefill leaves cells from before the window in the cache, and a restore does not"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert n_lost <= 0
