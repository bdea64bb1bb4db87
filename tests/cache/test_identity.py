"""All that changes the KV keeps entries apart, and nothing else does."""

import shutil

import pytest
import tiny_models
from golden.identities import FOLDER, OVERRIDES, PROMPT, SERVER_OVERRIDES, long_rope
from llama_server import serving
from support import kvseq, letters, load, prefilled, refusal, report, run, save_state

import pykvseq


@pytest.fixture
def long_model(tmp_path):
    return long_rope(tmp_path)


def evaluated(model, prompt, **options):
    llm = load(model, **options)
    with pykvseq.attach(llm):
        return prefilled(llm, prompt)


def served(model, prompt, *flags):
    with serving(model, *flags) as server:
        request = {"prompt": prompt, "n_predict": 1, "grammar": "root ::= [a-z]+"}  # random bytes are no UTF-8
        return server.http.post("/completion", json=request).json()["timings"]["prompt_n"]


def test_longrope_goes_by_the_context_of_one_sequence(long_model):
    prompt = letters(400)
    assert evaluated(long_model, prompt, n_ctx=1024) == 400
    assert served(long_model, prompt, "-c", 1024, "-np", 2, "-kvu") == 1
    assert served(long_model, prompt, "-c", 1024, "-np", 2) == 400
    assert evaluated(long_model, prompt, n_ctx=512) == 1


def test_longrope_follows_the_rounded_context_and_an_override(tmp_path):
    model, prompt = tiny_models.tiny(tmp_path / "model.gguf", "llama", long_rope_after=500), letters(200)
    assert [evaluated(model, prompt, n_ctx=size) for size in (256, 400, 1024)] == [200, 200, 1]  # 400 becomes 512
    moved = {"llama.rope.scaling.original_context_length": 2048}
    assert [evaluated(model, prompt, n_ctx=size, kv_overrides=moved) for size in (4096, 1024, 256)] == [200, 200, 1]


@pytest.mark.parametrize(("count", "flags"), [(400, []), (600, []), (400, ["-c", 512]), (400, ["-c", 1024])])
def test_why_pin_and_pull_find_what_warm_stored(long_model, tmp_path, count, flags):
    prompt = "-m", long_model, "-p", letters(count), "--shared", tmp_path / "shared", *flags
    kvseq("warm", *prompt)
    assert report("cache", "why", *prompt)["reason"] == "hit"
    assert len(report("cache", "pin", *prompt)["pinned"]) == 1
    assert report("cache", "pull", *prompt, "--dir", tmp_path / "other")["shared_tokens"] == count


def test_replay_does_not_guess_at_longrope_factors(long_model, tmp_path):
    save_state(long_model, tmp_path / "state", letters(400), n_ctx=1024)
    state = (tmp_path / "state").read_bytes()
    assert pykvseq.decompress(pykvseq.compress(state, long_model, "replay"), long_model) == state


def test_every_front_end_spells_an_override_alike(small):
    flags = [word for item in SERVER_OVERRIDES for word in ("--override-kv", item)]
    assert evaluated(small(), letters(100), kv_overrides=OVERRIDES) == 100
    assert served(small(), letters(100), *flags) == 1
    assert run(small(), letters(100), *flags)["cached_tokens"] == 99
    why = report("cache", "why", "-m", small(), "-p", letters(100), *flags[:2])
    assert (why["reason"], [difference["part"] for difference in why["differences"]]) == ("identity", ["metadata"])


def test_the_command_applies_an_override(small):
    def answer(*flags):
        return run(small(), letters(100), "--no-cache", *flags, n=20)["text"]

    assert answer() != answer("--override-kv", "llama.rope.freq_base=float:50") == answer("--rope-freq-base", 50)


def test_the_models_own_settings_may_be_spelled_out(small):
    run(small(), letters(100))
    assert run(small(), letters(100), "--rope-freq-base", 10000, "--rope-freq-scale", 1)["cached_tokens"] == 99
    assert served(small(), letters(100), "--rope-scaling", "linear", "--yarn-orig-ctx", 16384) == 1


def test_what_the_first_release_stored_under_other_spellings_still_hits(small, store):
    shutil.copytree(FOLDER, store)
    assert evaluated(small(), PROMPT, kv_overrides=OVERRIDES) == 1
    assert served(small(), PROMPT, "--override-kv", SERVER_OVERRIDES[0], "--override-kv", SERVER_OVERRIDES[1]) == 1
    assert run(small(), PROMPT, "--rope-freq-base", 10000)["evaluated_tokens"] == 1


def test_short_factors_that_the_first_release_stored_as_long_are_not_served(long_model, store):
    shutil.copytree(FOLDER, store)
    assert evaluated(long_model, PROMPT, n_ctx=1024) == len(PROMPT) + 4


def split_model(folder, **options):
    """Write a model whose RoPE factors are not in its first file, and return that file."""
    tiny_models.tiny(folder / "split.gguf", "llama", split_max_tensors=2, **options)
    return min(folder.glob("split-*.gguf"))


def test_longrope_factors_count_in_any_file_of_a_split_model(tmp_path):
    model, prompt = split_model(tmp_path, long_rope_after=512), letters(400)
    assert b"rope_factors_long" not in model.read_bytes()
    assert [evaluated(model, prompt, n_ctx=n_ctx) for n_ctx in (1024, 512, 1024, 512)] == [400, 400, 1, 1]


YARN_FLAGS = "--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 256, "--yarn-beta-fast", 16
YARN_OPTIONS = {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 256, "yarn_beta_fast": 16}


def test_every_front_end_spells_yarn_alike(small):
    prompt = letters(300)
    assert run(small(), prompt, *YARN_FLAGS)["cached_tokens"] == 0
    assert served(small(), prompt, *YARN_FLAGS) == 1
    assert evaluated(small(), prompt, **YARN_OPTIONS) == 1
    assert run(small(), prompt, "--rope-scale", 4)["cached_tokens"] == 0
    assert "use none, linear or yarn" in refusal("run", "-m", small(), "-p", "x", "--rope-scaling", "ntk", status=2)


def test_the_codec_undoes_the_rotation_that_yarn_made(small, tmp_path):
    save_state(small(), tmp_path / "state", "ab" * 400, **YARN_OPTIONS)

    def compressed_size(*flags):
        kvseq("compress", tmp_path / "state", "-m", small(), "-o", tmp_path / "out.kvsq", "--level", "compact", *flags)
        return (tmp_path / "out.kvsq").stat().st_size

    others = [(), ("--rope-scale", 4), (*YARN_FLAGS, "--yarn-orig-ctx", 4096), (*YARN_FLAGS, "--yarn-ext-factor", 0.5)]
    assert compressed_size(*YARN_FLAGS) < min(compressed_size(*flags) for flags in others)


def test_a_profile_calibrated_with_yarn_serves_a_host_that_uses_it(small, caplog):
    kvseq("calibrate", "-m", small(), "-c", 768, "--tokens", 4096, *YARN_FLAGS)
    evaluated(small(), letters(300), **YARN_OPTIONS)
    assert "calibrate" not in caplog.text
    evaluated(small(), letters(300))
    assert "calibrate" in caplog.text
