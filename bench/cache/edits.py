"""What an edit near the top of a prompt costs, and what --reuse-edits gets wrong. It needs a profile in KVSEQ_DIR.

Each case puts a line into a system prompt, stores that, edits the line, and asks about it.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import llama_cpp
import models
import numpy as np
from baseline import round_cache
from common import PROSE, empty_cache, print_table
from numpy.typing import NDArray

import pykvseq

TIME, ASK_TIME = "The current time is {} EST.", "What is the current time?"
# The line before and after, a later line, the question, and how the answer starts.
CASES = {
    "timestamp": (
        TIME.format("2024-05-15 15:00:00"),
        TIME.format("2025-11-03 09:41:27"),
        "",
        ASK_TIME,
        "The current time is",
    ),
    "longer timestamp": (
        TIME.format("2024-05-15 15:00"),
        TIME.format("2025-11-03 09:41:27"),
        "",
        ASK_TIME,
        "The current time is",
    ),
    "name": ("The user's name is Maria.", "The user's name is Bartholomew.", "", "What is my name?", "Your name is"),
    "negation": ("Always answer in French.", "Never answer in French.", "", "Hello! Who are you?", ""),
    "fact used later": (
        "The airport code of our hub is JFK.",
        "The airport code of our hub is LHR.",
        "All lost bags go to the city of our hub.",
        "To which city do lost bags go?",
        "Lost bags go to the city of",
    ),
}


class Case:
    def __init__(self, llm: llama_cpp.Llama, body: str, later: str, question: str, opening: str) -> None:
        self.llm, self.body = llm, body
        self.ending = f"\n{later}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"

    def tokens(self, line: str) -> list[int]:
        return self.llm.tokenize(f"<|im_start|>system\n{line}\n\n{self.body}{self.ending}".encode(), special=True)

    def answer(self, line: str, count: int = 24) -> list[int]:
        return [token for _, token in zip(range(count), self.llm.generate(self.tokens(line), temp=0), strict=False)]

    def odds(self, line: str, tail: list[int]) -> NDArray[np.float32]:
        """Return the log-probabilities along `tail`, after the prompt."""
        self.answer(line, 1)
        self.llm.eval(tail)
        return llama_cpp.Llama.logits_to_logprobs(self.llm.scores[self.llm.n_tokens - len(tail) : self.llm.n_tokens])


def measure(case: Case, before: str, after: str, folder: Path) -> dict[str, Any]:
    llm, store, prompt = case.llm, pykvseq.Store(folder), case.tokens(after)
    llm.reset()
    expected = case.answer(after)
    tail = expected + prompt[len(prompt) // 3 :][:160]
    reference = case.odds(after, tail)

    def error() -> float:
        return float((np.exp(reference) * (reference - case.odds(after, tail))).sum(1).mean())

    def bytes_to_store(line: str, **options: Any) -> int:
        earlier = store.stats()["bytes"]
        with pykvseq.attach(llm, folder, **options):
            case.answer(line, 1)
        return int(store.stats()["bytes"] - earlier)

    def text(tokens: list[int]) -> str:
        return repr(llm.detokenize(tokens).decode(errors="replace")[:32])

    pykvseq.attach(llm, folder).close()  # makes the index and the root
    first = bytes_to_store(before)
    with pykvseq.attach(llm, folder, reuse_edits=True) as cache:
        answer, n_reused = case.answer(after), cache.restored_tokens
        row: dict[str, Any] = {"evaluated %": 100 - 100 * n_reused / len(prompt), "KL, reused": error()}
    store.purge()
    bytes_to_store(before, deltas=True)
    row["delta %"] = 100 * bytes_to_store(after, deltas=True) / first
    bytes_to_store(after)
    for name, deltas in (("delta", True), ("alone", False)):
        with pykvseq.attach(llm, folder, deltas=deltas):
            row[f"KL, {name}"] = error()
        with pykvseq.attach(llm, folder, deltas=deltas):
            began = time.perf_counter()
            case.answer(after, 1)
            row[f"seconds, {name}"] = time.perf_counter() - began
    llm.reset()
    llm.eval(prompt[:-1])
    round_cache(llm, "q5_0")
    row["KL, q5_0"] = error()
    return row | {"answer, prefilled": text(expected), "answer, reused": text(answer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="one that takes ChatML")
    parser.add_argument("--text", type=Path, help="the rest of the system prompt; default: Python's reference manual")
    parser.add_argument("--only", nargs="+", choices=CASES)
    flags = parser.parse_args()
    llm = llama_cpp.Llama(
        str(flags.model or models.fetch()),
        n_ctx=2304,
        logits_all=True,
        flash_attn=True,
        n_threads=os.cpu_count(),
        verbose=False,
    )
    lines = (flags.text.read_text() if flags.text else PROSE)[:6000].splitlines(keepends=True)
    body, rows = "".join(line for line in lines if "current time" not in line and "<|" not in line), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.only or CASES:
            before, after, *rest = CASES[name]
            rows.append({"edit": name} | measure(Case(llm, body, *rest), before, after, empty_cache(Path(scratch))))
    print_table(rows)


if __name__ == "__main__":
    main()
