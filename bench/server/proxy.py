"""`kvseq serve` beside the unpatched llama-server that it runs, over HTTP."""

from __future__ import annotations

import math
import re
import statistics
import time
from pathlib import Path
from typing import Any

from harness.bench import Bench
from llama_server import Server, proxying, serving, stock_program, wait_until
from report.results import BenchError, Row, Rows, Tables

import pykvseq

CONDA_BUILD = "9222"
FLAGS = ("-c", 8192)
N_TOP_TOKENS = 1000
QUESTIONS = ("Why is that?", "Go on, please.", "Give an example.")

Chat = list[dict[str, str]]
Distribution = dict[int, float]


def _stream(server: Server, chat: Chat, n_tokens: int) -> tuple[float, float, str]:
    """Return the seconds to the first token, the tokens a second after it, and the answer."""
    messages: Any = chat
    began = time.perf_counter()
    events = server.client.chat.completions.create(
        model="any", messages=messages, max_tokens=n_tokens, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )
    arrivals = [(time.perf_counter(), event.choices[0].delta.content) for event in events if event.choices]
    times = [arrival for arrival, text in arrivals if text]
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else math.nan
    return times[0] - began, rate, "".join(text for _, text in arrivals if text)


def _comparison(name: str, bare: list[float], proxied: list[float]) -> Row:
    """The runs are in pairs, so the median of their ratios is steadier than the ratio of their medians."""
    ratios = [through / alone for alone, through in zip(bare, proxied, strict=True)]
    return {
        "measure": name,
        "bare": statistics.median(bare),
        "through serve": statistics.median(proxied),
        "median ratio": statistics.median(ratios),
    }


def _wait_until_stored(cache: Path, n_more_than: int) -> None:
    wait_until(lambda: pykvseq.Store(cache).stats()["tokens"] > n_more_than, seconds=600)


def _measure_misses(bench: Bench, servers: list[Server], cache: Path, n_characters: int) -> Row:
    waits: dict[Server, list[float]] = {server: [] for server in servers}
    for run in range(bench.size(9, quick=1)):
        start = n_characters + run * n_characters
        chat = [{"role": "user", "content": bench.text.content[start : start + n_characters]}]
        n_stored = pykvseq.Store(cache).stats()["tokens"]
        for server in servers:
            waits[server].append(1e3 * _stream(server, chat, 2)[0])
        _wait_until_stored(cache, n_stored)  # Otherwise that work would slow the bare server's next run.
    return _comparison(f"First token on a miss of {n_characters:,} characters (ms)", *waits.values())


def _measure_turns(bench: Bench, servers: list[Server]) -> Rows:
    opening = [{"role": "user", "content": bench.text.content[-bench.size(8000, quick=400) :]}]
    chats = {server: list(opening) for server in servers}
    waits: dict[Server, list[float]] = {server: [] for server in servers}
    rates: dict[Server, list[float]] = {server: [] for server in servers}
    for turn in range(bench.size(41, quick=3)):
        for server in servers if turn % 2 else reversed(servers):
            wait, rate, answer = _stream(server, chats[server], 12)
            question = QUESTIONS[turn % len(QUESTIONS)]
            chats[server] += [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
            if turn > 0:
                waits[server].append(1e3 * wait)
                rates[server].append(rate)
    return [
        _comparison("First token on a hit in the slot (ms)", *waits.values()),
        _comparison("Streaming (tokens a second)", *rates.values()),
    ]


def _measure_overhead(bench: Bench, program: Path) -> Rows:
    cache = bench.empty_cache()
    with (
        serving(bench.model, *FLAGS, program=program, kvseq=False) as bare,
        proxying(program, bench.model, *FLAGS, "--dir", cache) as proxied,
    ):
        misses = [_measure_misses(bench, [bare, proxied], cache, n_characters) for n_characters in (200, 2000)]
        return [*misses, *_measure_turns(bench, [bare, proxied])]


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


def measure(bench: Bench) -> Tables:
    programs = {"pinned": bench.inputs.plain_server}
    programs |= bench.size({CONDA_BUILD: stock_program(CONDA_BUILD)}, quick={})
    for program in programs.values():
        if not program.exists():
            raise BenchError(f"there is no unpatched server at {program}: run `make plain-server stock-server`")

    overheads: Rows = []
    restores: Rows = []
    for build, program in programs.items():
        overheads += [{"build": build} | row for row in _measure_overhead(bench, program)]
        caches = {"none": bench.uncalibrated_cache(), "calibrated": bench.empty_cache()}
        restores += [{"build": build} | _measure_restore(bench, program, *named) for named in caches.items()]
    return {"serve_overhead": bench.table(overheads), "serve_restore": bench.table(restores)}
