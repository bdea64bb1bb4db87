"""The slow checks: default calibrations, long and odd texts, and kills of the real command."""

import json
import random
import subprocess
import time

import models
import pytest
from support import COMMAND, PROSE, folder_size, report, run

import pykvseq

pytestmark = pytest.mark.full


def odd_text(kind):
    dice = random.Random(0)
    if kind == "logs":
        lines = (
            {"at": 1700000000 + 7 * i, "path": f"/v1/{dice.getrandbits(24):x}", "ms": dice.randrange(900)}
            for i in range(200)
        )
        return "\n".join(map(json.dumps, lines))
    if kind == "digits":
        return "".join(dice.choices("0123456789", k=4000))
    if kind == "chinese":
        words = "我们 今天 学校 问题 发展 经济 因为 所以 已经 可以 城市 研究 重要 时间 的 了 在 是 。"
        return "".join(dice.choices(words.split(), k=2500))
    return " the" * 4000


@pytest.fixture(scope="module", params=["135M", "360M"])
def calibrated(request, tmp_path_factory):
    """A model, and the flags that find its profile."""
    model, folder = models.fetch(f"HuggingFaceTB/SmolLM2-{request.param}-Instruct"), tmp_path_factory.mktemp("full")
    assert report("calibrate", "-m", model, "--dir", folder, timeout=7200)["profile_bytes"] <= model.stat().st_size / 10
    return "-m", model, "--dir", folder


@pytest.mark.parametrize(
    ("kind", "n_tokens"),
    [
        ("prose", 256),
        ("prose", 2048),
        ("prose", 7900),
        *((kind, 1024) for kind in ("logs", "digits", "chinese", "repeated")),
    ],
)
def test_levels_keep_their_promise(calibrated, tmp_path, kind, n_tokens):
    (tmp_path / "text").write_text(PROSE if kind == "prose" else odd_text(kind))
    rows = {
        row["level"]: row
        for row in report("measure", *calibrated, "-f", tmp_path / "text", "--tokens", n_tokens)["results"]
    }
    assert rows["high"]["kl"] <= rows["q5_0"]["kl"]
    assert rows["compact"]["kl"] <= rows["q4_0"]["kl"]


def test_two_hundred_kills_of_the_command(model, text, store, monkeypatch):
    monkeypatch.setenv("KVSEQ_MAX_SIZE", "6M")
    dice, mid_change = random.Random(0), 0
    flags = ["--level", "lossless"]
    expected = run(model, text(40), *flags, n=6)["text"]
    for i in range(200):
        command = [COMMAND, "run", "-m", model, "-p", text(40) + text(20, 100 + 30 * i), "-n", "1", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.read(1)  # the answer comes just before the save
            time.sleep(dice.uniform(0, 0.03))
            process.kill()
        mid_change += (store / "store" / "kvseq.changing").exists()
        assert folder_size(store) <= 6_000_000
        if i % 20 == 19:
            after = run(model, text(40), *flags, n=6)
            assert (after["cached_tokens"], after["text"]) == (39, expected)
    assert mid_change > 10
    assert pykvseq.Store().verify()["repairs"] == []
