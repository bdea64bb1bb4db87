"""Unpatched builds of llama-server, and ways to look at `kvseq serve` from outside."""

import math
import os
import subprocess
from pathlib import Path

import pytest
from llama_server import PROGRAM, serving, stock_program

from support.marks import in_full
from support.processes import call
from support.server import post

# CI runs the first. KVSEQ_TEST_LLAMA_SERVER names a program to take its place.
USUAL_BUILD = "9222"
BUILDS = [USUAL_BUILD, *in_full("7126", "8224", "pinned")]

ROUNDING = 0.005  # in a log probability


def usual_program():
    """Without conda-forge's build, this is the patched server, which is upstream's as long as its cache is off."""
    if chosen := os.environ.get("KVSEQ_TEST_LLAMA_SERVER"):
        return Path(chosen)
    return stock_program(USUAL_BUILD) if stock_program(USUAL_BUILD).exists() else PROGRAM


def program_of(build):
    return usual_program() if build == USUAL_BUILD else stock_program(build)


def help_of(program):
    return call(program, "--help").stdout


def require_flag(program, flag):
    if flag not in help_of(program):
        pytest.skip(f"this build has no {flag}")


def ask(server, prompt, **fields):
    """Return the timings of one token's completion, with the likeliest tokens' `logprobs` by id, and the `slot`."""
    body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "temperature": 0, "logit_bias": [[" jam", 100]]}
    result = post(server, "/completion", body | fields)
    logprobs = {each["id"]: each["logprob"] for each in result["completion_probabilities"][0]["top_logprobs"]}
    return result["timings"] | {"logprobs": logprobs, "slot": result["id_slot"]}


def prefill(program, model, prompts, *flags, **fields):
    """Return what a server with no cache predicts for each prompt, from scratch."""
    with serving(model, *flags, "-t", 1, program=program, kvseq=False) as server:
        return [ask(server, prompt, cache_prompt=False, **fields) for prompt in prompts]


def gap(expected, found):
    """Return the largest difference in the log probabilities of the ten likeliest tokens."""
    likeliest = list(expected["logprobs"].items())[:10]
    return max(abs(logprob - found["logprobs"].get(token, -math.inf)) for token, logprob in likeliest)


def said(server):
    """Return the proxy's own lines of the log."""
    return [line for line in server.log.splitlines() if line.startswith("kvseq: ")]


def child_of(server):
    """Return the process id of the llama-server behind the proxy, and the private folder of its socket."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,ppid=,args="], capture_output=True, text=True, check=True)
    for line in listing.stdout.splitlines():
        pid, parent, *command = line.split()
        if int(parent) == server.process.pid and command[-1].endswith(".sock"):
            return int(pid), Path(command[-1]).parent
    raise AssertionError("the proxy has no child")


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def rows(first, last):
    """Return lines of about 15 tokens each."""
    return "\n".join(f"Shelf {i} holds {i * 7 % 90} jars of plum jam." for i in range(first, last))
