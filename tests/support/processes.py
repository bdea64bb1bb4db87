"""Runs programs other than the `kvseq` command."""

import os
import subprocess
import sys

from support.paths import ROOT, TESTS

# A program that takes a model and a prompt. It needs nothing of the checkout.
PRINTS_RESTORED_TOKENS = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], verbose=False)
cache = pykvseq.attach(llm)
llm(sys.argv[2], max_tokens=1)
print(cache.restored_tokens)
"""


def call(*words, env=None, **options):
    """Run a program that must succeed, and return the finished process. `env` adds to the environment."""
    done = subprocess.run(
        list(map(str, words)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )
    assert done.returncode == 0, f"{str(words)[-300:]}\nstatus {done.returncode}\n{done.stderr[-3000:]}"
    return done


def interpreter(*words, env=None, timeout=300, **options):
    """Call a new Python that can import the tests' helpers.

    It starts in tests/, because in the checkout's root it would import the sources of pykvseq, which have no library.
    """
    search_path = {"PYTHONPATH": os.pathsep.join([str(ROOT / "fixtures"), str(TESTS)])}
    return call(sys.executable, *words, cwd=TESTS, env=search_path | (env or {}), timeout=timeout, **options)


def python(program, *arguments, **options):
    """Run the text of a program in a new interpreter."""
    return interpreter("-c", program, *arguments, **options)
