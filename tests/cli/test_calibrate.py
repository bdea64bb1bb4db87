"""Profiles: making them, finding them, and what they promise."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import (
    COMMAND,
    kl,
    kvseq,
    load,
    log_probabilities,
    prefilled,
    records,
    refusal,
    report,
    run,
    sequence_buffer,
    set_sequence,
)

import pykvseq

SMALL = ("-c", 512, "--tokens", 512)


def by_level(outcome):
    return {row["level"]: row for row in outcome["results"]}


@pytest.fixture(scope="module")
def state(model, text):
    llm = load(model)
    llm.eval(llm.tokenize(text(600).encode()))
    return sequence_buffer(llm)


def test_the_report_and_the_file(calibration, model):
    rows = by_level(calibration)
    assert rows["q8_0"]["kl"] < rows["high"]["kl"] <= rows["q5_0"]["kl"]
    assert rows["high"]["kl"] < rows["compact"]["kl"] <= rows["q4_0"]["kl"]
    assert rows["compact"]["bits_per_value"] < rows["high"]["bits_per_value"] < 2.2
    path = Path(calibration["profile"])
    assert calibration["profile_bytes"] == path.stat().st_size <= model.stat().st_size / 10
    assert gguf.GGUFReader(path).fields["general.type"].contents() == "kvseq-profile"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.full
@pytest.mark.parametrize("calibrated", [False, True], ids=["uncalibrated", "calibrated"])
def test_levels_keep_their_promise_on_other_text(request, model, text, tmp_path, calibrated):
    if calibrated:
        request.getfixturevalue("profile")
    (tmp_path / "text").write_text(text(2100))
    outcome = report("measure", "-m", model, "-f", tmp_path / "text", "--tokens", 512)
    rows = by_level(outcome)
    assert (outcome["profile"] is not None, outcome["measured_texts"]) == (calibrated, 3)
    assert (
        1
        < outcome["floor_bits_per_token"]
        < outcome["floor_coded_bits_per_token"]
        < 1.03 * outcome["floor_bits_per_token"]
    )
    assert outcome["floor_coded_bits_per_token"] < rows["replay"]["bits_per_token"] < 16
    assert (rows["lossless"]["kl"], rows["lossless"]["top1"]) == (0, 1)
    for level, promise, most_bits in [
        ("high", "q5_0", 2.2 if calibrated else 5),
        ("compact", "q4_0", 1.5 if calibrated else 3.8),
    ]:
        assert rows[level]["kl"] <= rows[promise]["kl"]
        assert rows[level]["bits_per_value"] < most_bits


def exact_positions(model, prompt, level):
    """The positions of the prompt that come back bit for bit, and the coded size as a share of `lossless`'s."""
    llm = load(model, flash_attn=True)  # so that the state ends with the last layer's values, a token at a time
    tokens = prompt(llm)
    llm.eval(tokens)
    exact = sequence_buffer(llm)
    packed = pykvseq.compress(exact, model, level=level)
    restored = pykvseq.decompress(packed, model)
    before, after = (np.frombuffer(state[-384 * len(tokens) :], "u2").reshape(-1, 192) for state in (exact, restored))
    share = len(packed) / len(pykvseq.compress(exact, model, level="lossless"))
    return np.flatnonzero((before == after).all(1)).tolist(), share


def test_sinks_that_come_with_the_text_are_exact(profile, model, text):
    def prompt(llm):
        words = llm.tokenize(text(100).encode())
        return [words[0], *words[:50], *llm.tokenize(b"<|endoftext|>", special=True), *words[50:]]

    assert exact_positions(model, prompt, "compact")[0] == [0, 1, 51]


@pytest.mark.parametrize(("n_before", "level"), [(0, "high"), (256, "compact")])
def test_a_long_run_of_one_token_is_exact(profile, model, text, n_before, level):
    def prompt(llm):
        return llm.tokenize(text(300).encode())[:n_before] + llm.tokenize(b" the" * 100)

    positions, share = exact_positions(model, prompt, level)
    assert [at for at in positions if at] == list(range(n_before or 1, n_before + 100))
    assert share <= (0.6 if n_before else 1)


def test_a_kvsq_names_its_profile(profile, state, model, tmp_path):
    packed = tmp_path / "a.kvsq"
    packed.write_bytes(pykvseq.compress(state, model))
    expected = pykvseq.decompress(packed.read_bytes(), model)
    name = report("inspect", packed)["profile"]
    moved = shutil.move(profile, tmp_path / "carried.gguf")

    command = ["decompress", packed, "-m", model, "-o", tmp_path / "out"]
    assert f"profile {name} is missing" in refusal(*command)
    kvseq(*command, "--profile", moved, "-t", 3, env={"KVSEQ_ISA": "scalar"})
    assert (tmp_path / "out").read_bytes() == expected
    assert "damaged, or is no kvseq profile" in refusal(*command, "--profile", packed)


def test_any_kl_above_the_floor(profile, state, model):
    sizes = [len(pykvseq.compress(state, model, kl=kl)) for kl in (0.004, 0.01, 0.05)]
    assert sizes[0] > sizes[1] > sizes[2]
    with pytest.raises(pykvseq.ProfileError, match="noise floor"):
        pykvseq.compress(state, model, kl=0.0001)
    profile.unlink()
    with pytest.raises(pykvseq.ProfileError, match="needs a profile"):
        pykvseq.compress(state, model, kl=0.01)


@pytest.mark.full
def test_chunks_cost_what_the_whole_file_does(profile, model, text, store):
    llm = load(model)
    with pykvseq.attach(llm, namespace="shares the profile") as cache:
        for count in range(100, 1001, 150):
            prefilled(llm, text(count))
            cache.flush()
    whole = len(pykvseq.compress(sequence_buffer(llm), model))
    assert whole < sum(path.stat().st_size for path in records(store)) < 1.05 * whole


def test_a_running_cache_takes_up_a_new_profile_and_keeps_its_entries(request, model, text, store):
    llm = load(model)
    cache = pykvseq.attach(llm)
    prefilled(llm, text(256))
    cache.flush()
    request.getfixturevalue("profile")
    prefilled(llm, text(512))
    cache.flush()
    after, before = (path.stat().st_size for path in records(store)[-2:])
    assert after < before / 2
    assert run(model, text(512))["cached_tokens"] == 511


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_lost_profile_costs_a_prefill(profile, model, text, damage):
    run(model, text(100))
    profile.write_bytes(profile.read_bytes().replace(b"stage.7", b"stage.8"))
    if damage == "delete":
        profile.unlink()
    done = kvseq("run", "-m", model, "-p", text(100), "-n", 1, "--json")
    assert json.loads(done.stdout)["cached_tokens"] == 0
    assert "is missing or damaged" in done.stderr
    assert run(model, text(100))["cached_tokens"] == 99
    assert len(report("cache", "verify")["repairs"]) == (damage == "flip")
    assert not profile.exists()


@pytest.mark.full
def test_another_form_of_the_model_adopts_it(profile, model, requantized, text, store):
    for weights, flags in [(requantized, []), (model, ["-ctk", "q8_0", "-ctv", "q8_0"])]:
        outcome = report("calibrate", "-m", weights, "-c", 512, *flags)
        rows = by_level(outcome)
        assert outcome["adopted"]
        assert rows["compact"]["kl"] <= rows["q4_0"]["kl"]
        kvseq("cache", "purge")
        assert [run(weights, text(256), "--level", "compact", *flags)["cached_tokens"] for _ in range(2)] == [0, 255]
        assert 8 * records(store)[-1].stat().st_size / (256 * 11520) < 2.5


@pytest.mark.full
def test_it_resumes_after_ctrl_c_and_strands_nothing(profile, model, text, store, tmp_path):
    run(model, text(100))
    (tmp_path / "own.txt").write_text(text(700, 2000))
    words = ["calibrate", "-m", model, *SMALL, "--text", tmp_path / "own.txt"]
    with subprocess.Popen([COMMAND, *map(str, words)], stderr=subprocess.PIPE, text=True) as process:
        assert "left" in next(line for line in process.stderr if "weighing" in line)
        assert "another calibration is running" in refusal(*words)
        process.send_signal(signal.SIGINT)
        assert "resumes" in process.stderr.read()
        assert process.wait() == 130

    done = kvseq(*words)
    assert "writing" not in done.stderr
    assert "reading" not in done.stderr
    assert len(list(profile.parent.iterdir())) == 2
    assert run(model, text(100))["cached_tokens"] == 99


def test_what_cannot_be_calibrated_is_refused_at_once(model, tiny, profile, tmp_path):
    (tmp_path / "empty").touch()
    assert "no attention cache" in refusal("calibrate", "-m", tiny("mamba"))
    assert "another shape" in refusal("calibrate", "-m", tiny("llama"), "--profile", profile)
    assert "is empty" in refusal("calibrate", "-m", model, "--text", tmp_path / "empty")
    assert "is free" in refusal("calibrate", "-m", model, "--tokens", 16_000_000)
    assert "too short" in refusal("measure", "-m", model, "-f", tmp_path / "empty")


@pytest.mark.full
def test_twenty_restarts_add_little_error(profile, model, text, store):
    llm = load(model, n_ctx=1536, logits_all=True)
    tokens = llm.tokenize(text(1400).encode())
    prompt, tail = tokens[:1200], tokens[1200:] + tokens[300:400]
    llm.eval(prompt)
    exact = sequence_buffer(llm)
    reference = log_probabilities(llm, tail)
    set_sequence(llm, pykvseq.decompress(pykvseq.compress(exact, model), model), prompt)
    once = kl(reference, log_probabilities(llm, tail))

    for end in range(60, 1201, 60):
        before = set(records(store))
        with pykvseq.attach(llm) as cache:  # which empties the context, as a restart would
            next(llm.generate(prompt[:end]))
        assert cache.restored_tokens == end - 60
        assert before < set(records(store))  # nothing is rewritten
    assert pykvseq.Store().stats()["tokens"] == 1200

    with pykvseq.attach(llm):
        next(llm.generate([*prompt, tail[0]]))
    llm.n_tokens = len(prompt)
    assert kl(reference, log_probabilities(llm, tail)) < 1.5 * once
