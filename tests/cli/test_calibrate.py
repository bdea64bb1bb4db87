"""`kvseq calibrate` makes a profile, which every front end then finds, and whose loss costs only a prefill.

Whether a profile keeps its levels' promises on other text is for tests/fidelity/ to say.
"""

import shutil
import signal
import subprocess
from pathlib import Path

import gguf
import pytest
from support.command import INTERRUPTED, by_level, kvseq, refusal, report, restored, restored_and_warnings, run, start
from support.llama import load, prefilled, sequence_buffer, state_of
from support.store import install_profile, record_bytes, record_files

import pykvseq

VALUES_PER_TOKEN = 11520  # of SmolLM2-135M


@pytest.fixture
def state(any_model, text, once):
    """A sequence buffer of 600 tokens."""

    def prefill(folder):
        (folder / "state").write_bytes(state_of(any_model, text(600)))
        return folder / "state"

    return Path(once(f"600-tokens-of-{any_model.stem}", prefill)).read_bytes()


def test_the_report_and_the_file(calibration, model):
    # Calibration adjusts its steps until these hold, so they show that it did its job, and nothing about other text.
    rows = by_level(calibration)
    assert rows["q8_0"]["kl"] < rows["high"]["kl"] <= rows["q5_0"]["kl"]
    assert rows["high"]["kl"] < rows["compact"]["kl"] <= rows["q4_0"]["kl"]
    assert rows["compact"]["bits_per_value"] < rows["high"]["bits_per_value"] < 2.2

    path = Path(calibration["profile"])
    assert calibration["profile_bytes"] == path.stat().st_size <= model.stat().st_size / 10
    assert gguf.GGUFReader(path).fields["general.type"].contents() == "kvseq-profile"
    assert list(path.parent.iterdir()) == [path]


def test_a_kvsq_names_its_profile(any_profile, state, any_model, tmp_path):
    packed = tmp_path / "a.kvsq"
    packed.write_bytes(pykvseq.compress(state, any_model))
    expected = pykvseq.decompress(packed.read_bytes(), any_model)
    name = report("inspect", packed)["profile"]
    moved = shutil.move(any_profile, tmp_path / "carried.gguf")

    command = ["decompress", packed, "-m", any_model, "-o", tmp_path / "out"]
    assert f"profile {name} is missing" in refusal(*command)
    kvseq(*command, "--profile", moved, "-t", 3, env={"KVSEQ_ISA": "scalar"})
    assert (tmp_path / "out").read_bytes() == expected
    assert "damaged, or is no kvseq profile" in refusal(*command, "--profile", packed)


def test_any_kl_above_the_floor(any_calibration, any_profile, state, any_model):
    floor = by_level(any_calibration)["q8_0"]["kl"]
    sizes = [len(pykvseq.compress(state, any_model, kl=factor * floor)) for factor in (2, 5, 25)]
    assert sizes[0] > sizes[1] > sizes[2]
    with pytest.raises(pykvseq.ProfileError, match="noise floor"):
        pykvseq.compress(state, any_model, kl=floor / 20)
    any_profile.unlink()
    with pytest.raises(pykvseq.ProfileError, match="needs a profile"):
        pykvseq.compress(state, any_model, kl=0.01)


@pytest.mark.full
def test_chunks_cost_what_the_whole_file_does(profile, model, text, store):
    llm = load(model)
    with pykvseq.attach(llm, namespace="shares the profile") as cache:
        for count in range(100, 1001, 150):
            prefilled(llm, text(count))
            cache.flush()
    pykvseq.Store().compact()
    whole = len(pykvseq.compress(sequence_buffer(llm), model))
    assert whole < record_bytes(store) < 1.15 * whole


@pytest.mark.usefixtures("no_raw_tier")
def test_a_prompt_that_stops_far_short_of_a_stored_one_evaluates_its_last_tokens(
    any_calibration, any_model, text, store
):
    install_profile(any_calibration["profile"], store)
    llm = load(any_model)
    tokens = llm.tokenize(text(600).encode())[:600]

    def n_evaluated(prompt):
        llm.evaluated.clear()
        next(llm.generate(prompt))
        return sum(llm.evaluated)

    with pykvseq.attach(llm):
        assert n_evaluated(tokens) == 600
        assert n_evaluated(tokens[:300]) == 1  # The context's own KV is exact.
    for n_other, expected in [(0, 32), (5, 32), (40, 40)]:
        with pykvseq.attach(llm):  # which empties the context
            assert n_evaluated(tokens[:300] + [1000 + n_other] * n_other) == expected
    with pykvseq.attach(llm):
        assert n_evaluated(tokens) == 1
        assert n_evaluated(tokens[:200]) == 32  # It is the same for KV that an earlier prompt restored.


@pytest.mark.usefixtures("no_raw_tier")
def test_a_running_cache_takes_up_a_new_profile_and_keeps_its_entries(any_calibration, any_model, model, text, store):
    llm = load(any_model)
    cache = pykvseq.attach(llm)
    prefilled(llm, text(256))
    cache.flush()
    first_chunk = record_files(store)[-1]

    profile = install_profile(any_calibration["profile"], store)
    prefilled(llm, text(512))
    cache.flush()
    if any_model == model:  # the sizes are those of real weights
        second_chunk, largest = record_files(store)[-2:]
        assert largest == first_chunk
        assert second_chunk.stat().st_size < first_chunk.stat().st_size / 2
    assert restored(any_model, text(512)) == 511

    profile.unlink()  # which only the second chunk needs
    assert restored(any_model, text(256)) == 255
    assert restored(any_model, text(512)) <= 256


@pytest.mark.parametrize("damage", ["flip", "delete"])
@pytest.mark.usefixtures("no_raw_tier")
def test_a_lost_profile_costs_a_prefill(any_profile, any_model, text, damage):
    run(any_model, text(100))
    if damage == "flip":
        any_profile.write_bytes(any_profile.read_bytes().replace(b"stage.1", b"stage.2"))
    else:
        any_profile.unlink()

    n_restored, warnings = restored_and_warnings(any_model, text(100))
    assert n_restored == 0
    assert "is missing or damaged" in warnings
    assert restored(any_model, text(100)) == 99
    assert len(report("cache", "verify")["repairs"]) == (1 if damage == "flip" else 0)
    assert not any_profile.exists()


@pytest.mark.full
@pytest.mark.usefixtures("no_raw_tier")
def test_another_form_of_the_model_adopts_it(profile, model, requantized, text, store):
    for weights, flags in [(requantized, []), (model, ["-ctk", "q8_0", "-ctv", "q8_0"])]:
        outcome = report("calibrate", "-m", weights, "-c", 512, *flags)
        rows = by_level(outcome)
        assert outcome["adopted"]
        assert rows["compact"]["kl"] <= rows["q4_0"]["kl"]

        kvseq("cache", "purge")
        assert restored(weights, text(256), "--level", "compact", *flags) == 0
        assert restored(weights, text(256), "--level", "compact", *flags) == 255
        bits_per_value = 8 * record_files(store)[-1].stat().st_size / (256 * VALUES_PER_TOKEN)
        assert bits_per_value < 2.5


@pytest.mark.full
def test_it_resumes_after_ctrl_c_and_strands_nothing(profile, model, text, tmp_path):
    run(model, text(100))
    (tmp_path / "own.txt").write_text(text(700, 2000))
    words = ["calibrate", "-m", model, "-c", 512, "--tokens", 512, "--text", tmp_path / "own.txt"]
    with start(*words, stderr=subprocess.PIPE, text=True) as process:
        progress = next(line for line in process.stderr if "measuring sensitivity" in line)
        assert "left" in progress
        assert "another calibration is running" in refusal(*words)
        process.send_signal(signal.SIGINT)
        assert "resumes" in process.stderr.read()
        assert process.wait() == INTERRUPTED

    resumed = kvseq(*words)
    assert "writing" not in resumed.stderr
    assert "reading" not in resumed.stderr
    assert len(list(profile.parent.iterdir())) == 2
    assert restored(model, text(100)) == 99


def test_what_cannot_be_calibrated_is_refused_at_once(model, small, small_profile, tmp_path):
    empty = tmp_path / "empty"
    empty.touch()
    assert "no attention cache" in refusal("calibrate", "-m", small("mamba"))
    assert "another shape" in refusal("calibrate", "-m", model, "--profile", small_profile)
    assert "is empty" in refusal("calibrate", "-m", model, "--text", empty)
    assert "is free" in refusal("calibrate", "-m", model, "--tokens", 16_000_000)
    assert "too short" in refusal("measure", "-m", model, "-f", empty)
