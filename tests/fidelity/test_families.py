"""A restore is right for every kind of attention, as llama.cpp's own `test-llama-archs` writes it, and cache type."""

import collections
from typing import NamedTuple

import gguf
import pytest
import zstandard
from support.architectures import judge_in_child, write_models
from support.command import report, restored
from support.fidelity import kl, log_probabilities
from support.llama import load, sequence_buffer, set_sequence, state_of
from support.marks import in_full
from support.paths import ROOT
from support.texts import letters

import pykvseq


class Family(NamedTuple):
    what_is_special: str
    rewinds: bool
    verdict: str = "predictive"


# One architecture for each way of keeping state.
FAMILIES = {
    "llama": Family("grouped attention, normal RoPE", rewinds=True),
    "qwen3": Family("NeoX RoPE", rewinds=True),
    "stablelm": Family("partial RoPE", rewinds=True),
    "qwen2vl": Family("M-RoPE", rewinds=True),
    "smollm3": Family("RoPE in some layers", rewinds=True),
    "gpt2": Family("no RoPE", rewinds=True),
    "deepseek2": Family("MLA", rewinds=True),
    "gemma2": Family("sliding window", rewinds=False),
    "jamba": Family("hybrid", rewinds=False),
    "qwen35": Family("hybrid with M-RoPE", rewinds=False),
    "kimi-linear": Family("hybrid with MLA", rewinds=False),
    "mamba2": Family("recurrent", rewinds=False, verdict="lossless only"),
}

FLOAT_TYPES = ["f32", "bf16"]
QUANTIZED_TYPES = ["q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl"]


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_restore_is_exact_and_a_misplaced_one_is_not(tmp_path, architecture):
    model = write_models(tmp_path, f"^{architecture}$")[0]
    found = judge_in_child(model, tmp_path)
    assert found["verdict"] == FAMILIES[architecture].verdict
    assert found["rewinds"] == FAMILIES[architecture].rewinds


@pytest.mark.full
def test_the_table_of_architectures(tmp_path):
    verdicts = collections.defaultdict(set)
    for model in write_models(tmp_path, ".*"):
        architecture, _, _variant = model.stem.rpartition("-")
        verdicts[architecture].add(judge_in_child(model, tmp_path)["verdict"])
    assert FAMILIES.keys() < verdicts.keys()

    # Each row of the table starts with a verdict, and lists the architectures that have it.
    lines = (ROOT / "docs" / "models.md").read_text().splitlines()
    rows = [line.removeprefix("| ") for line in lines if line.startswith("| ")]
    for architecture, found in verdicts.items():
        its_rows = [row for row in rows if f"`{architecture}`" in row]
        assert any(row.lower().startswith(tuple(found)) for row in its_rows), architecture


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_attention_beside_other_state_can_be_calibrated(small, family):
    model = small(family)
    assert report("calibrate", "-m", model, "-c", 512, "--tokens", 512)["profile_bytes"] > 0
    assert restored(model, letters(200)) == 0
    assert restored(model, letters(200)) == 199


@pytest.mark.full
def test_a_window_is_coded_and_calibrated(tiny, text):
    model = tiny("gemma3")
    llm = load(model, logits_all=True)
    tokens = llm.tokenize(text(40).encode())
    prefix, tail = tokens[:16], tokens[16:]  # all of the prefix is in the window, which five of the six layers have
    llm.eval(prefix)
    state = sequence_buffer(llm)
    reference = log_probabilities(llm, tail)
    uncalibrated = pykvseq.compress(state, model)
    assert len(uncalibrated) < 0.7 * len(pykvseq.compress(state, model, "lossless"))

    profile = report("calibrate", "-m", model, "-c", 512, "--tokens", 2048)["profile"]
    assert "kvseq.window_geometry" in gguf.GGUFReader(profile).fields
    for packed in (uncalibrated, pykvseq.compress(state, model)):
        set_sequence(llm, pykvseq.decompress(packed, model), prefix)
        assert 0 < kl(reference, log_probabilities(llm, tail)) < 0.005


def cache_options(cache_type):
    number = gguf.GGMLQuantizationType[cache_type.upper()].value
    return {"flash_attn": True, "type_k": number, "type_v": number}


@pytest.mark.parametrize("cache_type", FLOAT_TYPES + QUANTIZED_TYPES)
def test_every_cache_type_round_trips(small, cache_type):
    state = state_of(small(), letters(300), **cache_options(cache_type))
    assert pykvseq.decompress(pykvseq.compress(state, small(), "lossless"), small()) == state
    at_high = pykvseq.decompress(pykvseq.compress(state, small(), "high"), small())
    assert len(at_high) == len(state)
    # Without a profile, a quantized cache is stored losslessly at any level.
    assert (at_high == state) == (cache_type in QUANTIZED_TYPES)


@pytest.mark.parametrize("cache_type", ["bf16", "q8_0", *in_full("f32", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl")])
def test_every_cache_type(model, text, cache_type):
    llm = load(model, n_ctx=512, logits_all=True, **cache_options(cache_type))
    tokens = llm.tokenize(text(330).encode())
    prefix, tail = tokens[:300], tokens[300:]
    llm.eval(prefix)
    state = sequence_buffer(llm)
    lossless = pykvseq.compress(state, model, "lossless")
    high = pykvseq.compress(state, model, "high")
    assert pykvseq.decompress(lossless, model) == state
    assert len(high) <= len(lossless) < len(zstandard.compress(state, 3))

    if cache_type in QUANTIZED_TYPES:
        assert pykvseq.decompress(high, model) == state
    else:
        reference = log_probabilities(llm, tail)
        set_sequence(llm, pykvseq.decompress(high, model), prefix)
        assert 0 < kl(reference, log_probabilities(llm, tail)) < 0.008
