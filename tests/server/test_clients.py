"""Under several clients at once, llama-server reuses nearly every token that it has seen before."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import serving
from support.paths import ROOT
from support.server import message, render

N_CLIENTS = 4
CONTEXT = 16384  # the longest conversation is longer than the model was trained for

CORPUS = ROOT.parent / "shared" / "corpus" / "agent-conversations.jsonl"


def conversations(text):
    """Return real agents' conversations if their corpus is beside the checkout, or else made-up ones."""
    if CORPUS.exists():
        return [json.loads(line)["messages"] for line in CORPUS.read_text().splitlines()]
    dice = random.Random(0)
    made_up = []
    for _ in range(12):
        turns = [
            message(role, text(dice.randrange(10, 80), dice.randrange(9000))) for role in ["user", "assistant"] * 10
        ]
        made_up.append([message("system", text(1400)), *turns])
    return made_up


def requests_of(chats):
    """Return each conversation as it stands after each message of the user's."""
    return [chat[: i + 1] for chat in chats for i, last in enumerate(chat) if last["role"] == "user"]


class PerfectCache:
    """Counts the tokens that a cache which forgets nothing would reuse."""

    def __init__(self):
        self.n_reused = 0
        self._prefix_hashes = set()

    def ask(self, tokens):
        prefix_hash = None
        for token in tokens[:-1]:  # the last token is always evaluated
            prefix_hash = hash((prefix_hash, token))
            if prefix_hash in self._prefix_hashes:
                self.n_reused += 1
            self._prefix_hashes.add(prefix_hash)


@pytest.mark.full
@pytest.mark.parametrize("weights", ["tiny", "real"])
def test_four_clients_across_a_restart(model, tiny, text, weights):
    path = model if weights == "real" else tiny()
    flags = "-np", N_CLIENTS, "-c", N_CLIENTS * CONTEXT, "--override-kv", f"llama.context_length=int:{CONTEXT}"
    chats = conversations(text)
    queues = [requests_of(chats[client::N_CLIENTS]) for client in range(N_CLIENTS)]
    first_halves = [queue[: len(queue) // 2] for queue in queues]
    second_halves = [queue[len(queue) // 2 :] for queue in queues]

    perfect = PerfectCache()
    n_reused = 0
    for parts in (first_halves, second_halves):
        with serving(path, *flags) as server, ThreadPoolExecutor(N_CLIENTS) as pool:
            n_reused += sum(pool.map(lambda part: sum(server.chat(request)["cache_n"] for request in part), parts))
            for part in parts:
                for request in part:
                    perfect.ask(server.tokenize(render(server, request)))
    print(f"{sum(map(len, queues))} requests reused {n_reused} of {perfect.n_reused} tokens")
    assert n_reused >= 0.9 * perfect.n_reused > 0
