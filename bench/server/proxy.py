"""`kvseq serve` beside the unpatched llama-server that it runs, over HTTP."""

from __future__ import annotations

import io
import math
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from harness.bench import Bench
from llama_server import Server, proxying, serving, stock_program, wait_until
from report.results import BenchError, Row, Rows, Tables

import pykvseq

CONDA_BUILD = "9222"
FLAGS = ("-c", 8192)
N_TOP_TOKENS = 1000
N_ANSWER_TOKENS = 12
PAUSE_SECONDS = 1  # about as long as the proxy waits before it saves
QUESTIONS = ("Why is that?", "Go on, please.", "Give an example.")

Chat = list[dict[str, str]]
Distribution = dict[int, float]


class Turn(NamedTuple):
    first_token_ms: float
    outside_prefill_ms: float  # the part of that time in which the server was not evaluating the prompt
    tokens_per_second: float
    answer: str


Pair = tuple[Turn, Turn]  # the bare server's, and the proxy's


def _stream(server: Server, chat: Chat, n_tokens: int) -> Turn:
    messages: Any = chat
    began = time.perf_counter()
    events = server.client.chat.completions.create(
        model="any", messages=messages, max_tokens=n_tokens, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )
    arrivals = [(time.perf_counter(), event) for event in events]
    pieces = [(at, event.choices[0].delta.content) for at, event in arrivals if event.choices]
    times = [at for at, text in pieces if text]
    wait_ms = 1e3 * (times[0] - began)
    prefill_ms = (arrivals[-1][1].model_extra or {})["timings"]["prompt_ms"]
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else math.nan
    return Turn(wait_ms, wait_ms - prefill_ms, rate, "".join(text for _, text in pieces if text))


def _wait_until_stored(cache: Path, n_more_than: int) -> None:
    wait_until(lambda: pykvseq.Store(cache).stats()["tokens"] > n_more_than, seconds=600)


class BothServers:
    """Sends each request to the bare server and through the proxy, which take turns to go first."""

    def __init__(self, bare: Server, proxied: Server, cache: Path) -> None:
        self._servers = [bare, proxied]
        self._cache = cache
        self._order = [bare, proxied]

    def ask(self, chat: Chat, n_tokens: int) -> Pair:
        n_stored = pykvseq.Store(self._cache).stats()["tokens"]
        self._order.reverse()
        turns = {}
        for server in self._order:
            turns[server] = _stream(server, chat, n_tokens)
            if server is self._servers[0]:
                time.sleep(PAUSE_SECONDS)
            else:  # Otherwise that work would slow the bare server.
                _wait_until_stored(self._cache, n_stored)
        return turns[self._servers[0]], turns[self._servers[1]]

    def take_turns(self, chats: list[Chat], n_turns: int) -> list[Pair]:
        """Go on with each chat in turn."""
        pairs = []
        for turn in range(n_turns):
            chat = chats[turn % len(chats)]
            pairs.append(self.ask(chat, N_ANSWER_TOKENS))
            question = QUESTIONS[turn % len(QUESTIONS)]
            chat += [{"role": "assistant", "content": pairs[-1][0].answer}, {"role": "user", "content": question}]
        return pairs


def _comparison(name: str, pairs: list[Pair]) -> Row:
    """The runs are in pairs, so the median of their ratios is steadier than the ratio of their medians."""
    median = statistics.median
    return {
        "request": name,
        "bare first token ms": median(bare.first_token_ms for bare, _ in pairs),
        "first token ratio": median(proxied.first_token_ms / bare.first_token_ms for bare, proxied in pairs),
        "added ms": median(proxied.outside_prefill_ms - bare.outside_prefill_ms for bare, proxied in pairs),
        "streaming ratio": median(proxied.tokens_per_second / bare.tokens_per_second for bare, proxied in pairs),
    }


def _compare_requests(bench: Bench, servers: BothServers) -> Rows:
    n_pairs = bench.size(24, quick=1)
    text = io.StringIO(bench.text.content)

    def new_chat(n_characters: int) -> Chat:
        return [{"role": "user", "content": text.read(bench.size(n_characters, quick=200))}]

    rows = []
    for n_characters in (200, 2000):
        misses = [servers.ask(new_chat(n_characters), N_ANSWER_TOKENS) for _ in range(n_pairs)]
        rows.append(_comparison(f"A miss of {n_characters:,} characters", misses))
    for name, n_chats in (("A hit in the slot", 1), ("Two chats in turn", 2)):
        pairs = servers.take_turns([new_chat(2000) for _ in range(n_chats)], n_chats + n_pairs)
        rows.append(_comparison(name, pairs[n_chats:]))
    return rows


def _measure_overhead(bench: Bench, program: Path) -> Rows:
    cache = bench.empty_cache()
    with (
        serving(bench.model, *FLAGS, program=program, kvseq=False) as bare,
        proxying(program, bench.model, *FLAGS, "--dir", cache) as proxied,
    ):
        return _compare_requests(bench, BothServers(bare, proxied, cache))


def _memory(server: Server, field: str) -> int:
    """Return a field of the proxy's /proc/PID/status, in bytes, or 0 where there is none."""
    status = Path(f"/proc/{server.process.pid}/status")
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status.read_text())[0]) if status.exists() else 0


def _next_token(server: Server, prompt: list[int]) -> tuple[float, Distribution]:
    """Return the seconds to the next token, and the log probabilities of the likeliest."""
    body = {"prompt": prompt, "n_predict": 1, "n_probs": N_TOP_TOKENS, "logit_bias": [[" the", 100]]}
    began = time.perf_counter()
    reply = server.http.post("/completion", json=body)
    seconds = time.perf_counter() - began
    likeliest = reply.json()["completion_probabilities"][0]["top_logprobs"]
    return seconds, {token["id"]: token["logprob"] for token in likeliest}


def _kl(expected: Distribution, found: Distribution) -> float:
    """The tokens that are not among the likeliest of both count as one."""
    pairs = [(math.exp(expected[token]), math.exp(found[token])) for token in expected.keys() & found.keys()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0)


def _measure_restore(bench: Bench, program: Path, name: str, cache: Path) -> Row:
    n_prompt = bench.size(8000, quick=256)
    n_continued = bench.size(64, quick=2)
    tokens = bench.tokens(n_prompt + n_continued + 1)
    continuations = [tokens[: n_prompt + 1 + n] for n in range(n_continued)]

    with proxying(program, bench.model, *FLAGS, "--dir", cache) as server:
        at_rest = _memory(server, "VmRSS")
        prefill_seconds, _ = _next_token(server, tokens[:n_prompt])
        _wait_until_stored(cache, n_prompt - 1)
        saving_memory = _memory(server, "VmHWM") - at_rest
        stats = pykvseq.Store(cache).stats()
        expected = [_next_token(server, prompt)[1] for prompt in continuations]
        server.process.kill()  # so that the continuation is not stored

    restore_seconds = []
    found: list[Distribution] = []
    for _ in range(bench.size(3, quick=1)):
        with proxying(program, bench.model, *FLAGS, "--dir", cache) as server:
            at_rest = _memory(server, "VmRSS")
            restore_seconds.append(_next_token(server, tokens[:n_prompt])[0])
            restoring_memory = _memory(server, "VmHWM") - at_rest
            found = found or [_next_token(server, prompt)[1] for prompt in continuations]
            server.process.kill()
    return {
        "profile": name,
        "prefill s": prefill_seconds,
        "restore s": min(restore_seconds),
        "speed-up": prefill_seconds / min(restore_seconds),
        "stored MB": (stats["raw_bytes"] - stats["bytes_saved_by_coding"]) / 1e6,
        "KL": statistics.mean(map(_kl, expected, found)),
        "states in memory, saving": saving_memory / stats["raw_bytes"],
        "states in memory, restoring": restoring_memory / stats["raw_bytes"],
    }


def _programs(bench: Bench) -> dict[str, Path]:
    programs = {"pinned": bench.inputs.plain_server}
    programs |= bench.size({CONDA_BUILD: stock_program(CONDA_BUILD)}, quick={})
    for program in programs.values():
        if not program.exists():
            raise BenchError(f"there is no unpatched server at {program}: run `make plain-server stock-server`")
    return programs


def measure_overhead(bench: Bench) -> Tables:
    rows: Rows = []
    for build, program in _programs(bench).items():
        rows += [{"build": build} | row for row in _measure_overhead(bench, program)]
    return {"serve_overhead": bench.table(rows)}


def measure_restore(bench: Bench) -> Tables:
    rows: Rows = []
    for build, program in _programs(bench).items():
        caches = {"none": bench.uncalibrated_cache(), "calibrated": bench.empty_cache()}
        rows += [{"build": build} | _measure_restore(bench, program, *named) for named in caches.items()]
    return {"serve_restore": bench.table(rows)}
