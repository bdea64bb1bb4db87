"""Under random chats with images, llama-server with the cache predicts what a prefill does, and reuses no less.

A logit bias makes each answer one letter, repeated. The probabilities that are reported are those before the bias.
"""

import math
import random

import media
import pytest
from llama_server import serving
from support.marks import case_in_full
from support.multimodal import FAMILIES, model_and_projector
from support.server import LOSSLESS_SERVER, message, post
from support.stock import ROUNDING
from support.texts import letters

IMAGES = [media.image(0), media.image(1), media.image(2, width=160), media.image(3, width=320, height=272)]
ACTIONS = ["new", "turn", "turn", "turn", "retry", "other image", "other image", "other question", "repeat"]
ANSWER_TOKENS = 3
TOKEN_OF_A = 3 + ord("a")


class Traffic:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.sent = []

    def text(self):
        return letters(self.dice.choice([5, 20, 150]), seed=self.dice.randrange(3))

    def contents(self):
        shape = self.dice.choice(["t", "it", "ti", "tit", "iit", "i"])
        return [self.text() if kind == "t" else self.dice.choice(IMAGES) for kind in shape]

    def next_chat(self, action):
        """Return the contents of each of the user's messages."""
        if action == "new" or not self.sent:
            return [self.contents()]
        chat = [list(turn) for turn in (self.sent[-1] if action == "retry" else self.dice.choice(self.sent))]
        if action == "turn":
            return [*chat[:2], self.contents()]
        if action == "other question":
            chat[-1] = [*(part for part in chat[-1] if isinstance(part, bytes)), self.text()]
        if action == "other image":
            turn = self.dice.choice(chat)
            turn[self.dice.randrange(len(turn))] = self.dice.choice(IMAGES)
        return chat

    def for_one_process(self):
        requests = []
        for action in self.dice.sample(ACTIONS * 2, 2 * len(ACTIONS)):
            self.sent.append(self.next_chat(action))
            messages = [message("system", letters(60))]
            for turn in self.sent[-1]:
                messages += [media.user(*turn), message("assistant", "a" * ANSWER_TOKENS)]
            requests.append(messages[:-1])
        return requests


def ask(server, messages, **fields):
    """Return the tokens reused, and the likeliest tokens' log probabilities at each position of the answer."""
    sampling = {"temperature": 0, "logit_bias": [[TOKEN_OF_A, 100]], "n_predict": ANSWER_TOKENS, "n_probs": 20}
    reply = post(server, "/v1/chat/completions", {"messages": messages} | sampling | fields)
    answer = reply["choices"][0]["logprobs"]["content"]
    return reply["timings"]["cache_n"], [{one["id"]: one["logprob"] for one in at["top_logprobs"]} for at in answer]


def largest_gap(expected, found):
    pairs = zip(expected, found, strict=True)
    return max(abs(one[token] - other.get(token, -math.inf)) for one, other in pairs for token in list(one)[:10])


USUAL = [("qwen2vl", 0), ("qwen35", 1), case_in_full("gemma3", 2)]
OTHERS = [case_in_full(family, seed) for family in FAMILIES for seed in range(3, 9)]


@pytest.fixture
def known_shortfall(request, family, seed):
    if (family, seed) == ("qwen35", 6):
        reason = "a restore skips a checkpoint that the plain server takes, and with a slow disk none is stored near it"
        request.applymarker(pytest.mark.xfail(strict=False, reason=reason))


@pytest.mark.usefixtures("known_shortfall")
@pytest.mark.parametrize(("family", "seed"), USUAL + OTHERS)
def test_random_chats_with_images_across_a_restart(tmp_path, family, seed):
    model, projector = model_and_projector(tmp_path, family)
    layout = [("-np", 1), ("-np", 2, "-kvu"), ("-np", 2, "--cache-ram", 0)][seed % 3]
    flags = "--mmproj", projector, "-t", 1, "-c", 8192, "-ub", 128, *layout
    traffic = Traffic(seed)
    n_gained = 0
    for _ in range(2):
        requests = traffic.for_one_process()
        with serving(model, *flags, *LOSSLESS_SERVER) as server:
            cached = [ask(server, request) for request in requests]
            assert "kvseq: not " not in server.log
        with serving(model, *flags, kvseq=False) as server:
            plain = [ask(server, request) for request in requests]
            prefilled = [ask(server, request, cache_prompt=False) for request in requests]
        restored_to = 0
        for i, (n_reused, found) in enumerate(cached):
            n_plain = plain[i][0]
            assert largest_gap(prefilled[i][1], found) <= ROUNDING, f"request {i}"
            # The known shortfall of test_differential.py: a restore brings no cells from before a sliding window.
            assert n_reused >= n_plain or (family == "gemma3" and n_plain <= restored_to), f"request {i}"
            if n_reused > n_plain:
                restored_to = max(restored_to, n_reused)
            n_gained += n_reused - n_plain
    assert n_gained > 300
