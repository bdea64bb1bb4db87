"""A model in this process, through llama-cpp-python, and the measure of fidelity that all sections use."""

from __future__ import annotations

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray
from report.results import BenchError

from harness.machine import N_CORES

# As in `kvseq measure`, KL is over the text's next tokens, and then over a quotation from deep inside the prompt.
N_NEXT = 160
N_QUOTED = 96
N_CONTINUATION = N_NEXT + N_QUOTED


class Host:
    """A loaded model with one sequence. It keeps nothing across restarts; peers/hosts.py has hosts that do."""

    def __init__(self, model: Path, n_ctx: int, cache_type: str = "f16", flash_attention: bool = True) -> None:
        ggml_type = getattr(llama_cpp, f"GGML_TYPE_{cache_type.upper()}")
        self.llm = llama_cpp.Llama(
            str(model),
            n_ctx=n_ctx,
            flash_attn=flash_attention,
            type_k=ggml_type,
            type_v=ggml_type,
            n_threads=N_CORES,
            verbose=False,
        )

    def ask(self, prompt: list[int]) -> None:
        """Get the first token after the prompt."""
        self.llm(prompt, max_tokens=1, temperature=0)  # type: ignore[arg-type]

    def prefill(self, prompt: list[int]) -> None:
        """Evaluate the whole prompt in an empty context."""
        self.llm.reset()
        self.llm.eval(prompt)

    def persist(self, conversation: str) -> None:
        """Wait until what the context holds is on disk."""

    def close(self) -> None:
        self.llm.close()

    def held_tokens(self) -> list[int]:
        tokens: list[int] = self.llm.input_ids[: self.llm.n_tokens].tolist()
        return tokens

    def n_evaluated(self) -> int:
        """Return llama.cpp's own count of the tokens that it has evaluated."""
        counts = llama_cpp.llama_perf_context(self.llm.ctx)
        return int(counts.n_p_eval + counts.n_eval)

    def logits_after(self, position: int, tokens: list[int]) -> NDArray[np.float32]:
        """Cut the context at `position`, evaluate `tokens` there, and return the logits that follow each."""
        self.llm._ctx.kv_cache_seq_rm(-1, position, -1)
        self.llm._batch.set_batch(tokens, position, logits_all=True)
        self.llm._ctx.decode(self.llm._batch)
        return np.ctypeslib.as_array(self.llm._ctx.get_logits(), (len(tokens), self.llm.n_vocab())).copy()

    def save(self, path: Path) -> None:
        """Write llama.cpp's sequence file, which llama-server calls a slot file."""
        tokens = self.held_tokens()
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if not llama_cpp.llama_state_seq_save_file(self.llm.ctx, bytes(path), 0, array, len(tokens)):
            raise BenchError(f"llama.cpp could not write {path}")

    def load(self, path: Path) -> None:
        array = (llama_cpp.llama_token * self.llm.n_ctx())()
        count = ctypes.c_size_t()
        if not llama_cpp.llama_state_seq_load_file(
            self.llm.ctx, bytes(path), 0, array, len(array), ctypes.byref(count)
        ):
            raise BenchError(f"llama.cpp refused {path}")
        self.set_held_tokens(array[: count.value])

    def set_held_tokens(self, tokens: list[int]) -> None:
        """Tell llama-cpp-python which tokens the context holds, after a state was loaded behind its back."""
        self.llm.input_ids[: len(tokens)] = tokens
        self.llm.n_tokens = len(tokens)


def kl_divergences(reference: NDArray[np.float32], changed: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the KL divergence at each position, from two arrays of log-probabilities."""
    divergences: NDArray[np.float32] = (np.exp(reference) * (reference - changed)).sum(axis=1)
    return divergences


class Reference:
    """What the model predicts after an untouched prompt, to compare changed states with."""

    def __init__(self, host: Host, tokens: list[int], n_prompt: int) -> None:
        """`host` must hold the first `n_prompt` of `tokens`, and `N_NEXT` more must follow them."""
        if len(tokens) < n_prompt + N_NEXT:
            raise BenchError(f"a text has {len(tokens)} tokens, and this needs {n_prompt + N_NEXT}")
        quote_start = n_prompt * 3 // 10
        self._n_prompt = n_prompt
        self._continuation = tokens[n_prompt : n_prompt + N_NEXT] + tokens[quote_start : quote_start + N_QUOTED]
        self._expected = self._log_probabilities(host)

    def _log_probabilities(self, host: Host) -> NDArray[np.float32]:
        return llama_cpp.Llama.logits_to_logprobs(host.logits_after(self._n_prompt, self._continuation))

    def compare(self, host: Host) -> dict[str, float]:
        """Return the mean KL of the state that `host` holds: over the whole continuation, and over the quotation."""
        divergences = kl_divergences(self._expected, self._log_probabilities(host))
        return {"KL": float(divergences.mean()), "quote KL": float(divergences[N_NEXT:].mean())}
