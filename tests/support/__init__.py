"""What the tests share: the command, texts, and llama.cpp as a referee."""

import ctypes
import json
import os
import random
import re
import string
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
COMMAND = Path(os.environ.get("KVSEQ_COMMAND") or Path(sysconfig.get_path("scripts")) / "kvseq")

# Python's reference manual, which every installation has.
PROSE = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))


def letters(n_tokens, seed=0):
    """A prompt of that many tokens for a `small` model, which starts every prompt with four of its own."""
    return "".join(random.Random(seed).choices(string.ascii_letters, k=n_tokens - 4))


def in_full(*values):
    """Parameters that only `make test-full` runs."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def build_setting(name):
    """Return what `make sanitized` found for KVSEQ_NAME."""
    cache = (ROOT / "build" / "sanitized" / "CMakeCache.txt").read_text()
    return re.findall(rf"^KVSEQ_{name.upper()}:\w+=(.*)", cache, re.MULTILINE)[0]


def kvseq(*words, status=0, stdin=None, env=None, timeout=900):
    done = subprocess.run(
        [COMMAND, *map(str, words)],
        capture_output=True,
        input=stdin or b"",
        env=os.environ | (env or {}),
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="surrogateescape"), done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def report(*words, **options):
    return json.loads(kvseq(*words, "--json", **options).stdout)


def run(model, prompt, *flags, n=1, **options):
    return report("run", "-m", model, "-f", "-", "-n", n, "--temp", 0, *flags, stdin=prompt.encode(), **options)


def refusal(*words, status=1, **options):
    """Return the one line that a failing command prints."""
    done = kvseq(*words, status=status, **options)
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    return line


def python(program, *words, timeout=300):
    """Run a program in a new interpreter, with the tests' helpers at hand."""
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, words)],
        cwd=ROOT / "tests",
        env=os.environ | {"PYTHONPATH": str(ROOT / "fixtures")},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done


def records(folder):
    return sorted(Path(folder).glob("store/*.rec"), key=lambda path: path.stat().st_size)


def folder_size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def load(model, **options):
    """Return a Llama whose `evaluated` counts the tokens that reach llama.cpp."""
    llm = llama_cpp.Llama(str(model), **{"n_ctx": 1024, "verbose": False, "n_threads": os.cpu_count()} | options)
    decode, counter = llm._ctx.decode, []

    def counting(batch):
        counter.append(batch.n_tokens())
        decode(batch)

    llm._ctx.decode, llm.evaluated = counting, counter
    return llm


def prefilled(llm, prompt):
    """Return how many of the prompt's tokens were evaluated to get the first new one."""
    llm.evaluated.clear()
    llm(prompt, max_tokens=1, temperature=0)
    return sum(llm.evaluated)


def sequence_buffer(llm):
    buffer = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llm.ctx, 0))()
    assert llama_cpp.llama_state_seq_get_data(llm.ctx, buffer, len(buffer), 0) == len(buffer)
    return bytes(buffer)


def save_state(model, path, text, **options):
    """Write the sequence file of a text, and return the Llama that holds it."""
    llm = load(model, **options)
    tokens = llm.tokenize(text.encode())
    llm.eval(tokens)
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    assert llama_cpp.llama_state_seq_save_file(llm.ctx, bytes(path), 0, array, len(tokens))
    return llm


def set_sequence(llm, state, tokens):
    buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
    assert llama_cpp.llama_state_seq_set_data(llm.ctx, buffer, len(buffer), 0) == len(state)
    llm.input_ids[: len(tokens)], llm.n_tokens = tokens, len(tokens)


def log_probabilities(llm, tail):
    """Evaluate `tail` after what a `logits_all` Llama holds."""
    llm.eval(tail)
    return llama_cpp.Llama.logits_to_logprobs(llm.scores[llm.n_tokens - len(tail) : llm.n_tokens])


def kl(reference, other):
    return float((np.exp(reference) * (reference - other)).sum(1).mean())
