"""Tries one of llama.cpp's architectures through kvseq.h, in a process of its own, and prints the verdict.

python tests/architectures.py MODEL.gguf FOLDER
"""

import ctypes
import json
import os
import subprocess
import sys

import llama_cpp
import numpy as np
from support import ROOT

import pykvseq
from pykvseq import _native
from pykvseq._native import ffi, lib

LENGTH = 90
WRITER = ROOT / "build" / "server" / "bin" / "test-llama-archs"


def write_models(folder, pattern):
    subprocess.run([WRITER, "-a", pattern, "-s", "1", "-o", folder], check=True, capture_output=True)
    return sorted(folder.glob("*.gguf"))


class Host:
    """A context and its cache. Making another is a restart."""

    def __init__(self, path, model, folder, level):
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
        self.context = llama_cpp.llama_init_from_model(model, params)
        if not self.context:
            raise pykvseq.ModelError("llama.cpp makes no context for it")
        self.n_vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        handle = ffi.new("kvseq_cache **")
        _native.check(
            lib.kvseq_attach(
                _native.options(model=path, directory=folder, level=level),
                ffi.cast("struct llama_context *", self.context),
                ffi.cast("struct llama_context_params *", ctypes.addressof(params)),
                handle,
            )
        )
        self.cache = handle[0]

    def read(self, prompt):
        """Return how many tokens were evaluated, and the logits after them. The last token goes alone."""
        _native.check(lib.kvseq_begin(self.cache, 0, ffi.NULL, prompt, len(prompt), 0))
        step, n_held, n_evaluated = ffi.new("kvseq_step *"), 0, 0
        while n_held < len(prompt):
            _native.check(lib.kvseq_advance(self.cache, 0, n_held, -1, step))
            n_held = min(step.stop, max(len(prompt) - 1, step.n_ready + 1))
            tokens = (llama_cpp.llama_token * (n_held - step.n_ready))(*prompt[step.n_ready : n_held])
            assert llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(tokens))) == 0
            n_evaluated += len(tokens)
        _native.check(lib.kvseq_save(self.cache, 0, prompt, len(prompt)))
        _native.check(lib.kvseq_flush(self.cache, -1))
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return n_evaluated, np.ctypeslib.as_array(logits, (self.n_vocabulary,)).copy()


def judge(path, folder):
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    if not model:
        raise pykvseq.ModelError("llama.cpp cannot load it")
    host = Host(path, model, folder, "lossless")
    prompt = np.random.default_rng(0).integers(0, host.n_vocabulary, LENGTH).tolist()
    misplaced = prompt[1:]  # the same tokens, each one position early
    (n_cold, unstored), _ = host.read(prompt), host.read(misplaced)
    host = Host(path, model, folder, "lossless")
    (n_warm, restored), (n_misplaced, wrong) = host.read(prompt), host.read(misplaced)
    assert (n_cold, n_warm, n_misplaced) == (LENGTH, 1, 1)
    assert np.isfinite(unstored).all()
    assert np.array_equal(restored, unstored)
    assert not np.array_equal(wrong, unstored)

    store = pykvseq.Store(folder)
    exact_bytes = store.stats()["bytes_saved_by_coding"]
    store.purge()
    Host(path, model, folder, "high").read(prompt)
    n_warm, coded = Host(path, model, folder, "high").read(prompt)
    assert n_warm == 1
    assert np.linalg.norm(coded - unstored) <= 0.1 * np.linalg.norm(unstored)
    is_coded = (
        store.list()["entries"][0]["level"] == "high" and store.stats()["bytes_saved_by_coding"] > exact_bytes / 2
    )
    return {"verdict": "predictive" if is_coded else "lossless only", "rewinds": bool(lib.kvseq_can_rewind(host.cache))}


def judge_apart(model, folder, env=None):
    """Return the verdict of a new process, with what llama.cpp said there as its "log"."""
    command = sys.executable, __file__, model, folder / model.stem
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, (model.name, done.stderr[-1500:])
    return json.loads(done.stdout) | {"log": done.stderr}


if __name__ == "__main__":
    try:
        print(json.dumps(judge(*sys.argv[1:])))
    except (pykvseq.ModelError, pykvseq.ArgumentError) as error:
        print(json.dumps({"verdict": "refused", "reason": str(error)}))
