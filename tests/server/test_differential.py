"""Under the same random traffic, llama-server with the cache predicts what it does without, and reuses no less.

The cache is either the patched server's, or `kvseq serve` in front of an unpatched one.

A logit bias makes each answer one word, repeated, so that rounding cannot lead the two servers to different texts.
The probabilities that they report are those before the bias.
"""

import json
import math
import random
from dataclasses import dataclass

import pytest
from llama_server import PROGRAM, proxying, serving, wait_until
from support.command import LOSSLESS
from support.marks import case_in_full, in_full
from support.server import LOSSLESS_SERVER, message, post, render
from support.stock import BUILDS, ROUNDING, USUAL_BUILD, program_of
from support.store import stored_tokens

FAMILIES = ["llama", "lfm2", "gemma3"]  # plain, hybrid, sliding window
CONTEXT = 768  # of a slot
UBATCH = 128  # small enough that a window's cells are overwritten within that context
LAYOUTS = [(3,), (3, "-kvu"), (1,), (2, "--cache-ram", 0)]  # the number of slots, and more flags
WORDS = ["shelf", "holds", "jars", "of", "plum", "jam", "and", "the", "red", "box", "has", "ten", "green", "apples"]
ACTIONS = ["new", "turn", "turn", "retry", "fork", "edit", "edit", "tool loop", "cancel", "shift"]
TOOL_LOOP_TOKENS = 400  # the most that one action adds to a chat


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
class Comparison:
    """What one process with the cache did, beside one without it."""

    exchanges: list
    n_restored: int
    log: str


def length(messages):
    """Return how many tokens the messages' prompt has: a word is one, and the template adds its markup."""
    n_tokens = 4  # the generation prompt
    for each in messages:
        n_markup = 6 if each["role"] == "assistant" else 5
        n_tokens += len(each["content"].split()) + n_markup
    return n_tokens


class Traffic:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.system_prompts = [self.words(30), self.words(150)]
        self.chats = []

    def words(self, *counts):
        """Return random words, as many as a random one of `counts`."""
        return "".join(f" {word}" for word in self.dice.choices(WORDS, k=self.dice.choice(counts)))

    def request(self, action, chat, n_predict=None):
        """Ask for the chat's next message, and add that to it."""
        request = Request(action, list(chat), self.dice.choice(WORDS), n_predict or self.dice.choice([2, 4, 12]))
        chat.append(message("assistant", f" {request.word}" * request.n_predict))
        return request

    def requests(self, action):
        """Return the requests that one action makes."""
        chat = self.choose_chat(action)
        earlier = self.dice.choice(range(1, len(chat), 2) or [1])  # a message of the user's or a tool's

        if action == "retry":
            chat.pop()
        elif action == "fork":
            chat = [*chat[:earlier], message("user", self.words(5, 30))]
            self.chats.append(chat)
        elif action == "edit":
            self.edit(chat, earlier)
        elif action == "shift":  # the answer outgrows the context
            filling = message("user", self.words(CONTEXT - length(chat) - 6))
            return [self.request(action, [*chat, filling], n_predict=12)]
        else:
            chat.append(message("user", self.words(5, 30, 160)))

        requests = [self.request(action, chat)]
        if action == "tool loop":
            requests += self.tool_calls(chat)
        return requests

    def choose_chat(self, action):
        if action == "new":
            chat = [message("system", self.dice.choice(self.system_prompts))]
            self.chats.append(chat)
        elif self.dice.random() < 0.6:
            chat = self.chats[-1]
        else:
            chat = self.dice.choice(self.chats)
        while length(chat) > CONTEXT - TOOL_LOOP_TOKENS:
            del chat[-2:]
        return chat

    def edit(self, chat, earlier):
        """Go back to that message or to the last question, and change its ending."""
        del chat[self.dice.choice([earlier + 1, -1]) :]
        words = chat[-1]["content"].split()
        kept = words[: self.dice.choice([0, len(words) // 2, len(words) - 1])]
        chat[-1] = message(chat[-1]["role"], "".join(f" {word}" for word in kept) + self.words(3))

    def tool_calls(self, chat):
        first_call = len(chat) - 1
        requests = []
        for _ in range(3):
            chat.append(message("tool", self.words(10, 40)))
            requests.append(self.request("tool loop", chat))
        for i in range(first_call, len(chat), 2):  # a template then drops the calls' reasoning
            chat[i] = message("assistant", self.words(2))
        return requests

    def for_one_process(self):
        """Return the requests to one process: those sent in turn, and those then sent at once."""
        actions = ["retry" if self.chats else "new", *self.dice.sample(ACTIONS, len(ACTIONS))]
        in_turn = [request for action in actions for request in self.requests(action)]
        repeated = self.dice.sample([request for request in in_turn if request.action != "shift"], 3)
        at_once = [Request("at once", request.messages, word=WORDS[0], n_predict=4) for request in repeated]
        return in_turn, at_once


def sampling(server, request):
    [token] = server.tokenize(f" {request.word}")
    return {"temperature": 0, "logit_bias": [[token, 100]], "n_predict": request.n_predict, "n_probs": 20}


def prompt_of(server, request):
    return server.tokenize(render(server, request.messages))


def reply_of(slot, timings, answer):
    logprobs = [{each["id"]: each["logprob"] for each in token["top_logprobs"]} for token in answer]
    return Reply(slot, timings["cache_n"], timings["predicted_n"], logprobs)


def ask(server, request, **fields):
    body = sampling(server, request) | {"messages": request.messages, "verbose": True} | fields
    result = post(server, "/v1/chat/completions", body)
    slot = result.get("__verbose", {}).get("id_slot", -1)  # Only newer builds tell.
    return reply_of(slot, result["timings"], result["choices"][0].get("logprobs", {}).get("content", []))


def ask_at_once(server, requests):
    body = sampling(server, requests[0]) | {"prompt": [prompt_of(server, request) for request in requests]}
    results = post(server, "/completion", body)
    return [reply_of(result["id_slot"], result["timings"], result["completion_probabilities"]) for result in results]


def cancel(server, request):
    """Hang up on an endless answer, once it has begun."""
    before = server.metric("tokens_predicted_total")
    body = sampling(server, request) | {"messages": request.messages, "n_predict": -1, "n_probs": 0}
    body |= {"stream": True, "timings_per_token": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        first_line = next(line for line in response.iter_lines() if '"timings"' in line)
    event = json.loads(first_line.removeprefix("data:"))
    wait_until(lambda: server.metric("requests_processing") == 0)
    n_predicted = int(server.metric("tokens_predicted_total") - before)
    return Reply(slot=-1, n_reused=event["timings"]["cache_n"], n_predicted=n_predicted, logprobs=[])


def difference(plain, cached):
    """Return the largest gap in the log probabilities of each position's ten likeliest tokens."""
    gaps = (
        abs(expected[token] - found.get(token, -math.inf))
        for expected, found in zip(plain.logprobs, cached.logprobs, strict=True)
        for token in list(expected)[:10]
    )
    return max(gaps, default=0)


def compare(build, model, flags, in_turn, at_once):
    """`build` is "patched", or else the unpatched build that `kvseq serve` runs."""
    if build == "patched":
        program, with_cache = PROGRAM, serving(model, *flags, *LOSSLESS_SERVER)
    else:
        program = program_of(build)
        with_cache = proxying(program, model, *flags, *LOSSLESS)
    with with_cache as server:
        cached = [
            cancel(server, request) if request.action == "cancel" else ask(server, request) for request in in_turn
        ]
        cached += ask_at_once(server, at_once)
        n_restored = server.metric("kvseq_tokens_restored_total")
        log = server.log
    with serving(model, *flags, program=program, kvseq=False) as server:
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
    return Comparison(exchanges, n_restored, log)


def follows_a_restore(exchange, earlier):
    """Whether the plain server resumed among tokens that it had prefilled, and that the other one had restored."""
    n_reused = exchange.plain.n_reused
    return any(
        other.cached.n_reused > other.plain.n_reused
        and other.cached.n_reused >= n_reused
        and other.prompt[:n_reused] == exchange.prompt[:n_reused]
        for other in earlier
    )


def check_answers(exchanges):
    for i, exchange in enumerate(exchanges):
        where = f"request {i}, {exchange.action}"
        assert exchange.cached.logprobs or exchange.action == "cancel", where
        assert difference(exchange.plain, exchange.cached) <= ROUNDING, where


def check_reuse(exchanges, family):
    n_gained = 0
    for i, exchange in enumerate(exchanges):
        where = f"request {i}, {exchange.action}"
        # The one exception is a known shortfall, which this file's last test holds to the full measure.
        if family == "llama" or not follows_a_restore(exchange, exchanges[:i]):
            assert exchange.cached.n_reused >= exchange.plain.n_reused, where
        n_gained += exchange.cached.n_reused - exchange.plain.n_reused
        assert n_gained >= 0, where


def compare_across_a_restart(build, model, family, seed, *more_flags):
    n_slots, *layout_flags = LAYOUTS[seed % len(LAYOUTS)]
    flags = ["-np", n_slots, *layout_flags, "-t", 1, "-ub", UBATCH, "--context-shift", "--keep", 24, *more_flags]
    flags += ["--override-kv", f"{family}.context_length=int:{CONTEXT}"]
    traffic = Traffic(seed)
    first = compare(build, model, flags, *traffic.for_one_process())
    restarted = compare(build, model, flags, *traffic.for_one_process())
    check_answers(first.exchanges + restarted.exchanges)

    # The traffic did all that it was meant to.
    assert {exchange.action for exchange in first.exchanges + restarted.exchanges} == {*ACTIONS, "at once"}
    assert restarted.n_restored > 0
    assert any(exchange.cached.n_reused > exchange.plain.n_reused for exchange in restarted.exchanges)
    return first, restarted


@pytest.mark.parametrize("seed", [0, *in_full(*range(1, 8))])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_traffic(tiny, family, seed):
    flags = ["--swa-full"] if family == "gemma3" and seed >= len(LAYOUTS) else []
    can_shift = family != "gemma3" or "--swa-full" in flags  # llama.cpp shifts a window only with that flag
    first, restarted = compare_across_a_restart("patched", tiny(family), family, seed, *flags)
    for comparison in (first, restarted):
        check_reuse(comparison.exchanges, family)
        assert ("slot context shift" in comparison.log) == can_shift
    slots = {exchange.plain.slot for exchange in first.exchanges + restarted.exchanges}
    assert len(slots) == LAYOUTS[seed % len(LAYOUTS)][0]
    assert "cancel task" in first.log + restarted.log


# In older builds, flash attention rounds by the batch's size, and by more than ROUNDING.
NO_FLASH_ATTENTION = "-fa", "off"


@pytest.mark.parametrize("seed", [0, *in_full(1, 2, 3)])
@pytest.mark.parametrize("build", BUILDS)
def test_random_traffic_through_serve(tiny, build, seed):
    for comparison in compare_across_a_restart(build, tiny(), "llama", seed, *NO_FLASH_ATTENTION):
        check_reuse(comparison.exchanges, "llama")
        assert "slot context shift" in comparison.log


# With a window, builds before 9222 go wrong under this traffic with no cache at all.
@pytest.mark.parametrize(
    ("build", "family"),
    [
        (USUAL_BUILD, "lfm2"),
        *(case_in_full(build, "lfm2") for build in ("7126", "8224", "pinned")),
        *(case_in_full(build, "gemma3") for build in (USUAL_BUILD, "pinned")),
    ],
)
def test_random_traffic_through_serve_with_checkpoints(request, tiny, build, family):
    comparisons = compare_across_a_restart(build, tiny(family), family, 0, *NO_FLASH_ATTENTION)
    reason = "the server's RAM cache keeps checkpoints of a conversation that has lost its slot, and the proxy cannot"
    request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    for comparison in comparisons:
        check_reuse(comparison.exchanges, family)


def test_a_batch_that_wraps_around_the_windows_cache_still_sees_the_restored_window(tiny):
    """The window is restored behind another slot's cells, which are then freed, so the batch starts before it."""
    traffic = Traffic(0)
    chat = [message("user", traffic.words(100))]
    other = [message("user", traffic.words(20))]
    with serving(tiny("gemma3"), "-t", 1, "-np", 2, "-kvu", "-ub", UBATCH, *LOSSLESS_SERVER) as server:
        ask(server, traffic.request("new", chat), id_slot=0)
        ask(server, traffic.request("new", other), id_slot=0)
        turn = traffic.request("turn", [*chat, message("user", traffic.words(500))])
        found = ask(server, turn)
        assert found.n_reused > 100
        assert difference(ask(server, turn, cache_prompt=False), found) <= ROUNDING


@pytest.mark.parametrize("ubatch", [UBATCH, 512])  # the second is llama.cpp's default
@pytest.mark.parametrize("family", FAMILIES)
def test_an_edit_among_restored_tokens_reuses_no_less_than_without_the_cache(request, tiny, family, ubatch):
    first = [message("user", " jam" * 700)]
    other = [message("user", " box" * 90)]
    edited = [message("user", " jam" * 680 + " of" * 20)]

    def reused(kvseq):
        with serving(tiny(family), "-t", 1, "-np", 1, "-ub", ubatch, "--cache-ram", 0, kvseq=kvseq) as server:
            server.chat(first)
            server.chat(other)
            if kvseq:
                wait_until(lambda: stored_tokens() >= length(first) + 50)
            server.chat(first)
            return server.chat(edited)["cache_n"]

    n_lost = reused(kvseq=False) - reused(kvseq=True)
    assert n_lost <= ubatch
    if family == "gemma3":
        reason = "a prefill leaves cells from before the window in the cache, and a restore does not"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert n_lost <= 0
