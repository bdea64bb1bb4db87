"""Raw and independent chunks of an earlier release still restore, and compress. Never change their files."""

import shutil

import pytest
from golden.write_raw_tier import COLD_PROMPT, HOT_PROMPT, NEW_PROMPT
from support.command import report
from support.fidelity import kl, log_probabilities
from support.llama import load, prefilled
from support.paths import TESTS
from support.records import Record, stored

import pykvseq


@pytest.mark.parametrize("is_compacted", [False, True])
def test_every_prompt_restores_as_it_was_computed(small, store, is_compacted):
    shutil.copytree(TESTS / "golden" / "raw-tier", store)
    assert {chunk.stored_kind for chunk in stored(store)} == {Record.RAW, Record.INDEPENDENT}
    assert report("cache", "verify")["repairs"] == []
    if is_compacted:
        assert report("cache", "compact")["hot_bytes"] == 0

    llm = load(small(), logits_all=True)
    for prompt in (HOT_PROMPT, COLD_PROMPT, NEW_PROMPT):
        tokens = llm.tokenize(prompt.encode())
        llm.reset()
        llm.eval(tokens)
        after_a_prefill = log_probabilities(llm, tokens[:20])
        with pykvseq.attach(llm):
            assert prefilled(llm, prompt) == 1
        assert kl(after_a_prefill, log_probabilities(llm, tokens[:20])) < 0.005
