"""Four clients, with hang-ups and kills: `kvseq serve` gives no wrong answer, and leaks no slot and no file."""

import contextlib
import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_server import proxying, serving, wait_until
from support.command import LOSSLESS, report
from support.marks import case_in_full
from support.stock import ROUNDING, USUAL_BUILD, ask, child_of, gap, is_running, program_of

N_CLIENTS = 4
N_SLOTS = 3
FLAGS = "-np", N_SLOTS, "-kvu", "-c", 2048, "-t", 1, "-fa", "off"
SALTS = None, None, "a", "b"
ENDINGS = ["SIGTERM", "SIGKILL", "the child's death", "SIGTERM"]  # of the four processes


def make_prompts():
    """Return prompts that are prefixes and forks of one another."""
    dice = random.Random(0)
    prompts = [[dice.randrange(1000, 5000) for _ in range(80)] for _ in range(4)]
    while len(prompts) < 120:
        parent = dice.choice(prompts)[:400]
        kept = parent[: dice.choice([len(parent), dice.randrange(len(parent))])]
        prompts.append(kept + [dice.randrange(1000, 5000) for _ in range(dice.choice([3, 30, 100]))])
    return prompts


def n_common(first, second):
    return next(
        (i for i, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]),
        min(len(first), len(second)),
    )


def hang_up(server, dice, prompt, salt):
    """Send a request with a long answer, and leave at once or after its first bytes."""
    fields = {"prompt": prompt, "n_predict": 60, "stream": dice.random() < 0.7, "cache_salt": salt}
    body = json.dumps(fields | {"logit_bias": [[" jam", 100]]}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        connection.settimeout(dice.choice([0.001, 0.01, 0.1]))
        with contextlib.suppress(TimeoutError):
            connection.recv(1)


class Soak:
    def __init__(self, prompts, expected):
        self.prompts = prompts
        self.expected = expected
        self.sent = []  # each request's salt and prompt
        self.faults = []

    def request(self, server, dice):
        index = dice.randrange(len(self.prompts))
        prompt, salt = self.prompts[index], dice.choice(SALTS)
        sent = [salt, prompt]
        self.sent.append(sent)
        if dice.random() < 0.15:
            hang_up(server, dice, prompt, salt)
            return
        found = ask(server, prompt, cache_salt=salt)
        if gap(self.expected[index], found) > ROUNDING:
            self.faults.append(f"a wrong answer to prompt {index}")
        own = [other[1] for other in self.sent if other[0] == salt and other is not sent]
        if found["cache_n"] > max((n_common(prompt, other) for other in own), default=0):
            self.faults.append(f"prompt {index} reused tokens that its salt had not sent")

    def client(self, server, seed, n_requests):
        """Send requests until there have been that many in all."""
        dice = random.Random(seed)
        while len(self.sent) < n_requests:
            self.request(server, dice)


def check_nothing_is_held(server, folder):
    wait_until(lambda: server.metric("requests_processing") == 0)
    assert [ask(server, [7, 8], id_slot=slot)["slot"] for slot in range(N_SLOTS)] == list(range(N_SLOTS))
    wait_until(lambda: len(list((folder / "slots").iterdir())) <= N_SLOTS)  # those of the slots that were set aside


@pytest.mark.parametrize(
    ("build", "n_requests"), [(USUAL_BUILD, 160), *(case_in_full(build, 2000) for build in ("7126", "9222", "pinned"))]
)
def test_four_clients_with_hang_ups_and_kills(tiny, build, n_requests):
    program = program_of(build)
    prompts = make_prompts()
    with serving(tiny(), *FLAGS, program=program, kvseq=False) as server:
        soak = Soak(prompts, [ask(server, prompt, cache_prompt=False) for prompt in prompts])

    n_hits = 0
    for turn, ending in enumerate(ENDINGS, start=1):
        n_so_far = n_requests * turn // len(ENDINGS)
        status = 1 if ending == "the child's death" else 0
        with (
            proxying(program, tiny(), *FLAGS, *LOSSLESS, status=status) as server,
            ThreadPoolExecutor(N_CLIENTS) as pool,
        ):
            child, folder = child_of(server)
            seeds = [turn * N_CLIENTS + client for client in range(N_CLIENTS)]
            for client in [pool.submit(soak.client, server, seed, n_so_far) for seed in seeds]:
                client.result()
            n_hits += server.metric("kvseq_hits_total")
            if ending == "SIGTERM":
                check_nothing_is_held(server, folder)
            else:  # in the middle of more requests
                clients = [pool.submit(soak.client, server, -seed, 2 * n_requests) for seed in seeds]
                wait_until(lambda: len(soak.sent) > n_so_far + 2 * N_CLIENTS)  # noqa: B023
                os.kill(server.process.pid if ending == "SIGKILL" else child, signal.SIGKILL)
                assert all(client.exception() for client in clients)
                server.process.wait(30)
            assert "Traceback" not in server.log
        wait_until(lambda: not is_running(child) and not folder.exists(), seconds=30)  # noqa: B023

    print(f"{len(soak.sent)} requests, of which {n_hits:.0f} were restored")
    assert soak.faults == []
    assert n_hits > n_requests / 10
    assert report("cache", "verify")["repairs"] == []
