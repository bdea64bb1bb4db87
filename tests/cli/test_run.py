"""`kvseq run` reads a prompt however it was saved, names what is wrong with one, and loses nothing to Ctrl-C."""

import json
import signal
import subprocess
import time

import pytest
from llama_server import wait_until
from support.command import COMMAND, INTERRUPTED, LOSSLESS, kvseq, refusal, report, run, start
from support.records import Record, stored

import pykvseq

LINES = "Dear Zoë,\nthe rain 🌧 has stopped.\n"


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + LINES.encode("utf-16-be"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be"],
)
def test_a_prompt_is_the_same_however_it_was_saved(small, tmp_path, saved):
    plain = run(small(), LINES)
    path = tmp_path / "my prömpt.txt"
    path.write_bytes(saved)
    again = report("run", "-m", small(), "-f", path, "-n", 1)
    assert again["prompt_tokens"] == plain["prompt_tokens"]
    assert again["evaluated_tokens"] == 1


def test_a_binary_file_keeps_its_line_ends(tiny, tmp_path):
    model = tiny()
    with_crlf = "".join(f"Rule {number} of the house.\r\n" for number in range(30))
    path = tmp_path / "prompt"
    path.write_bytes(with_crlf.encode())

    kvseq("warm", "-m", model, "-f", path)
    assert "line ends: the prompt has CRLF" in pykvseq.Store().why(model, with_crlf)["cause"]
    assert "The cause is line ends" in kvseq("cache", "why", "-m", model, "-bf", path).stdout
    assert "has CRLF line ends" in kvseq("cache", "why", "-m", model, "-f", path).stderr

    kvseq("cache", "purge")
    kvseq("warm", "-m", model, "--binary-file", path)
    assert report("run", "-m", model, "-p", with_crlf, "-n", 1)["evaluated_tokens"] == 1
    assert "line ends: the prompt has LF" in report("cache", "why", "-m", model, "-f", path)["cause"]
    assert "cause" not in report("cache", "why", "-m", model, "-p", with_crlf.replace("7", "seven"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the prompt is empty"),
        (b"\xef\xbb\xbf", "the prompt is empty"),
        (b"ok\ncaf\xe9", "invalid UTF-8 on line 2"),
        ("text".encode("utf-16-le"), "zero byte on line 1"),
    ],
)
def test_unusable_prompts(model, content, cause):
    assert cause in refusal("run", "-m", model, "-f", "-", stdin=content)


def test_failures_name_their_cause(model, text, tmp_path):
    assert "longer than the context: 300 tokens against 299" in refusal("run", "-m", model, "-p", text(300), "-c", 299)
    assert "longer than the context" in refusal("warm", "-m", model, "-p", " 1" * 5000)
    assert "absent.gguf: No such file" in refusal("run", "-m", tmp_path / "absent.gguf", "-p", "Hi")
    assert "absent.txt: No such file" in refusal("run", "-m", model, "-f", tmp_path / "absent.txt")
    assert "Is a directory" in refusal("run", "-m", tmp_path, "-p", "Hi")

    truncated = tmp_path / "cut.gguf"
    truncated.write_bytes(model.read_bytes()[:5_000_000])
    assert "cannot load the model" in refusal("run", "-m", truncated, "-p", "Hi")
    assert "cannot load the LoRA" in refusal("run", "-m", model, "-p", "Hi", "--lora", truncated)
    assert "cannot find libllama" in refusal("run", "-m", model, "-p", "Hi", env={"LLAMA_CPP_LIB_PATH": str(tmp_path)})


@pytest.mark.parametrize("megabytes", [30, 100])
def test_a_huge_prompt_is_refused_without_being_tokenized(model, tmp_path, megabytes):
    sentence = "All work and no play. "
    huge = tmp_path / "huge"
    huge.write_text(sentence * (megabytes * 1_000_000 // len(sentence)))
    within_2_gb = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "-"]
    for words in (["run", "-c", "2048"], ["warm"], ["cache", "why"]):
        command = [*within_2_gb, COMMAND, *words, "-t", "1", "-m", model, "-f", huge]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        assert "longer than the context" in done.stderr


def test_a_prompt_may_fill_the_context(tiny, text):
    assert run(tiny(), text(256), "-c", 256, n=5)["generated_tokens"] == 1


def test_a_seed_repeats_and_a_hit_does_not_change_it(model):
    def story(seed):
        return report("run", "-m", model, "-p", "Once upon a time", "-n", 20, "--seed", seed, *LOSSLESS)

    cold = story(seed=1)
    warm = story(seed=1)
    assert warm["cached_tokens"] > 0
    assert warm["text"] == cold["text"]
    assert story(seed=2)["text"] != cold["text"]


def test_ctrl_c_in_a_long_prefill_keeps_its_progress(model, text, store):
    with start("run", "-m", model, "-p", text(7000), "--json", stdout=subprocess.PIPE) as process:
        wait_until(lambda: stored(store, Record.ROOT))  # which is written just before the prefill starts
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert json.loads(process.stdout.read())["generated_tokens"] == 0
        assert process.wait() == INTERRUPTED
    assert 512 <= pykvseq.Store().why(model, text(7000))["stored_tokens"] < 7000
