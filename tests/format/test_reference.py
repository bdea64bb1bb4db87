"""docs/format.md is the format: a decoder written from it gets the same bytes from what this build writes."""

import llama_cpp
import pytest
from format import reference
from support.llama import state_of
from support.texts import PROSE

import pykvseq

QUANTIZED = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q4_0}


@pytest.mark.parametrize(
    ("family", "level", "options"),
    [
        ("llama", "lossless", {}),
        ("llama", "lossless", QUANTIZED),
        ("llama", "high", {}),
        ("llama", "compact", {"flash_attn": True}),
        ("mamba", "high", {}),
        ("lfm2", "high", {}),
        ("gemma3", "high", {}),
    ],
)
def test_without_a_profile(small, family, level, options):
    model = small(family)
    packed = pykvseq.compress(state_of(model, PROSE[:300], **options), model, level)
    assert reference.decompress(packed) == pykvseq.decompress(packed, model)


def test_with_a_profile(any_profile, any_model, text):
    packed = pykvseq.compress(state_of(any_model, text(270)), any_model)
    assert pykvseq.inspect(packed)["profile"] in any_profile.name
    assert reference.decompress(packed, any_profile) == pykvseq.decompress(packed, any_model)


def test_direct_values_are_predicted_from_the_joint_ones(small, small_profile, monkeypatch):
    """K and V are linear in one narrow stream, so the joint values hold much of the others."""
    across_stages = reference.across_stages
    ratios = []

    def compare_energies(y, m, last_summary, maps, stage):
        vectors, summary = across_stages(y, m, last_summary, maps, stage)
        left = y[:, len(maps["axis_scale"]) :]
        predicted = reference.product(maps["direct_mix"], *summary, maps["direct_scale"], g=4)
        ratios.append(left.var() / (left + predicted).var())
        return vectors, summary

    monkeypatch.setattr(reference, "across_stages", compare_energies)
    reference.decompress(pykvseq.compress(state_of(small(), PROSE[:300]), small()), small_profile)
    assert max(ratios) < 0.9
