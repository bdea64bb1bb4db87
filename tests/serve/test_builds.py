"""`kvseq serve` keeps prompts across restarts and upgrades, on each build. Each `proxying` is a restart."""

import json
import struct

import pytest
from llama_server import proxying, serving, stock_program
from support.command import LOSSLESS, kvseq, report, restored, run
from support.llama import load, prefilled
from support.marks import case_in_full, in_full
from support.server import message, post
from support.stock import BUILDS, ROUNDING, USUAL_BUILD, ask, gap, program_of, said
from support.store import install_profile, stats

import pykvseq

QUANTIZED = ("-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0")


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (USUAL_BUILD, USUAL_BUILD),
        *(case_in_full(build, build) for build in ("5649", "7126", "8224", "pinned")),
        case_in_full("7126", "9222"),
        case_in_full("9222", "pinned"),
        case_in_full("pinned", "7126"),
    ],
)
def test_a_long_chat_goes_on_after_a_restart_and_recalls_its_start(model, text, writer, reader):
    messages = [
        message("system", "You are a careful assistant. The door code is 7391."),
        message("user", f"{text(1000)}\n\nWhat is this text about?"),
    ]
    with proxying(program_of(writer), model) as server:
        first = server.chat(messages, 16)
    assert first["prompt_n"] > 1000

    messages += [message("assistant", first["text"]), message("user", "What is the door code?")]
    with proxying(program_of(reader), model) as server:
        # The model is too small to stay on the question. The digits are still its own.
        second = server.chat(messages, 12, grammar='root ::= "The door code is " [0-9]{4}')
        assert server.metric("kvseq_hits_total") == 1
    print(f"{second['prompt_n']} evaluated of over {first['prompt_n']}: {second['text']!r}")
    assert second["prompt_n"] <= 40
    assert "7391" in second["text"]


@pytest.mark.parametrize(
    "flags", [["-np", 2], *in_full([], ["-np", 1], ["-fa", "off"], ["-fa", "on", "-ctk", "q8_0"])], ids=str
)
def test_a_lossless_restore_predicts_what_a_prefill_does(program, tiny, text, flags):
    with proxying(program, tiny(), *flags, *LOSSLESS) as server:
        ask(server, text(300))
        expected = ask(server, text(300))
    with proxying(program, tiny(), *flags, *LOSSLESS) as server:
        found = ask(server, text(300), id_slot=1)
    assert found["prompt_n"] == 1
    assert gap(expected, found) <= ROUNDING


@pytest.mark.parametrize("family", ["llama", *in_full("gemma3", "lfm2", "mamba")])
def test_it_shares_a_store_with_the_command_and_python(program, tiny, text, tmp_path, family):
    """The prompts are too short to be timed. This model prefills so fast that a timed restore may seem the slower."""
    folder = tmp_path / "elsewhere"
    run(tiny(family), text(60), "--dir", folder, "--namespace", "team")
    with proxying(program, tiny(family), "--dir", folder) as server:
        assert server.complete(text(110), cache_salt="team")["prompt_n"] == 50
    llm = load(tiny(family))
    with pykvseq.attach(llm, folder, namespace="team"):
        assert prefilled(llm, text(120)) == 10


def test_it_restores_from_a_shared_store_at_a_url(usual, tiny, text, tmp_path):
    url = f"file://{tmp_path}/team"
    (tmp_path / "team").mkdir()
    with proxying(usual, tiny(), "--dir", tmp_path / "first") as server:
        server.complete(text(600))
    pykvseq.Store(tmp_path / "first").push(url, model=tiny(), prompt=text(600))
    with proxying(usual, tiny(), "--shared", url) as server:
        assert server.complete(text(600))["prompt_n"] == 1


@pytest.mark.usefixtures("no_raw_tier")
def test_it_uses_a_profile_that_the_command_made(usual, any_model, any_profile, text):
    with proxying(usual, any_model) as server:
        server.complete(text(300))
    assert restored(any_model, text(300)) == 299
    any_profile.unlink()
    assert restored(any_model, text(300)) == 0


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--rope-freq-base", 9900], {}),
        ([], {"LLAMA_ARG_ROPE_FREQ_SCALE": "0.999"}),
        (["--override_kv", "llama.rope.freq_base=float:9900"], {}),
        (["--namespace", "team"], {}),
    ],
    ids=["flag", "variable", "override", "namespace"],
)
def test_a_setting_that_no_probe_could_see_still_keeps_entries_apart(usual, tiny, text, monkeypatch, flags, env):
    run(tiny(), text(100))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with proxying(usual, tiny(), *flags) as server:
        assert server.complete(text(100))["prompt_n"] == 100
    assert stats()["tokens"] == 200


def test_a_build_that_computes_other_kv_misses(usual, tiny, text, tmp_path):
    """This server scales RoPE, and nothing but its values can show that."""
    other = tmp_path / "llama-server"
    other.write_text(f'#!/bin/sh\nexec "{usual}" --rope-freq-scale 0.5 "$@"\n')
    other.chmod(0o755)
    run(tiny(), text(100))
    with proxying(other, tiny()) as server:
        assert server.complete(text(100))["prompt_n"] == 100
        assert any("computes other values" in line for line in said(server))


@pytest.mark.full
@pytest.mark.parametrize(
    ("writer", "reader", "hits"),
    [("8224", "9222", False), ("9222", "8224", False), ("7126", "8224", True), ("9222", "pinned", True)],
)
def test_a_quantized_cache_is_shared_only_between_builds_that_rotate_it_alike(model, text, writer, reader, hits):
    with proxying(stock_program(writer), model, *QUANTIZED) as server:
        server.complete(text(200))
    with proxying(stock_program(reader), model, *QUANTIZED) as server:
        found = ask(server, text(200))
        assert found["prompt_n"] == (1 if hits else 200)
        assert gap(ask(server, text(200), cache_prompt=False), found) < 0.5


@pytest.fixture
def quantized_calibration(model, once):
    flags = *QUANTIZED, "-c", 512, "--tokens", 2048
    return once("quantized-calibration", lambda folder: report("calibrate", "-m", model, *flags, "--dir", folder))


@pytest.mark.full
@pytest.mark.usefixtures("no_raw_tier")
@pytest.mark.parametrize("build", ["8224", "9222"])
def test_a_quantized_caches_profile_fits_it_whether_or_not_it_is_rotated(
    model, text, store, quantized_calibration, build
):
    install_profile(quantized_calibration["profile"], store)
    with proxying(stock_program(build), model, *QUANTIZED) as server:
        expected = ask(server, text(600))
    assert stats()["bytes_saved_by_coding"] > 0.6 * stats()["raw_bytes"]
    with proxying(stock_program(build), model, *QUANTIZED) as server:
        found = ask(server, text(600))
    assert found["prompt_n"] == 1
    assert gap(expected, found) < 0.5


@pytest.mark.parametrize("family", ["llama", "gemma3", *in_full("lfm2", "mamba")])
@pytest.mark.parametrize("build", [*BUILDS, *in_full("5649")])
def test_compress_and_decompress_take_each_builds_slot_files(tiny, text, tmp_path, build, family):
    if (build, family) == ("5649", "lfm2"):
        pytest.skip("this build is older than that model")
    model = tiny(family)
    with serving(model, "-np", 1, "--slot-save-path", f"{tmp_path}/", program=program_of(build), kvseq=False) as server:
        server.complete(text(300), id_slot=0)  # Build 7126 takes "-np 1" to mean four slots.
        post(server, "/slots/0?action=save", {"filename": "slot"})
        expected = ask(server, text(301))
        original = (tmp_path / "slot").read_bytes()

        for level in ("lossless", "high"):
            kvseq("compress", tmp_path / "slot", "-m", model, "-o", tmp_path / "slot.kvsq", "--level", level)
            kvseq("decompress", tmp_path / "slot.kvsq", "-m", model, "-o", tmp_path / level)
        assert (tmp_path / "lossless").read_bytes() == original
        described = report("inspect", tmp_path / "slot.kvsq")
        assert described["level"] == ("lossless" if family == "mamba" else "high"), json.dumps(described)

        # The first release can still read what it could write.
        is_old = struct.unpack_from("<I", original, 4) < (4,) and family != "mamba"
        assert struct.unpack_from("<I", (tmp_path / "slot.kvsq").read_bytes(), 4) == (2 if is_old else 1,)

        post(server, "/slots/0?action=restore", {"filename": "high"})
        found = ask(server, text(301))
    assert found["prompt_n"] == 1
    assert gap(expected, found) < 0.2
