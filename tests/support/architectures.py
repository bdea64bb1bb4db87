"""Tries one of llama.cpp's architectures through kvseq.h, in a process of its own, where a crash is only a failure.

In tests/, `python -m support.architectures MODEL.gguf FOLDER` prints the verdict as JSON.
"""

import json
import sys

import llama_cpp
import numpy as np

import pykvseq
from pykvseq import _native
from pykvseq._native import ffi, lib
from support.c_api import attach_context
from support.llama import token_array
from support.paths import BUILD
from support.processes import call, interpreter

N_TOKENS = 90
MODEL_WRITER = BUILD / "server" / "bin" / "test-llama-archs"
SEQUENCE = 0
NO_TIMEOUT = -1


def write_models(folder, pattern):
    """Have llama.cpp write a random model of each architecture whose name matches, and return their paths."""
    call(MODEL_WRITER, "-a", pattern, "-s", 1, "-o", folder)
    return sorted(folder.glob("*.gguf"))


def judge_in_child(model, folder, env=None):
    """Return the verdict of a new process, with what llama.cpp said there as its "log"."""
    done = interpreter("-m", "support.architectures", model, folder / model.stem, env=env, timeout=None)
    return json.loads(done.stdout) | {"log": done.stderr}


class Host:
    """A context and its cache. Making another is a restart."""

    def __init__(self, path, model, folder, level):
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = 256
        params.n_threads = 1
        params.n_threads_batch = 1
        self.context = llama_cpp.llama_init_from_model(model, params)
        if not self.context:
            raise pykvseq.ModelError("llama.cpp makes no context for it")
        self.n_vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        self.cache = attach_context(self.context, params, model=path, directory=folder, level=level)

    def prefill(self, prompt):
        """Return how many tokens were evaluated, and the logits after them.

        The last token is a batch of its own, as it is after a hit, so that the logits can be compared exactly.
        """
        _native.check(lib.kvseq_begin(self.cache, SEQUENCE, ffi.NULL, prompt, len(prompt), 0))
        step = ffi.new("kvseq_step *")
        n_held = 0
        n_evaluated = 0
        while n_held < len(prompt):
            _native.check(lib.kvseq_advance(self.cache, SEQUENCE, n_held, NO_TIMEOUT, step))
            n_held = min(step.stop, max(len(prompt) - 1, step.n_ready + 1))
            tokens = token_array(prompt[step.n_ready : n_held])
            assert llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(tokens))) == 0
            n_evaluated += len(tokens)
        _native.check(lib.kvseq_save(self.cache, SEQUENCE, prompt, len(prompt)))
        _native.check(lib.kvseq_flush(self.cache, NO_TIMEOUT))
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return n_evaluated, np.ctypeslib.as_array(logits, (self.n_vocabulary,)).copy()


def judge(path, folder):
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    if not model:
        raise pykvseq.ModelError("llama.cpp cannot load it")

    host = Host(path, model, folder, "lossless")
    prompt = np.random.default_rng(0).integers(0, host.n_vocabulary, N_TOKENS).tolist()
    shifted_prompt = prompt[1:]  # the same tokens, each one position early
    n_evaluated, prefilled = host.prefill(prompt)
    assert n_evaluated == N_TOKENS
    assert np.isfinite(prefilled).all()
    host.prefill(shifted_prompt)

    store = pykvseq.Store(folder)
    for _tier in ("raw", "compressed"):
        host = Host(path, model, folder, "lossless")
        n_evaluated, restored = host.prefill(prompt)
        assert n_evaluated == 1
        assert np.array_equal(restored, prefilled)
        store.compact()
    # This shows that the logits depend on the state, so that the comparison above could have failed.
    n_evaluated, shifted = host.prefill(shifted_prompt)
    assert n_evaluated == 1
    assert not np.array_equal(shifted, prefilled)

    saved_for_one_prompt = store.stats()["bytes_saved_by_coding"] / 2
    store.purge()
    Host(path, model, folder, "high").prefill(prompt)
    store.compact()
    n_evaluated, lossy = Host(path, model, folder, "high").prefill(prompt)
    assert n_evaluated == 1
    assert np.linalg.norm(lossy - prefilled) <= 0.1 * np.linalg.norm(prefilled)

    is_lossy = store.list()["entries"][0]["level"] == "high"
    is_smaller = store.stats()["bytes_saved_by_coding"] > saved_for_one_prompt
    return {
        "verdict": "predictive" if is_lossy and is_smaller else "lossless only",
        "rewinds": bool(lib.kvseq_can_rewind(host.cache)),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(judge(*sys.argv[1:])))
    except (pykvseq.ModelError, pykvseq.ArgumentError) as error:
        print(json.dumps({"verdict": "refused", "reason": str(error)}))
