"""What approximate reuse gets wrong as a chat goes on, for three patterns. The model must take ChatML.

Every message and note has a fact planted in it. A second context prefills the same prompts, as the reference.
"""

from __future__ import annotations

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from harness.bench import Bench
from harness.commands import seconds_to
from harness.host import Host, Reference
from quantized_cache import round_cache
from report.results import Row, Tables

import pykvseq

N_CTX = 2560
N_WINDOW_TURNS = 8
N_NOTES = 8
N_RETRIEVED = 3
N_FACTS_ASKED = 6
# Each fact of a chat is about another of these.
SUBJECTS = """
    ant bat bear bee bird camel cat cow crab crow deer dog dove duck eagle eel fish fly fox frog goat goose hawk hen
    horse lamb lion monkey moth mouse owl pig rabbit rat seal shark sheep snake spider swan tiger turtle whale wolf
    apple bean berry bread butter cake cheese cherry corn egg garlic grape honey lemon mango melon milk nut olive onion
    peach pear pepper plum rice salt soup sugar tea wheat
"""


@dataclass(frozen=True)
class Passage:
    """Prose with a planted sentence. The model is given that sentence's `cue` again, and must go on with `answer`."""

    text: str
    cue: str = ""
    answer: str = ""


class Chat:
    """The passages of one run, and the prompts that each pattern makes of them."""

    def __init__(self, prose: str, seed: int) -> None:
        self._dice = random.Random(seed)
        self._words = prose.replace("<|", "").split()
        self._next_word = seed * len(self._words) // 4
        self._subjects = SUBJECTS.split()
        self._dice.shuffle(self._subjects)
        self._system = self._passage(120)
        self._notes = [self._passage(70) for _ in range(N_NOTES)]
        self._turns = [self._passage(25) for _ in range(len(self._subjects))]

    def prose(self, n_words: int) -> str:
        first, self._next_word = self._next_word, self._next_word + n_words
        return " ".join(self._words[i % len(self._words)] for i in range(first, self._next_word))

    def _passage(self, n_words: int) -> Passage:
        cue = f"Locker {self._subjects.pop()}"
        answer = f" #{self._dice.randrange(1000, 10000)}"
        return Passage(f"{self.prose(n_words // 2)}\n{cue}{answer}.\n{self.prose(n_words // 2)}\n", cue, answer)

    # Each pattern returns the passages of the system prompt, and those of the turns.

    def changing_header(self, turn: int) -> tuple[list[Passage], list[Passage]]:
        header = Passage(f"Build {self._dice.getrandbits(24):06x}\n")
        return [header, self._system, *self._notes[:2]], self._turns[: turn + 1]

    def sliding_chat(self, turn: int) -> tuple[list[Passage], list[Passage]]:
        return [self._system], self._turns[turn : turn + N_WINDOW_TURNS]

    def retrieval(self, turn: int) -> tuple[list[Passage], list[Passage]]:
        return [*self._dice.sample(self._notes, N_RETRIEVED), self._system], self._turns[: turn + 1]


Pattern = Callable[[Chat, int], tuple[list[Passage], list[Passage]]]


def _render(system: list[Passage], turns: list[Passage]) -> str:
    messages = [("system", "".join(passage.text for passage in system))]
    for passage in turns:
        messages += [("user", passage.text), ("assistant", "Noted.")]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages[:-1])
    return prompt + "<|im_start|>assistant\n"


def _recall(host: Host, n_prompt: int, facts: list[Passage]) -> float:
    """Return the share of the facts of which greedy decoding would give every token."""
    n_recalled = 0
    for fact in facts:
        cue, answer = (host.llm.tokenize(text.encode(), add_bos=False) for text in (fact.cue, fact.answer))
        logits = host.logits_after(n_prompt, cue + answer[:-1])
        n_recalled += np.argmax(logits[len(cue) - 1 :], axis=1).tolist() == answer
    return n_recalled / len(facts)


def _compare(host: Host, exact: Host, prompt: list[int], passages: list[Passage], chat: Chat) -> dict[str, float]:
    """Compare the state that `host` holds with a prefill of the same prompt."""
    facts = [passage for passage in passages if passage.cue]
    facts = facts[:: -(-len(facts) // N_FACTS_ASKED)]
    prefill_seconds = seconds_to(exact.prefill, prompt)
    reference = Reference(exact, prompt + exact.llm.tokenize(chat.prose(200).encode(), add_bos=False), len(prompt))
    figures = {
        "prefill s": prefill_seconds,
        "KL": reference.compare(host)["KL"],
        "recall": _recall(host, len(prompt), facts),
        "recall, prefilled": _recall(exact, len(prompt), facts),
    }
    exact.llm._ctx.kv_cache_seq_rm(-1, len(prompt), -1)
    round_cache(exact.llm, "q4_0")
    return figures | {"KL, q4_0": reference.compare(exact)["KL"]}


def _measure_pattern(bench: Bench, host: Host, exact: Host, pattern: Pattern, measured_turns: list[int]) -> list[Row]:
    runs: dict[int, list[dict[str, float]]] = defaultdict(list)
    for seed in range(bench.size(3, quick=1)):
        chat = Chat(bench.text.content, seed)
        store = pykvseq.Store(folder := bench.uncalibrated_cache())
        n_refreshes = 0
        for turn in range(max(measured_turns) + 1):
            system, turns = pattern(chat, turn)
            prompt = host.llm.tokenize(_render(system, turns).encode(), special=True)
            with pykvseq.attach(host.llm, folder, reuse_edits=True) as cache:  # as after a restart
                seconds = seconds_to(host.ask, prompt)
            record = cache.last_request or {}
            n_refreshes += record["reason"] == "refreshed"
            if turn in measured_turns:
                figures = {
                    "tokens": len(prompt),
                    "evaluated %": 100 * record["tokens_evaluated"] / len(prompt),
                    "refreshes": n_refreshes,
                    "first token s": seconds,
                    "store MB": store.stats()["bytes"] / 1e6,
                }
                runs[turn].append(figures | _compare(host, exact, prompt, system + turns, chat))

    rows: list[Row] = []
    for turn, figures_by_run in runs.items():
        means = {name: statistics.mean(figures[name] for figures in figures_by_run) for name in figures_by_run[0]}
        worst = max(figures["KL"] for figures in figures_by_run)
        row: Row = {"pattern": pattern.__name__.replace("_", " "), "turn": turn}
        rows.append(row | means | {"tokens": round(means["tokens"]), "worst KL": worst})
    return rows


def measure(bench: Bench) -> Tables:
    host, exact = Host(bench.model, N_CTX), Host(bench.model, N_CTX)
    turns_by_pattern: dict[Pattern, list[int]] = {
        Chat.changing_header: [1, 20],
        Chat.retrieval: [1, 20],
        Chat.sliding_chat: [1, 8, 20, 40, 50],
    }
    rows = []
    for pattern, turns in turns_by_pattern.items():
        rows += _measure_pattern(bench, host, exact, pattern, bench.size(turns, quick=[1]))
    return {"reuse": bench.table(rows)}
