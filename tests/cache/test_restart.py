"""The main job: what one process prefilled, the next restores."""

import ctypes
import os
import shutil
import subprocess
import sys

import llama_cpp
import numpy as np
import pytest
import tiny_models
from support import in_full, kvseq, load, prefilled, records, report, run

import pykvseq

PYTHON = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], n_ctx=2304, verbose=False)
pykvseq.attach(llm)
llm(sys.stdin.read(), max_tokens=1)
counts = llama_cpp.llama_perf_context(llm.ctx)
print(counts.n_p_eval + counts.n_eval - 1)  # the kind of batch that it had none of counts as 1
"""


def python_evaluates(model, prompt):
    """This process never closes the cache, so its save must be flushed at exit."""
    done = subprocess.run(
        [sys.executable, "-c", PYTHON, model], input=prompt, capture_output=True, text=True, check=True
    )
    return int(done.stdout)


def test_the_command_and_python_reuse_each_others_prompts(model, text):
    prompt = text(2048)
    cold = run(model, prompt)
    assert (cold["prompt_tokens"], cold["cached_tokens"], cold["evaluated_tokens"]) == (2048, 0, 2048)
    warm = run(model, prompt)
    assert (warm["cached_tokens"], warm["evaluated_tokens"]) == (2047, 1)
    assert python_evaluates(model, prompt) == 1

    fork = text(1000) + "☃ Something else entirely follows here."
    total = report("cache", "why", "-m", model, "-p", fork)["prompt_tokens"]
    assert python_evaluates(model, fork) == total - 1000
    assert run(model, fork)["evaluated_tokens"] == 1


@pytest.mark.parametrize("flags", [[], *in_full(["-fa", "off"], ["-ctk", "q8_0", "-ctv", "q4_0"])], ids=" ".join)
def test_lossless_text_is_that_of_a_state_never_stored(model, text, flags):
    prompt, flags = text(300), [*flags, "--level", "lossless"]
    never = run(model, prompt, *flags, "--no-cache", n=40)
    run(model, prompt, *flags)
    restored = run(model, prompt, *flags, n=40)
    assert (never["cached_tokens"], restored["cached_tokens"]) == (0, 299)
    assert restored["text"] == never["text"] != ""


def test_no_cache_stores_nothing(model, text, store):
    run(model, text(20), "--no-cache")
    assert not store.exists()


def test_a_better_entry_serves_a_lower_level_and_never_the_reverse(model, text):
    def cached(count, level):
        return run(model, text(count), "--level", level)["cached_tokens"]

    assert cached(40, "lossless") == 0
    assert cached(80, "high") == 40
    assert cached(120, "compact") == 80
    assert cached(121, "high") == 80
    assert cached(122, "lossless") == 40


def test_lossless_never_builds_on_what_a_lossy_cache_restored(model, text):
    run(model, text(100))
    llm = load(model)
    pykvseq.attach(llm)
    assert prefilled(llm, text(100)) == 1
    with pykvseq.attach(llm, level="lossless"):
        assert prefilled(llm, text(120)) == 120


def test_each_part_of_the_identity_misses_and_is_explained(model, text, tmp_path):
    prompt = text(30)
    first, second = tiny_models.lora(tmp_path / "a.gguf"), tiny_models.lora(tmp_path / "b.gguf", seed=1)
    steering = tiny_models.control_vector(tmp_path / "c.gguf")
    run(model, prompt)
    for part, *flags in [
        ("lora", "--lora", first),
        ("lora", "--lora", second),
        ("lora", "--lora-scaled", f"{first}:0.5"),
        ("control_vector", "--control-vector", steering),
        ("control_vector", "--control-vector-scaled", f"{steering}:2"),
        ("rope", "--rope-freq-base", 100001),
        ("rope", "--rope-freq-scale", 0.999),
        ("cache_type_k", "-ctk", "q8_0"),
        ("cache_type_v", "-ctv", "q8_0"),
        ("namespace", "--namespace", "team"),
    ]:
        why = report("cache", "why", "-m", model, "-p", prompt, *flags)
        assert (why["reason"], [d["part"] for d in why["differences"]]) == ("identity", [part])
        assert [run(model, prompt, *flags)["cached_tokens"] for _ in range(2)] == [0, 29], flags

    for scale, expected in [(0.5, 1), (0.25, 30)]:
        llm = load(model, lora_path=str(first), lora_scale=scale)
        with pykvseq.attach(llm):
            assert prefilled(llm, prompt) == expected


def test_weights_count_and_their_name_does_not(model, requantized, text, tmp_path):
    prompt, copy = text(30), tmp_path / "my mödel.gguf"
    run(model, prompt)
    shutil.copy(model, copy)
    assert run(copy, prompt)["cached_tokens"] == 29

    stat = copy.stat()
    with copy.open("r+b") as file:  # one weight, under the same name, size and modification time
        file.seek(-100_000, 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert run(copy, prompt)["cached_tokens"] == 0
    assert run(requantized, prompt)["cached_tokens"] == 0


def test_the_probe_rejects_entries_that_llama_cpp_no_longer_computes(model, text):
    # This switch stands in for a new build: it changes what is cached, and nothing in the identity.
    prompt, flags, other_build = text(30), ["-ctk", "q8_0"], {"LLAMA_ATTN_ROT_DISABLE": "1"}
    run(model, prompt, *flags)
    assert "earlier entries" not in kvseq("warm", "-m", model, "-p", "Hi", *flags).stderr  # in a context of one token
    assert "earlier entries are not used" in kvseq("warm", "-m", model, "-p", "Hi", *flags, env=other_build).stderr
    assert run(model, prompt, *flags, env=other_build)["cached_tokens"] == 0
    assert run(model, prompt, *flags, "-t", 1)["cached_tokens"] == 29


def test_the_probe_rejects_other_values_of_the_same_shape(model, text):
    run(model, text(30))
    llm = load(model)
    steering = np.random.default_rng(0).normal(0, 3, tiny_models.WIDTH * tiny_models.LAYERS).astype(np.float32)
    pointer = steering.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    assert (
        llama_cpp.llama_set_adapter_cvec(llm.ctx, pointer, len(steering), tiny_models.WIDTH, 1, tiny_models.LAYERS) == 0
    )
    with pykvseq.attach(llm):
        assert prefilled(llm, text(30)) == 30


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_a_damaged_store_costs_a_prefill(model, text, store, damage):
    prompt, flags = text(300), ["--level", "lossless"]
    expected = run(model, prompt, *flags, n=8)["text"]
    for victims in ([records(store)[-1]], [path for path in store.rglob("*") if path.is_file()]):
        for path in victims:
            content = bytearray(path.read_bytes() or b"x")
            content[len(content) // 2] ^= 0xFF
            path.write_bytes(content if damage == "flip" else content[: len(content) // 2])
            if damage == "delete":
                path.unlink()
        after = run(model, prompt, *flags, n=8)
        assert (after["cached_tokens"], after["text"]) == (0, expected)
        assert run(model, prompt, *flags)["cached_tokens"] == 299


def test_an_unusable_folder_is_only_a_warning(model, tmp_path):
    (tmp_path / "file").touch()
    done = kvseq("run", "-m", model, "-p", "One, two,", "-n", 1, "--temp", 0, "--dir", tmp_path / "file" / "cache")
    assert done.stdout == " three\n"
    assert "warning" in done.stderr
    assert "Not a directory" in done.stderr
