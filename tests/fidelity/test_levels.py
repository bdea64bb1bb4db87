"""`high` and `compact` keep their promises on text that calibration never saw: prose, and odd text too.

These are slow. test_near_duplicates.py has the check on unseen text that `make test` runs.
"""

import json
import random

import models
import pytest
import tiny_models
from support.command import by_level, report, run
from support.fidelity import kl, log_probabilities
from support.llama import load, sequence_buffer, set_sequence
from support.store import install_profile, record_files, stored_tokens
from support.texts import PROSE

import pykvseq

pytestmark = [pytest.mark.full, pytest.mark.real_model]

ODD_KINDS = ["logs", "digits", "chinese", "repeated", "nearly repeated"]


def check_promises(rows):
    assert rows["high"]["kl"] <= rows["q5_0"]["kl"]
    assert rows["compact"]["kl"] <= rows["q4_0"]["kl"]


def odd_text(kind):
    dice = random.Random(0)
    if kind == "logs":
        events = [
            {"at": 1700000000 + 7 * i, "path": f"/v1/{dice.getrandbits(24):x}", "ms": dice.randrange(900)}
            for i in range(200)
        ]
        return "\n".join(map(json.dumps, events))
    if kind == "digits":
        return "".join(dice.choices("0123456789", k=4000))
    if kind == "chinese":
        words = "我们 今天 学校 问题 发展 经济 因为 所以 已经 可以 城市 研究 重要 时间 的 了 在 是 。"
        return "".join(dice.choices(words.split(), k=2500))
    if kind == "repeated":
        return " the" * 4000
    # The model is chaotic on this: even a q8_0 cache has a KL of 0.4.
    other_words = dice.choices(["cat", "dog", "sun", "sea", "road", "tree"], k=220)
    return "".join(" the" * 17 + f" {word}" for word in other_words)


@pytest.fixture(scope="module", params=["135M", "360M"])
def calibrated_model(request, once):
    """The flags for a model, and for a cache that has its profile from a default calibration."""

    def calibrate(folder):
        model = models.fetch(f"HuggingFaceTB/SmolLM2-{request.param}-Instruct")
        outcome = report("calibrate", "-m", model, "--dir", folder, timeout=7200)
        assert outcome["profile_bytes"] <= model.stat().st_size / 10
        return ["-m", model, "--dir", folder]

    return once(f"default-calibration-{request.param}", calibrate)


@pytest.mark.parametrize(
    ("kind", "n_tokens"), [("prose", 256), ("prose", 2048), ("prose", 7900), *((kind, 1024) for kind in ODD_KINDS)]
)
def test_levels_keep_their_promise(calibrated_model, tmp_path, kind, n_tokens):
    (tmp_path / "text").write_text(PROSE if kind == "prose" else odd_text(kind))
    rows = by_level(report("measure", *calibrated_model, "-f", tmp_path / "text", "--tokens", n_tokens))

    # Storing a text exactly would keep any promise. So say which texts are, and what that costs.
    lossless_bits = rows["lossless"]["bits_per_value"]
    for level in ("high", "compact"):
        if kind in ("repeated", "nearly repeated"):
            assert rows[level]["kl"] == 0
            assert rows[level]["bits_per_value"] == pytest.approx(lossless_bits, rel=0.01)
        else:
            assert rows[level]["kl"] > 0
            assert rows[level]["bits_per_value"] < lossless_bits

    check_promises(rows)


@pytest.mark.parametrize("calibrated", [False, True], ids=["uncalibrated", "calibrated"])
def test_levels_keep_their_promise_on_other_text(calibration, model, text, store, tmp_path, calibrated):
    if calibrated:
        install_profile(calibration["profile"], store)
    (tmp_path / "text").write_text(text(2100))
    outcome = report("measure", "-m", model, "-f", tmp_path / "text", "--tokens", 512)
    assert (outcome["profile"] is not None) == calibrated
    assert outcome["measured_texts"] == 3

    rows = by_level(outcome)
    check_promises(rows)
    assert rows["high"]["bits_per_value"] < (2.2 if calibrated else 5)
    assert rows["compact"]["bits_per_value"] < (1.5 if calibrated else 3.8)
    assert rows["lossless"]["kl"] == 0
    assert rows["lossless"]["top1"] == 1

    surprisal = outcome["floor_bits_per_token"]
    assert 1 < surprisal < outcome["floor_coded_bits_per_token"] < 1.03 * surprisal
    assert outcome["floor_coded_bits_per_token"] < rows["replay"]["bits_per_token"] < 16


@pytest.mark.parametrize("weights", ["gpt2", "Q4_K_M"])
def test_other_real_weights(model, text, tmp_path, weights):
    path = tmp_path / "model.gguf"
    if weights == "gpt2":
        tiny_models.gpt2(path)
    else:
        models.requantize(model, path, weights)
    report("calibrate", "-m", path, "-c", 1024, "--tokens", 6144, timeout=3600)
    (tmp_path / "text").write_text(text(4000))
    rows = by_level(report("measure", "-m", path, "-f", tmp_path / "text", "-c", 1024))
    print(rows)
    check_promises(rows)
    assert run(path, text(500))["cached_tokens"] == 0
    assert run(path, text(500))["evaluated_tokens"] == 1


def test_twenty_restarts_add_little_error(profile, model, text, store):
    llm = load(model, n_ctx=1536, logits_all=True)
    tokens = llm.tokenize(text(1400).encode())
    prompt = tokens[:1200]
    tail = tokens[1200:] + tokens[300:400]  # what comes next, and a quotation
    llm.eval(prompt)
    exact = sequence_buffer(llm)
    reference = log_probabilities(llm, tail)
    set_sequence(llm, pykvseq.decompress(pykvseq.compress(exact, model), model), prompt)
    kl_of_one_save = kl(reference, log_probabilities(llm, tail))

    for end in range(60, 1201, 60):
        before = set(record_files(store))
        with pykvseq.attach(llm) as cache:  # which empties the context, as a restart would
            next(llm.generate(prompt[:end]))
        assert cache.restored_tokens == end - 60
        assert before < set(record_files(store))  # nothing is rewritten
    assert stored_tokens() == 1200

    with pykvseq.attach(llm):
        next(llm.generate([*prompt, tail[0]]))
    llm.n_tokens = len(prompt)
    assert kl(reference, log_probabilities(llm, tail)) < 1.5 * kl_of_one_save
