"""Exact recall of what is planted in a long prompt. A fact counts if greedy decoding would give every token of it."""

from __future__ import annotations

import filecmp
import random
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.bench import Bench
from harness.commands import kvseq, native_bench
from harness.host import Host
from report.results import Tables

KINDS = ("keys", "numbers", "code", "JSON")
DEPTH_PERCENTS = (10, 50, 90)
# Each fact of a prompt is about another person.
NAMES = ("Alice", "Bruno", "Carla", "David", "Elena", "Felix", "Grace", "Henry", "Irene", "James", "Karen", "Louis")
LEVELS = ("lossless", "high", "compact")
TURBOQUANT_BITS = (4, 3)
# The facts at one depth are this many tokens of filler apart, and centred on that depth.
FACT_SPACING = 40
# The context has this much room for the facts and a question, beyond the filler.
N_FACT_CELLS = 700


@dataclass(frozen=True)
class Fact:
    """A planted sentence. The model is given its first `n_cue` tokens again, and must go on with the others."""

    kind: str
    depth_percent: int
    tokens: list[int]
    n_cue: int


def _cue_and_answer(kind: str, name: str, generator: random.Random) -> tuple[str, str]:
    code = "".join(generator.choices(string.ascii_uppercase + string.digits, k=8))
    if kind == "keys":
        return f"The access key for {name} is", f" {code[:4]}-{code[4:]}"
    if kind == "numbers":
        return f"The account number of {name} is", f" {generator.randrange(10**6, 10**7)}"
    if kind == "code":
        formula = f" x * {generator.randrange(999)} + {generator.randrange(999)}"
        return f"def rate_for_{name.lower()}(x):\n    return", formula
    arguments = f' {{"id": "{code[:5]}", "n": {generator.randrange(99)}}}}}'
    return f'{{"name": "call_{name.lower()}", "arguments":', arguments


def _plant_facts(host: Host, filler: list[int], generator: random.Random) -> tuple[list[int], list[Fact]]:
    """Return a prompt that has a fact of each kind at each depth of `filler`, and those facts."""

    def tokenize(text: str) -> list[int]:
        return host.llm.tokenize(text.encode(), add_bos=False)

    names = generator.sample(NAMES, len(NAMES))
    prompt = list(filler)
    facts = []
    # The facts go in from the end backwards, so that one does not move the place of the next.
    for depth_percent in reversed(DEPTH_PERCENTS):
        position = len(filler) * depth_percent // 100 + FACT_SPACING * (len(KINDS) - 1) // 2
        for kind in generator.sample(KINDS, len(KINDS)):
            cue, answer = _cue_and_answer(kind, names.pop(), generator)
            prompt[position:position] = tokenize(f"\n\n{cue}{answer}\n\n")
            facts.append(Fact(kind, depth_percent, tokenize(f"\n\n{cue}{answer}"), len(tokenize(f"\n\n{cue}"))))
            position = max(1, position - FACT_SPACING)
    return prompt, facts


def _recalled_from(state: Path, host: Host, facts: list[Fact]) -> list[Fact]:
    host.load(state)
    n_prompt = len(host.held_tokens())
    recalled = []
    for fact in facts:
        predicted = host.logits_after(n_prompt, fact.tokens[:-1]).argmax(axis=1).tolist()
        if predicted[fact.n_cue - 1 :] == fact.tokens[fact.n_cue :]:
            recalled.append(fact)
    return recalled


def _recalled_by_each_cache(bench: Bench, host: Host, facts: list[Fact], cache: Path) -> dict[str, list[Fact]]:
    """Change the state that `host` holds in each way, and ask for the facts after each."""
    state = bench.scratch / "state"
    packed = bench.scratch / "state.kvsq"
    changed = bench.scratch / "changed"
    host.save(state)
    recalled = {"untouched": _recalled_from(state, host, facts)}
    for level in LEVELS:
        kvseq("compress", state, "-m", bench.model, "--dir", cache, "--level", level, "-o", packed)
        kvseq("decompress", packed, "-m", bench.model, "--dir", cache, "-o", changed)
        if filecmp.cmp(state, changed, shallow=False):
            recalled[level] = recalled["untouched"]
        else:
            recalled[level] = _recalled_from(changed, host, facts)
    for bits in TURBOQUANT_BITS:
        native_bench("turboquant", bench.model, state, changed, bits)
        recalled[f"TurboQuant {bits}"] = _recalled_from(changed, host, facts)
    return recalled


def _count(facts: list[Fact]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for fact in facts:
        counts.update([fact.kind, f"at {fact.depth_percent}%", "all"])
    return counts


def measure(bench: Bench) -> Tables:
    n_prompts = bench.size(10, quick=1)
    n_filler = bench.size(1600, quick=100)
    tokens = bench.tokens(2 * n_filler)
    cache = bench.empty_cache()
    host = Host(bench.model, n_filler + N_FACT_CELLS)
    generator = random.Random(0)

    planted: list[Fact] = []
    recalled: dict[str, list[Fact]] = {}
    for _ in range(n_prompts):
        start = generator.randrange(1, len(tokens) - n_filler)
        filler = tokens[:1] + tokens[start : start + n_filler]  # The first token may be the model's BOS.
        prompt, facts = _plant_facts(host, filler, generator)
        planted += facts
        host.prefill(prompt)
        for name, found in _recalled_by_each_cache(bench, host, facts, cache).items():
            recalled.setdefault(name, []).extend(found)

    totals = _count(planted)
    groups = [*KINDS, *(f"at {percent}%" for percent in DEPTH_PERCENTS), "all"]
    rows = []
    for name, found in recalled.items():
        counts = _count(found)
        rows.append({"cache": name} | {f"{group}, of {totals[group]}": counts[group] for group in groups})
    return {"recall": bench.table(rows)}
