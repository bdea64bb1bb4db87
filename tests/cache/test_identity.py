"""All that changes the KV keeps entries apart, and nothing else does, whichever front end spells it."""

import ctypes
import os
import shutil

import llama_cpp
import numpy as np
import pytest
import tiny_models
from golden import identities
from llama_server import serving
from support.command import USAGE_ERROR, kvseq, refusal, report, restored, run
from support.llama import load, prefilled, save_state
from support.server import ONLY_LETTERS, post
from support.texts import letters

import pykvseq

YARN_FLAGS = "--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 256, "--yarn-beta-fast", 16
YARN_OPTIONS = {
    "rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN,
    "rope_freq_scale": 0.25,
    "yarn_orig_ctx": 256,
    "yarn_beta_fast": 16,
}


@pytest.fixture
def long_rope_model(tmp_path):
    """A small model whose long LongRoPE factors apply to contexts of more than 512 tokens."""
    return identities.long_rope(tmp_path)


def python_evaluates(model, prompt, **options):
    llm = load(model, **options)
    with pykvseq.attach(llm):
        return prefilled(llm, prompt)


def server_evaluates(model, prompt, *flags):
    with serving(model, *flags) as server:
        reply = post(server, "/completion", {"prompt": prompt, "n_predict": 1, "grammar": ONLY_LETTERS})
        return reply["timings"]["prompt_n"]


def differing_parts(model, prompt, *flags):
    """Return the parts of the identity that `cache why` blames for a miss."""
    why = report("cache", "why", "-m", model, "-p", prompt, *flags)
    assert why["reason"] == "identity"
    return [difference["part"] for difference in why["differences"]]


def test_each_part_of_the_identity_misses_and_is_explained(model, text, tmp_path):
    prompt = text(30)
    adapter = tiny_models.lora(tmp_path / "a.gguf")
    other_adapter = tiny_models.lora(tmp_path / "b.gguf", seed=1)
    steering = tiny_models.control_vector(tmp_path / "c.gguf")
    run(model, prompt)
    for part, *flags in [
        ("lora", "--lora", adapter),
        ("lora", "--lora", other_adapter),
        ("lora", "--lora-scaled", f"{adapter}:0.5"),
        ("control_vector", "--control-vector", steering),
        ("control_vector", "--control-vector-scaled", f"{steering}:2"),
        ("rope", "--rope-freq-base", 100001),
        ("rope", "--rope-freq-scale", 0.999),
        ("cache_type_k", "-ctk", "q8_0"),
        ("cache_type_v", "-ctv", "q8_0"),
        ("namespace", "--namespace", "team"),
    ]:
        assert differing_parts(model, prompt, *flags) == [part]
        assert restored(model, prompt, *flags) == 0, flags
        assert restored(model, prompt, *flags) == 29, flags

    assert python_evaluates(model, prompt, lora_path=str(adapter), lora_scale=0.5) == 1
    assert python_evaluates(model, prompt, lora_path=str(adapter), lora_scale=0.25) == 30


def test_weights_count_and_their_name_does_not(model, requantized, text, tmp_path):
    prompt = text(30)
    run(model, prompt)
    copy = tmp_path / "my mödel.gguf"
    shutil.copy(model, copy)
    assert restored(copy, prompt) == 29

    # One weight changes, under the same name, size and modification time.
    before = copy.stat()
    with copy.open("r+b") as file:
        file.seek(-100_000, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert restored(copy, prompt) == 0
    assert restored(requantized, prompt) == 0


def test_a_split_model_is_known_by_all_its_files(tmp_path):
    tiny_models.tiny(tmp_path / "split.gguf", "llama", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.glob("split-*.gguf"))
    assert restored(first, letters(50)) == 0
    assert restored(first, letters(50)) == 49
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert restored(first, letters(50)) == 0


def test_the_probe_rejects_entries_that_llama_cpp_no_longer_computes(model, text):
    # This switch stands in for a new build: it changes what is cached, and nothing in the identity.
    other_build = {"LLAMA_ATTN_ROT_DISABLE": "1"}
    flags = "-ctk", "q8_0"
    run(model, text(30), *flags)
    warm = "warm", "-m", model, "-p", "Hi", *flags  # in a context of one token
    assert "earlier entries" not in kvseq(*warm).stderr
    assert "earlier entries are not used" in kvseq(*warm, env=other_build).stderr
    assert restored(model, text(30), *flags, env=other_build) == 0
    assert restored(model, text(30), *flags, "-t", 1) == 29


def test_the_probe_rejects_other_values_of_the_same_shape(model, text):
    run(model, text(30))
    llm = load(model)
    width, n_layers = tiny_models.WIDTH, tiny_models.LAYERS
    steering = np.random.default_rng(0).normal(0, 3, width * n_layers).astype(np.float32)
    pointer = steering.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    assert llama_cpp.llama_set_adapter_cvec(llm.ctx, pointer, len(steering), width, 1, n_layers) == 0
    with pykvseq.attach(llm):  # which is not told of the control vector
        assert prefilled(llm, text(30)) == 30


def test_longrope_goes_by_the_context_of_one_sequence(long_rope_model):
    prompt = letters(400)
    assert python_evaluates(long_rope_model, prompt, n_ctx=1024) == 400
    assert server_evaluates(long_rope_model, prompt, "-c", 1024, "-np", 2, "-kvu") == 1
    assert server_evaluates(long_rope_model, prompt, "-c", 1024, "-np", 2) == 400  # each slot has 512
    assert python_evaluates(long_rope_model, prompt, n_ctx=512) == 1


def test_longrope_follows_the_rounded_context_and_an_override(tmp_path):
    model = tiny_models.tiny(tmp_path / "model.gguf", "llama", long_rope_after=500)
    prompt = letters(200)
    assert python_evaluates(model, prompt, n_ctx=256) == 200
    assert python_evaluates(model, prompt, n_ctx=400) == 200  # llama.cpp rounds this up to 512
    assert python_evaluates(model, prompt, n_ctx=1024) == 1

    later = {"llama.rope.scaling.original_context_length": 2048}
    assert python_evaluates(model, prompt, n_ctx=4096, kv_overrides=later) == 200
    assert python_evaluates(model, prompt, n_ctx=1024, kv_overrides=later) == 200
    assert python_evaluates(model, prompt, n_ctx=256, kv_overrides=later) == 1


def test_longrope_factors_count_in_any_file_of_a_split_model(tmp_path):
    tiny_models.tiny(tmp_path / "split.gguf", "llama", long_rope_after=512, split_max_tensors=2)
    first_file = min(tmp_path.glob("split-*.gguf"))
    assert b"rope_factors_long" not in first_file.read_bytes()
    counts = [python_evaluates(first_file, letters(400), n_ctx=n_ctx) for n_ctx in (1024, 512, 1024, 512)]
    assert counts == [400, 400, 1, 1]


@pytest.mark.parametrize(("count", "flags"), [(400, []), (600, []), (400, ["-c", 512]), (400, ["-c", 1024])])
def test_why_pin_and_pull_find_what_warm_stored(long_rope_model, tmp_path, count, flags):
    words = "-m", long_rope_model, "-p", letters(count), "--shared", tmp_path / "shared", *flags
    kvseq("warm", *words)
    assert report("cache", "why", *words)["reason"] == "hit"
    assert len(report("cache", "pin", *words)["pinned"]) == 1
    assert report("cache", "pull", *words, "--dir", tmp_path / "other")["shared_tokens"] == count


def test_replay_does_not_guess_at_longrope_factors(long_rope_model, tmp_path):
    save_state(long_rope_model, tmp_path / "state", letters(400), n_ctx=1024)
    state = (tmp_path / "state").read_bytes()
    assert pykvseq.decompress(pykvseq.compress(state, long_rope_model, "replay"), long_rope_model) == state


def test_every_front_end_spells_an_override_alike(small):
    prompt = letters(100)
    flags = identities.override_flags(4)
    assert python_evaluates(small(), prompt, kv_overrides=identities.OVERRIDES) == 100
    assert server_evaluates(small(), prompt, *flags) == 1
    assert restored(small(), prompt, *flags) == 99
    assert differing_parts(small(), prompt, *identities.override_flags(1)) == ["metadata"]


def test_the_command_applies_an_override(small):
    def answer(*flags):
        return run(small(), letters(100), "--no-cache", *flags, n=20)["text"]

    overridden = answer("--override-kv", "llama.rope.freq_base=float:50")
    assert overridden != answer()
    assert overridden == answer("--rope-freq-base", 50)


def test_the_models_own_settings_may_be_spelled_out(small):
    run(small(), letters(100))
    assert restored(small(), letters(100), "--rope-freq-base", 10000, "--rope-freq-scale", 1) == 99
    assert server_evaluates(small(), letters(100), "--rope-scaling", "linear", "--yarn-orig-ctx", 16384) == 1


def test_what_the_first_release_stored_under_other_spellings_still_hits(small, store):
    shutil.copytree(identities.FOLDER, store)
    assert python_evaluates(small(), identities.PROMPT, kv_overrides=identities.OVERRIDES) == 1
    assert server_evaluates(small(), identities.PROMPT, *identities.override_flags(2)) == 1
    assert run(small(), identities.PROMPT, "--rope-freq-base", 10000)["evaluated_tokens"] == 1


def test_short_factors_that_the_first_release_stored_as_long_are_not_served(long_rope_model, store):
    shutil.copytree(identities.FOLDER, store)
    n_tokens = len(load(long_rope_model).tokenize(identities.PROMPT.encode()))
    assert python_evaluates(long_rope_model, identities.PROMPT, n_ctx=1024) == n_tokens


def test_every_front_end_spells_yarn_alike(small):
    prompt = letters(300)
    assert restored(small(), prompt, *YARN_FLAGS) == 0
    assert server_evaluates(small(), prompt, *YARN_FLAGS) == 1
    assert python_evaluates(small(), prompt, **YARN_OPTIONS) == 1
    assert restored(small(), prompt, "--rope-scale", 4) == 0
    line = refusal("run", "-m", small(), "-p", "x", "--rope-scaling", "ntk", status=USAGE_ERROR)
    assert "use none, linear or yarn" in line


def test_the_codec_undoes_the_rotation_that_yarn_made(small, tmp_path):
    """Keys predict each other best once the right rotation is undone, so the right flags give the smallest file."""
    save_state(small(), tmp_path / "state", "ab" * 400, **YARN_OPTIONS)

    def compressed_size(*flags):
        kvseq("compress", tmp_path / "state", "-m", small(), "-o", tmp_path / "out.kvsq", "--level", "compact", *flags)
        return (tmp_path / "out.kvsq").stat().st_size

    right_size = compressed_size(*YARN_FLAGS)
    assert right_size < compressed_size()
    assert right_size < compressed_size("--rope-scale", 4)
    assert right_size < compressed_size(*YARN_FLAGS, "--yarn-orig-ctx", 4096)
    assert right_size < compressed_size(*YARN_FLAGS, "--yarn-ext-factor", 0.5)


@pytest.mark.usefixtures("no_raw_tier")
def test_a_profile_calibrated_with_yarn_serves_a_host_that_uses_it(small, caplog):
    kvseq("calibrate", "-m", small(), "-c", 768, "--tokens", 4096, *YARN_FLAGS)
    python_evaluates(small(), letters(300), **YARN_OPTIONS)
    assert "calibrate" not in caplog.text
    python_evaluates(small(), letters(300))
    assert "calibrate" in caplog.text
