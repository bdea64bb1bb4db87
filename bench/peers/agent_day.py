"""An agent's day: tool-using conversations that are left and resumed, with restarts, under each of several caps."""

from __future__ import annotations

import json
import random
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from harness import texts
from harness.bench import Bench
from harness.commands import seconds_to
from harness.texts import Text
from report.results import Row, Table, Tables

from peers import hosts
from peers.conversations import N_SPARE_CELLS, raw_bytes

REQUESTS_BETWEEN_RESTARTS = 10
CHANCE_TO_STAY_IN_A_CONVERSATION = 0.5
KVSEQ = "kvseq high"

Messages = list[dict[str, Any]]


class Request(NamedTuple):
    conversation: int
    prompt: list[int]


def _made_up_conversations() -> list[Messages]:
    system = {"role": "system", "content": texts.agent_prompt().content[:4000]}
    conversations = []
    for text in texts.mixed_traffic():
        pieces = [text.content[start : start + 300] for start in range(0, 3600, 300)]
        turns = [{"role": ("user", "assistant")[i % 2], "content": piece} for i, piece in enumerate(pieces)]
        conversations.append([system, *turns])
    return conversations


def _prompts_of(messages: Messages, model: Path) -> list[list[int]]:
    """Return, in ChatML, the prompt of each of the assistant's messages."""
    prompts = []
    rendered = ""
    for message in messages:
        rendered += f"<|im_start|>{message['role']}\n"
        if message["role"] == "assistant":
            prompts.append(Text("a prompt", rendered).tokens(model))
        calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls") or [])
        rendered += f"{message.get('content') or ''}{calls}<|im_end|>\n"
    return prompts


def _interleave(conversations: list[list[list[int]]]) -> list[Request]:
    generator = random.Random(0)
    unfinished = {number: list(prompts) for number, prompts in enumerate(conversations)}
    requests = []
    current = 0
    while unfinished:
        if current not in unfinished or generator.random() > CHANCE_TO_STAY_IN_A_CONVERSATION:
            current = generator.choice(list(unfinished))
        requests.append(Request(current, unfinished[current].pop(0)))
        if not unfinished[current]:
            del unfinished[current]
    return requests


def _replay(bench: Bench, peer: str, requests: list[Request], max_bytes: int) -> Row:
    """Every peer starts from an empty folder, so kvseq has no profile. It saves between requests, as the others do."""
    folder = bench.uncalibrated_cache()
    n_ctx = max(len(request.prompt) for request in requests) + N_SPARE_CELLS
    seconds = 0.0
    n_evaluated = 0
    for first in range(0, len(requests), REQUESTS_BETWEEN_RESTARTS):
        host = hosts.start(peer, bench.model, n_ctx, folder, max_bytes)
        for request in requests[first : first + REQUESTS_BETWEEN_RESTARTS]:
            seconds += seconds_to(host.ask, request.prompt)
            host.persist(str(request.conversation))
        n_evaluated += host.n_evaluated()
        host.close()
    n_bytes = sum(version.size for version in hosts.files_in(folder).values())
    shutil.rmtree(folder)
    return {"tokens prefilled": n_evaluated, "total first token s": seconds, "MB at the end": n_bytes / 1e6}


def measure(bench: Bench) -> Tables:
    file = bench.inputs.conversations
    if file:
        conversations = [json.loads(line)["messages"] for line in file.read_text("utf-8-sig").splitlines()]
    else:
        conversations = _made_up_conversations()
    n_conversations = bench.size(10, quick=3)
    n_requests = bench.size(6, quick=2)
    prompts = [_prompts_of(messages, bench.model)[:n_requests] for messages in conversations[:n_conversations]]
    requests = _interleave(prompts)

    n_probe = 512
    bytes_per_token = raw_bytes(bench, bench.tokens(n_probe)[:n_probe]) / n_probe
    all_raw_bytes = bytes_per_token * sum(len(conversation[-1]) for conversation in prompts)
    rows = [
        {"cap %": percent, "peer": peer} | _replay(bench, peer, requests, round(all_raw_bytes * percent / 100))
        for percent in bench.size((10, 20, 50, 100), quick=(20, 100))
        for peer in (KVSEQ, hosts.RAW_FILE, hosts.DISK_CACHE)
    ]
    note = (
        f"The first {n_requests} requests of {len(prompts)} conversations, {len(requests)} in all. "
        f"The cap is a share of their last raw states, which take {all_raw_bytes / 1e6:.0f} MB."
    )
    return {"agent_day": Table(rows, bench.model.stem, file.name if file else "made-up conversations", note=note)}
