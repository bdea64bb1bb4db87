"""What an edit near the top of a prompt costs, and what --reuse-edits gets wrong. The model must take ChatML.

Each case puts a line into a system prompt, stores that prompt, edits the line, and asks about it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import llama_cpp
import numpy as np
from harness.bench import Bench
from harness.commands import seconds_to
from harness.host import N_NEXT, kl_divergences
from harness.machine import N_CORES
from numpy.typing import NDArray
from quantized_cache import round_cache
from report.results import Row, Tables

import pykvseq

N_CTX = 2304
N_ANSWER_TOKENS = 24
N_SHOWN_CHARACTERS = 32


@dataclass(frozen=True)
class Edit:
    name: str
    old_line: str
    new_line: str
    question: str
    answer_start: str = ""
    later_line: str = ""


EDITS = (
    Edit(
        name="timestamp",
        old_line="The current time is 2024-05-15 15:00:00 EST.",
        new_line="The current time is 2025-11-03 09:41:27 EST.",
        question="What is the current time?",
        answer_start="The current time is",
    ),
    Edit(
        name="longer timestamp",
        old_line="The current time is 2024-05-15 15:00 EST.",
        new_line="The current time is 2025-11-03 09:41:27 EST.",
        question="What is the current time?",
        answer_start="The current time is",
    ),
    Edit(
        name="name",
        old_line="The user's name is Maria.",
        new_line="The user's name is Bartholomew.",
        question="What is my name?",
        answer_start="Your name is",
    ),
    Edit(
        name="negation",
        old_line="Always answer in French.",
        new_line="Never answer in French.",
        question="Hello! Who are you?",
    ),
    Edit(
        name="fact used later",
        old_line="The airport code of our hub is JFK.",
        new_line="The airport code of our hub is LHR.",
        later_line="All lost bags go to the city of our hub.",
        question="To which city do lost bags go?",
        answer_start="Lost bags go to the city of",
    ),
)


class Trial:
    """One edit, with what the model answers and predicts when the edited prompt is prefilled."""

    def __init__(self, bench: Bench, llm: llama_cpp.Llama, edit: Edit, body: str) -> None:
        def tokenize(line: str) -> list[int]:
            prompt = (
                f"<|im_start|>system\n{line}\n\n{body}\n{edit.later_line}<|im_end|>\n"
                f"<|im_start|>user\n{edit.question}<|im_end|>\n"
                f"<|im_start|>assistant\n{edit.answer_start}"
            )
            return llm.tokenize(prompt.encode(), special=True)

        self._llm = llm
        self._cache = bench.empty_cache()
        self._store = pykvseq.Store(self._cache)
        self._old_prompt = tokenize(edit.old_line)
        self._new_prompt = tokenize(edit.new_line)
        llm.reset()
        self._prefilled_answer = self._generate(self._new_prompt, N_ANSWER_TOKENS)
        quote_start = len(self._new_prompt) // 3
        self._continuation = self._prefilled_answer + self._new_prompt[quote_start : quote_start + N_NEXT]
        self._expected = self._log_probabilities()

    def measure(self) -> Row:
        kl_of_q5_0 = self._kl_after_rounding("q5_0")

        pykvseq.attach(self._llm, self._cache).close()  # The index and the root must not count as the prompt's bytes.
        first_copy_bytes = self._store_prompt(self._old_prompt, deltas=False)
        with pykvseq.attach(self._llm, self._cache, reuse_edits=True) as cache:
            reused_answer = self._generate(self._new_prompt, N_ANSWER_TOKENS)
            n_reused = cache.restored_tokens
            kl_reused = self._kl()

        self._store.purge()
        self._store_prompt(self._old_prompt, deltas=True)
        delta_bytes = self._store_prompt(self._new_prompt, deltas=True)
        self._store_prompt(self._new_prompt, deltas=False)
        kl_alone, seconds_alone = self._restore(deltas=False)
        kl_delta, seconds_delta = self._restore(deltas=True)
        return {
            "KL, q5_0": kl_of_q5_0,
            "KL, stored alone": kl_alone,
            "first token, alone s": seconds_alone,
            "delta's bytes %": 100 * delta_bytes / first_copy_bytes,
            "KL, as a delta": kl_delta,
            "first token, delta s": seconds_delta,
            "reuse evaluates %": 100 - 100 * n_reused / len(self._new_prompt),
            "KL, reused": kl_reused,
            "answer, prefilled": self._quote(self._prefilled_answer),
            "answer, reused": self._quote(reused_answer),
        }

    def _generate(self, prompt: list[int], n_tokens: int = 1) -> list[int]:
        return list(itertools.islice(self._llm.generate(prompt, temp=0), n_tokens))

    def _log_probabilities(self) -> NDArray[np.float32]:
        """Return the predictions along the continuation, after the edited prompt."""
        self._generate(self._new_prompt)
        self._llm.eval(self._continuation)
        end = self._llm.n_tokens
        return llama_cpp.Llama.logits_to_logprobs(self._llm.scores[end - len(self._continuation) : end])

    def _kl(self) -> float:
        return float(kl_divergences(self._expected, self._log_probabilities()).mean())

    def _kl_after_rounding(self, cache_type: str) -> float:
        self._llm.reset()
        self._llm.eval(self._new_prompt[:-1])
        round_cache(self._llm, cache_type)
        return self._kl()

    def _store_prompt(self, prompt: list[int], *, deltas: bool) -> int:
        """Prefill and store a prompt, and return the bytes by which the store grew."""
        bytes_before = self._store.stats()["bytes"]
        with pykvseq.attach(self._llm, self._cache, deltas=deltas):
            self._generate(prompt)
        return int(self._store.stats()["bytes"] - bytes_before)

    def _restore(self, *, deltas: bool) -> tuple[float, float]:
        """Return the KL of the stored, edited prompt, and the seconds to its first token."""
        with pykvseq.attach(self._llm, self._cache, deltas=deltas):
            kl = self._kl()
        with pykvseq.attach(self._llm, self._cache, deltas=deltas):
            seconds = seconds_to(self._generate, self._new_prompt)
        return kl, seconds

    def _quote(self, tokens: list[int]) -> str:
        text = self._llm.detokenize(tokens).decode(errors="replace")[:N_SHOWN_CHARACTERS]
        return f"`{text.replace('`', '')!r}`"


def measure(bench: Bench) -> Tables:
    llm = llama_cpp.Llama(
        str(bench.model), n_ctx=N_CTX, logits_all=True, flash_attn=True, n_threads=N_CORES, verbose=False
    )
    # The body must not answer a question itself, or hold a control token.
    lines = bench.text.content[: bench.size(6000, quick=1200)].splitlines(keepends=True)
    body = "".join(line for line in lines if "current time" not in line and "<|" not in line)
    edits = EDITS[: bench.size(len(EDITS), quick=1)]
    rows = [{"edit": edit.name} | Trial(bench, llm, edit, body).measure() for edit in edits]
    return {"edits": bench.table(rows)}
