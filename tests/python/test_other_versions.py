"""`attach` works with versions of llama-cpp-python other than the pinned one, through their own state functions."""

import json
import os

import pytest
from support.command import restored
from support.edits import FIRST, LATER, MAX_EVALUATED_AFTER_AN_EDIT, policy
from support.marks import in_full
from support.paths import BUILD
from support.processes import python
from support.texts import letters

# The first is the pinned version under another name, so that CI compiles no second llama.cpp.
VERSIONS = ["0.3.999", *in_full("0.3.16", "0.3.27")]
# This names a folder with another version, to take the first one's place.
CHOSEN = os.environ.get("KVSEQ_TEST_LLAMA_CPP_PYTHON")

# It runs each prompt in turn, and prints how many tokens were restored and evaluated, and how far the logits are from
# those of a Llama with no cache.
RUNS_PROMPTS = """
import json, sys, llama_cpp, numpy as np, pykvseq
model, options, prompts = json.loads(sys.argv[1])

def logits(llm, prompt):
    llama_cpp.llama_perf_context_reset(llm.ctx)
    next(llm.generate(llm.tokenize(prompt.encode()), temp=0))
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).copy()

load = lambda: llama_cpp.Llama(model, n_ctx=1024, verbose=False, **options)
llm = load()
cache = pykvseq.attach(llm, level="lossless")
results = []
for prompt in prompts:
    found = logits(llm, prompt)
    n_evaluated = llama_cpp.llama_perf_context(llm.ctx).n_p_eval
    results.append([cache.restored_tokens, n_evaluated, float(abs(found - logits(load(), prompt)).max())])
print(json.dumps(results))
"""


@pytest.fixture(params=VERSIONS)
def run_program(request):
    """run_program(text, *arguments) runs Python with that version."""
    version = request.param
    installed = CHOSEN if CHOSEN and version == VERSIONS[0] else BUILD / f"llama-cpp-python-{version}"
    env = {"PYTHONPATH": str(installed)}
    if version == VERSIONS[0]:
        opening = f"import llama_cpp; llama_cpp.__version__ = {version!r}\n"
    else:
        opening = f"import llama_cpp; assert llama_cpp.__version__ == {version!r}\n"
    return lambda text, *arguments: python(opening + text, *arguments, env=env)


def run_prompts(run_program, model, *prompts, **options):
    """Return how many tokens of each prompt were restored."""
    done = run_program(RUNS_PROMPTS, json.dumps([str(model), options, prompts]))
    assert "kvseq:" not in done.stderr
    results = json.loads(done.stdout)
    assert max(gap for *_, gap in results) < 0.02
    return [n_restored for n_restored, *_ in results], [n_evaluated for _, n_evaluated, _ in results]


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2", "mamba"])
def test_it_restores_across_a_restart_and_rewinds_only_where_it_can(run_program, small, family):
    assert run_prompts(run_program, small(family), letters(300))[0] == [0]
    fork = letters(200) + "0123456789"
    n_restored, n_evaluated = run_prompts(run_program, small(family), letters(320), fork)
    assert n_restored[0] == 300
    assert n_evaluated[0] <= 20
    if family != "gemma3":  # Older versions save all of a window's cells, and so can rewind it.
        assert (n_evaluated[1] <= 10) == (family == "llama")


@pytest.mark.parametrize("flash_attn", [False, True])
def test_it_shares_entries_with_the_command(run_program, small, flash_attn):
    restored(small(), letters(100), "--level", "lossless")
    assert run_prompts(run_program, small(), letters(200), flash_attn=flash_attn)[0] == [100]
    assert restored(small(), letters(210)) == 200


def test_its_rope_settings_keep_entries_apart(run_program, small):
    restored(small(), letters(100), "--level", "lossless")
    assert run_prompts(run_program, small(), letters(100), rope_freq_base=9990)[0] == [0]
    assert restored(small(), letters(100), "--rope-freq-base", 9990) == 99


def test_a_real_models_chat_goes_on_after_a_restart(run_program, any_model, text):
    program = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], n_ctx=2048, verbose=False)
cache = pykvseq.attach(llm)
llm.create_chat_completion([{"role": "user", "content": sys.argv[2]}], max_tokens=1)
print(cache.restored_tokens)
"""
    counts = [int(run_program(program, any_model, text(300)).stdout) for _ in range(2)]
    assert counts[0] == 0
    assert counts[1] > 300


def test_it_reuses_the_kv_after_an_edit(run_program, model, text):
    program = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], n_ctx=1024, verbose=False)
cache = pykvseq.attach(llm, reuse_edits=True)
llm(sys.argv[2], max_tokens=1)
print(llama_cpp.llama_perf_context(llm.ctx).n_p_eval)
"""
    counts = [int(run_program(program, model, policy(opening, text(400))).stdout) for opening in (FIRST, LATER)]
    assert counts[0] > 400
    assert counts[1] <= MAX_EVALUATED_AFTER_AN_EDIT


def test_ctrl_c_during_a_restore_is_not_lost(run_program, small):
    restored(small(), letters(100))
    program = """
import signal, sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], verbose=False)
cache = pykvseq.attach(llm)
set_data = llama_cpp.llama_state_seq_set_data
llama_cpp.llama_state_seq_set_data = lambda *arguments: signal.raise_signal(signal.SIGINT) or set_data(*arguments)
try:
    llm(sys.argv[2], max_tokens=1)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_program(program, small(), letters(100)).stdout == "interrupted\n"
