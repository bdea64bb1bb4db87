"""The main job: what one process prefilled, the next restores, at a level that it accepts and never wrongly."""

import pytest
from support.command import LOSSLESS, kvseq, report, restored, run
from support.llama import load, prefilled
from support.marks import in_full
from support.processes import python
from support.store import all_files, record_files
from support.texts import letters

import pykvseq

COUNTS_EVALUATED_TOKENS = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], n_ctx=2304, verbose=False)
pykvseq.attach(llm)
llm(sys.stdin.read(), max_tokens=1)
counts = llama_cpp.llama_perf_context(llm.ctx)
print(counts.n_p_eval + counts.n_eval - 1)  # llama.cpp reports 1 for the kind of batch that it had none of
"""


def python_evaluates(model, prompt):
    """Return how many tokens a new process evaluates. It never closes the cache, so its exit must flush the save."""
    return int(python(COUNTS_EVALUATED_TOKENS, model, input=prompt).stdout)


def test_the_command_and_python_reuse_each_others_prompts(any_model, text):
    prompt = text(2048)
    cold = run(any_model, prompt)
    assert cold.items() >= {"prompt_tokens": 2048, "cached_tokens": 0, "evaluated_tokens": 2048}.items()
    warm = run(any_model, prompt)
    assert warm.items() >= {"cached_tokens": 2047, "evaluated_tokens": 1}.items()
    assert python_evaluates(any_model, prompt) == 1

    fork = text(1000) + "☃ Something else entirely follows here."
    n_fork = report("cache", "why", "-m", any_model, "-p", fork)["prompt_tokens"]
    assert python_evaluates(any_model, fork) == n_fork - 1000
    assert run(any_model, fork)["evaluated_tokens"] == 1


@pytest.mark.parametrize("flags", [[], *in_full(["-fa", "off"], ["-ctk", "q8_0", "-ctv", "q4_0"])], ids=" ".join)
@pytest.mark.usefixtures("either_tier")
def test_lossless_text_is_that_of_a_state_never_stored(model, text, flags):
    uncached = run(model, text(300), *flags, *LOSSLESS, "--no-cache", n=40)
    run(model, text(300), *flags, *LOSSLESS)
    cached = run(model, text(300), *flags, *LOSSLESS, n=40)
    assert uncached["cached_tokens"] == 0
    assert cached["cached_tokens"] == 299
    assert cached["text"] == uncached["text"] != ""


def test_no_cache_stores_nothing(small, store):
    run(small(), letters(20), "--no-cache")
    assert not store.exists()


def test_a_better_entry_serves_a_lower_level_and_never_the_reverse(any_model, text):
    def restored_at(level, n_tokens):
        return restored(any_model, text(n_tokens), "--level", level)

    assert restored_at("lossless", 40) == 0
    assert restored_at("high", 80) == 40
    assert restored_at("compact", 120) == 80
    assert restored_at("high", 121) == 80
    assert restored_at("lossless", 122) == 40


@pytest.mark.usefixtures("either_tier")
def test_lossless_never_builds_on_what_a_lossy_cache_restored(any_model, text):
    run(any_model, text(100))
    llm = load(any_model)
    pykvseq.attach(llm)
    assert prefilled(llm, text(100)) == 1
    with pykvseq.attach(llm, level="lossless"):
        assert prefilled(llm, text(120)) == 120


def flip(path):
    content = bytearray(path.read_bytes() or b"x")
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def truncate(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def delete(path):
    path.unlink()


@pytest.mark.parametrize("damage", [flip, truncate, delete])
def test_a_damaged_store_costs_a_prefill(any_model, text, store, damage):
    prompt = text(300)
    expected = run(any_model, prompt, *LOSSLESS, n=8)["text"]

    def check_miss_and_then_hit():
        after = run(any_model, prompt, *LOSSLESS, n=8)
        assert after["cached_tokens"] == 0
        assert after["text"] == expected
        assert restored(any_model, prompt, *LOSSLESS) == 299

    first_chunk = record_files(store)[-1]
    damage(first_chunk)
    check_miss_and_then_hit()

    for path in all_files(store):
        damage(path)
    check_miss_and_then_hit()


def test_an_unusable_folder_is_only_a_warning(model, tmp_path):
    (tmp_path / "file").touch()
    done = kvseq("run", "-m", model, "-p", "One, two,", "-n", 1, "--temp", 0, "--dir", tmp_path / "file" / "cache")
    assert done.stdout == " three\n"
    assert "warning" in done.stderr
    assert "Not a directory" in done.stderr
