"""Every kind of attention, as llama.cpp's own `test-llama-archs` writes it, and every cache type."""

import ctypes

import gguf
import llama_cpp
import pytest
import tiny_models
import zstandard
from architectures import judge_apart, write_models
from support import ROOT, kl, load, log_probabilities, report, run, sequence_buffer, set_sequence

import pykvseq

# One for each way of keeping state: what is special about it, its verdict, and whether it can rewind.
FAMILIES = {
    "llama": ("grouped attention, normal RoPE", "predictive", True),
    "qwen3": ("NeoX RoPE", "predictive", True),
    "stablelm": ("partial RoPE", "predictive", True),
    "qwen2vl": ("M-RoPE", "predictive", True),
    "smollm3": ("RoPE in some layers", "predictive", True),
    "gpt2": ("no RoPE", "predictive", True),
    "deepseek2": ("MLA", "predictive", True),
    "gemma2": ("sliding window", "predictive", False),
    "jamba": ("hybrid", "predictive", False),
    "qwen35": ("hybrid with M-RoPE", "predictive", False),
    "kimi-linear": ("hybrid with MLA", "predictive", False),
    "mamba2": ("recurrent", "lossless only", False),
}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_restore_is_exact_and_a_misplaced_one_is_not(tmp_path, architecture):
    verdict = judge_apart(write_models(tmp_path, f"^{architecture}$")[0], tmp_path)
    assert (verdict["verdict"], verdict["rewinds"]) == FAMILIES[architecture][1:]


@pytest.mark.full
def test_the_table_of_architectures(tmp_path):
    found = {}
    for model in write_models(tmp_path, ".*"):
        found.setdefault(model.stem.rpartition("-")[0], set()).add(judge_apart(model, tmp_path)["verdict"])
    rows = [line for line in (ROOT / "docs" / "models.md").read_text().splitlines() if line.startswith("| ")]
    for architecture, verdicts in found.items():
        assert any(f"`{architecture}`" in row and row.lower()[2:].startswith(tuple(verdicts)) for row in rows), (
            architecture
        )


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_attention_beside_other_state_can_be_calibrated(tiny, text, family):
    outcome = report("calibrate", "-m", tiny(family), "-c", 512, "--tokens", 512)
    assert outcome["profile_bytes"] > 0
    assert [run(tiny(family), text(200))["cached_tokens"] for _ in range(2)] == [0, 199]


@pytest.mark.full
def test_a_window_is_coded_and_calibrated(tiny, text):
    model, llm = tiny("gemma3"), load(tiny("gemma3"), logits_all=True)
    tokens = llm.tokenize(text(40).encode())
    llm.eval(tokens[:16])  # all of it is in the window, which five of the six layers have
    state = sequence_buffer(llm)
    reference = log_probabilities(llm, tokens[16:])
    uncalibrated = pykvseq.compress(state, model)
    assert len(uncalibrated) < 0.7 * len(pykvseq.compress(state, model, "lossless"))

    profile = report("calibrate", "-m", model, "-c", 512, "--tokens", 2048)["profile"]
    assert "kvseq.window_geometry" in gguf.GGUFReader(profile).fields
    for packed in (uncalibrated, pykvseq.compress(state, model)):
        set_sequence(llm, pykvseq.decompress(packed, model), tokens[:16])
        assert 0 < kl(reference, log_probabilities(llm, tokens[16:])) < 0.005


@pytest.mark.parametrize("kind", ["f32", "bf16", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl"])
def test_every_cache_type(model, text, kind):
    number = {"bf16": 30}.get(kind) or getattr(llama_cpp, f"GGML_TYPE_{kind.upper()}")
    llm = load(model, n_ctx=512, flash_attn=True, type_k=number, type_v=number, logits_all=True)
    tokens = llm.tokenize(text(330).encode())
    llm.eval(tokens[:300])
    state = sequence_buffer(llm)
    exact, lossy = (pykvseq.compress(state, model, level) for level in ("lossless", "high"))
    assert pykvseq.decompress(exact, model) == state
    assert len(lossy) <= len(exact) < len(zstandard.compress(state, 3))

    reference = log_probabilities(llm, tokens[300:])
    set_sequence(llm, pykvseq.decompress(lossy, model), tokens[:300])
    assert kl(reference, log_probabilities(llm, tokens[300:])) < 0.008


def test_a_split_model_is_known_by_all_its_files(model, text, tmp_path):
    tiny_models.tiny(tmp_path / "split.gguf", "llama", model, split_max_tensors=8)
    first, *_, last = sorted(tmp_path.glob("split-*.gguf"))
    assert [run(first, text(50))["cached_tokens"] for _ in range(2)] == [0, 49]
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert run(first, text(50))["cached_tokens"] == 0


@pytest.mark.full
@pytest.mark.parametrize("weights", ["gpt2", "Q4_K_M"])
def test_other_real_weights(model, text, tmp_path, weights):
    path = tmp_path / "model.gguf"
    if weights == "gpt2":
        tiny_models.gpt2(path)
    else:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype, params.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, True
        assert llama_cpp.llama_model_quantize(bytes(model), bytes(path), ctypes.byref(params)) == 0
    (tmp_path / "text").write_text(text(4000))
    report("calibrate", "-m", path, "-c", 1024, "--tokens", 6144, timeout=3600)
    rows = {row["level"]: row for row in report("measure", "-m", path, "-f", tmp_path / "text", "-c", 1024)["results"]}
    print(rows)
    assert rows["high"]["kl"] <= rows["q5_0"]["kl"]
    assert rows["compact"]["kl"] <= rows["q4_0"]["kl"]
    assert [run(path, text(500))["evaluated_tokens"] == 1 for _ in range(2)] == [False, True]
