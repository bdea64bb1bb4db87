"""docs/format.md is the format: a decoder written from it gets the same bytes."""

import pytest
import reference
from support import load, sequence_buffer

import pykvseq


def state_of(model, prompt, **options):
    llm = load(model, **options)
    llm.eval(llm.tokenize(prompt.encode()))
    return sequence_buffer(llm)


@pytest.mark.parametrize(
    ("family", "level", "options"),
    [
        ("llama", "lossless", {}),
        ("llama", "lossless", {"flash_attn": True, "type_k": 8, "type_v": 2}),
        ("llama", "high", {}),
        ("llama", "compact", {"flash_attn": True}),
        ("mamba", "high", {}),
        ("lfm2", "high", {}),
        ("gemma3", "high", {}),
    ],
)
def test_without_a_profile(tiny, text, family, level, options):
    packed = pykvseq.compress(state_of(tiny(family), text(300), **options), tiny(family), level)
    assert reference.decompress(packed) == pykvseq.decompress(packed, tiny(family))


def test_with_a_profile(profile, model, text):
    packed = pykvseq.compress(state_of(model, text(270)), model)
    assert reference.decompress(packed, profile) == pykvseq.decompress(packed, model)
