"""Killing the real command in the middle of its saves breaks neither the store nor its cap."""

import random
import subprocess
import time

import pytest
from support.command import LOSSLESS, run, start
from support.store import change_marker, folder_size

import pykvseq

CAP = 6_000_000


@pytest.mark.full
def test_two_hundred_kills_of_the_command(model, text, store, monkeypatch):
    monkeypatch.setenv("KVSEQ_MAX_SIZE", str(CAP))
    opening = text(40)
    expected = run(model, opening, *LOSSLESS, n=6)["text"]
    dice = random.Random(0)
    n_killed_in_a_change = 0
    for i in range(200):
        words = "run", "-m", model, "-p", opening + text(20, 100 + 30 * i), "-n", 1, *LOSSLESS
        with start(*words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.read(1)  # the answer comes just before the save
            time.sleep(dice.uniform(0, 0.03))
            process.kill()
        if change_marker(store).exists():
            n_killed_in_a_change += 1
        assert folder_size(store) <= CAP
        if i % 20 == 19:
            after = run(model, opening, *LOSSLESS, n=6)
            assert after["cached_tokens"] == 39
            assert after["text"] == expected
    assert n_killed_in_a_change > 10
    assert pykvseq.Store().verify()["repairs"] == []
