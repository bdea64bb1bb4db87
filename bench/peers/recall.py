"""Exact recall of what is planted in a long prompt. A fact counts if greedy decoding would give every token of it."""

from __future__ import annotations

import random
import string
from collections import Counter
from pathlib import Path

import peers
from common import Rows, kvseq_quietly, native

N_PROMPTS, FILLER, DEPTHS = 10, 1600, (10, 50, 90)
NAMES = ["Alice", "Bruno", "Carla", "David", "Elena", "Felix", "Grace", "Henry", "Irene", "James", "Karen", "Louis"]
KINDS = ("keys", "numbers", "code", "JSON")
VARIANTS = ("untouched", "lossless", "high", "compact", "TurboQuant 4", "TurboQuant 3")


def fact(kind: str, name: str, dice: random.Random) -> tuple[str, str]:
    """Return a cue, and what must follow it."""
    code = "".join(dice.choices(string.ascii_uppercase + string.digits, k=8))
    return {
        "keys": (f"The access key for {name} is", f" {code[:4]}-{code[4:]}"),
        "numbers": (f"The account number of {name} is", f" {dice.randrange(10**6, 10**7)}"),
        "code": (f"def rate_for_{name.lower()}(x):\n    return", f" x * {dice.randrange(999)} + {dice.randrange(999)}"),
        "JSON": (
            f'{{"name": "call_{name.lower()}", "arguments":',
            f' {{"id": "{code[:5]}", "n": {dice.randrange(99)}}}}}',
        ),
    }[kind]


def measure(model: Path, tokens: list[int], scratch: Path) -> Rows:
    host, dice = peers.Host(model, FILLER + 700), random.Random(0)
    state, changed = scratch / "state", scratch / "changed"
    recalled: dict[str, Counter[str]] = {variant: Counter() for variant in VARIANTS}

    def spell(text: str) -> list[int]:
        return host.llm.tokenize(text.encode(), add_bos=False)

    for _ in range(N_PROMPTS):
        start, names, facts = dice.randrange(1, len(tokens) - FILLER), dice.sample(NAMES, len(NAMES)), []
        prompt = tokens[:1] + tokens[start:][:FILLER]
        for depth in reversed(DEPTHS):
            for place, kind in enumerate(reversed(dice.sample(KINDS, len(KINDS)))):
                cue, answer = fact(kind, names.pop(), dice)
                at = FILLER * depth // 100 + 60 - 40 * place
                prompt[at:at] = spell(f"\n\n{cue}{answer}\n\n")
                question = spell(f"\n\n{cue}{answer}")
                facts.append((kind, f"at {depth}%", question, len(spell(f"\n\n{cue}"))))
        host.llm.reset()
        host.ask(prompt)
        host.save(state)
        for variant in VARIANTS:
            if variant.startswith("TurboQuant"):
                native("turboquant", model, state, changed, variant.split()[1])
            elif variant != "untouched":
                kvseq_quietly("compress", state, "-m", model, "--level", variant, "-o", changed)
                kvseq_quietly("decompress", changed, "-m", model, "-o", changed)
            host.load(state if variant == "untouched" else changed)
            for kind, place_name, question, n_cue in facts:
                if host.logits_after(len(prompt), question[:-1])[n_cue - 1 :].argmax(1).tolist() == question[n_cue:]:
                    recalled[variant].update((kind, place_name, "all"))
    n_facts = N_PROMPTS * len(KINDS) * len(DEPTHS)
    totals = (
        dict.fromkeys(KINDS, n_facts // len(KINDS))
        | {f"at {d}%": n_facts // len(DEPTHS) for d in DEPTHS}
        | {"all": n_facts}
    )
    return [
        {"cache": variant} | {f"{key} of {total}": counts[key] for key, total in totals.items()}
        for variant, counts in recalled.items()
    ]
