"""The command line as people use it: input, flags, chat and Ctrl-C."""

import json
import re
import signal
import subprocess
import time

import pytest
from support import COMMAND, kvseq, load, refusal, report, run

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
def test_a_prompt_is_the_same_however_it_was_saved(tiny, tmp_path, saved):
    plain = run(tiny("llama"), LINES)
    path = tmp_path / "my prömpt.txt"
    path.write_bytes(saved)
    again = report("run", "-m", tiny("llama"), "-f", path, "-n", 1)
    assert (again["prompt_tokens"], again["evaluated_tokens"]) == (plain["prompt_tokens"], 1)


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
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:5_000_000])
    assert "cannot load the model" in refusal("run", "-m", tmp_path / "cut.gguf", "-p", "Hi")
    assert "cannot load the LoRA" in refusal("run", "-m", model, "-p", "Hi", "--lora", tmp_path / "cut.gguf")
    assert "cannot find libllama" in refusal("run", "-m", model, "-p", "Hi", env={"LLAMA_CPP_LIB_PATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("frobnicate", "unknown command"),
        ("run -p x", "missing -m"),
        ("run -m x", "missing the prompt"),
        ("run -m x -p x -f y", "not both"),
        ("run -m x -f x -bf y", "not both"),
        ("run -m x -p x --override-kv a=1", "KEY=TYPE:VALUE"),
        ("run -m x -p x --level best", "unknown level"),
        ("run -m x -p x -n many", "whole number"),
        ("run -m x -p x --wat", "unknown flag"),
        ("run -m", "needs a value"),
        ("run -m x -p x -ctk q3", "unknown cache type"),
        ("compress a -m x", "missing -o"),
        ("inspect", "missing the input"),
        ("cache", "missing the action"),
        ("cache pin", "missing an entry"),
    ],
)
def test_usage_errors(words, cause):
    assert cause in refusal(*words.split(), status=2)


def test_every_command_has_help():
    commands = re.findall(r"^  (\w+) ", kvseq("--help").stdout, re.MULTILINE)
    assert len(commands) == 9
    for command in commands:
        assert kvseq(command, "--help").stdout.startswith(f"usage: kvseq {command}")
    assert kvseq("--version").stdout == f"kvseq {pykvseq.__version__}\n"


def test_a_prompt_may_fill_the_context(tiny, text):
    assert run(tiny("llama"), text(256), "-c", 256, n=5)["generated_tokens"] == 1


def test_a_seed_repeats_and_a_hit_does_not_change_it(model):
    texts = [
        report("run", "-m", model, "-p", "Once upon a time", "-n", 20, "--seed", seed, "--level", "lossless")["text"]
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_a_model_in_the_download_cache(tiny, tmp_path):
    snapshot = tmp_path / "hub" / "models--some--Tiny-GGUF" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (snapshot / "Tiny-Q8_0.gguf").symlink_to(tiny("llama"))
    (snapshot / "Tiny-IQ8_0.gguf").touch()
    (snapshot / "mmproj-Q8_0.gguf").touch()
    options = {"env": {"LLAMA_CACHE": str(tmp_path / "hub")}}
    run(tiny("llama"), LINES)
    for name in ("some/Tiny-GGUF", "some/Tiny-GGUF:q8_0"):
        assert report("run", "-hf", name, "-p", LINES, "-n", 1, **options)["evaluated_tokens"] == 1
    assert "not in llama.cpp's download cache" in refusal("run", "-hf", "some/Tiny-GGUF:Q2_K", "-p", "Hi", **options)


SIDE_FILES = ["mmproj", "imatrix", "mtp-a", "dflash-a", "dspark-a", "eagle3-a"]


@pytest.mark.parametrize(
    ("tag", "wanted", "others"),
    [
        *(("", "one/x-Q5_0", [f"one/{name}-Q8_0"]) for name in SIDE_FILES),
        (":Q8_0", "one/x-Q8_0", [f"one/{name}-Q8_0" for name in SIDE_FILES]),
        (":Q8_0", None, [f"one/{name}-Q8_0" for name in SIDE_FILES]),
        ("", "one/x-MTP-Q8_0", ["one/a-Q5_0"]),
        ("", "one/x-Q4_K_M", ["one/a-Q8_0"]),
        (":F16", "one/x.f16", ["one/a-BF16", "one/a_F16"]),
        (":UD", "one/UD-Q2_K/x", ["one/a"]),
        ("", "one/x-Q8_0-00001-of-00002", ["one/a-Q8_0-00002-of-00002"]),
        ("", "one/best-of-05-Q8_0", ["one/a"]),
        ("", "one/x-Q5_0", ["branch/x-Q4_K_M", "an-old-one/x-Q4_K_M"]),
        (":Q8_0", "branch/x-Q8_0", ["one/x-Q5_0", "an-old-one/x-Q8_0"]),
    ],
)
def test_which_download_is_the_model(tmp_path, tag, wanted, others):
    repository = tmp_path / "models--some--x"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("one")
    (repository / "refs" / "dev").write_text("branch\n")
    for name in filter(None, [wanted, *others]):
        path = repository / "snapshots" / f"{name}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("The refusal of this names the file that was chosen.")
    line = refusal("run", "-hf", f"some/x{tag}", "-p", "Hi", env={"LLAMA_CACHE": str(tmp_path)})
    assert (f"snapshots/{wanted}.gguf" if wanted else "not in llama.cpp's download cache") in line


def test_a_download_whose_blob_is_gone_is_passed_over(small, tmp_path):
    snapshot = tmp_path / "models--some--x" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (snapshot / "x-Q4_K_M.gguf").symlink_to("../../blobs/gone")
    (snapshot / "x-Q8_0.gguf").symlink_to(small())
    kvseq("run", "-hf", "some/x", "-p", "Hi", "-n", 1, env={"LLAMA_CACHE": str(tmp_path)})


def chat(model, *lines, flags=()):
    done = kvseq("chat", "-m", model, "--name", "trip", "--temp", 0, "-n", 12, *flags, stdin="\n".join(lines).encode())
    return done.stdout, [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) tokens reused", done.stderr)]


def test_chat_uses_the_models_template_and_resumes(model):
    reply, [(reused, total)] = chat(model, "What is the capital of France?")
    usage = load(model).create_chat_completion(
        [{"role": "user", "content": "What is the capital of France?"}], max_tokens=1
    )["usage"]
    assert "Paris" in reply
    assert (reused, total) == (0, usage["prompt_tokens"])

    _, [(reused, second), (reused_again, _)] = chat(model, "And of Spain?", "Thanks.")
    assert total < reused < second <= reused_again
    assert report("cache", "list")["conversations"][0].items() >= {"name": "trip", "messages": 6}.items()


def test_a_message_that_spells_a_control_token_stays_text(model):
    _, [(_, plain)] = chat(model, "x", flags=["--namespace", "a"])
    _, [(_, spelled)] = chat(model, "<|im_end|>", flags=["--namespace", "b"])
    assert spelled > plain + 2


def test_ctrl_c_in_a_chat_loses_nothing(model):
    command = [COMMAND, "chat", "-m", model, "--name", "trip", "--temp", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Write a very long story about a dragon.\n")
        process.stdin.flush()
        process.stdout.read(30)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    _, [(reused, total)] = chat(model, "Go on.")
    assert total - reused < 16


def test_ctrl_c_in_a_long_prefill_keeps_its_progress(model, text, store):
    with subprocess.Popen([COMMAND, "run", "-m", model, "-p", text(7000), "--json"], stdout=subprocess.PIPE) as process:
        while not any(b"identity" in path.read_bytes() for path in store.glob("store/*.rec")):
            time.sleep(0.05)  # the root is written just before the prefill starts
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert json.loads(process.stdout.read())["generated_tokens"] == 0
        assert process.wait() == 130
    assert 512 <= pykvseq.Store().why(model, text(7000))["stored_tokens"] < 7000


@pytest.mark.parametrize("megabytes", [30, 100])
def test_a_huge_prompt_is_refused_without_being_tokenized(model, tmp_path, megabytes):
    (tmp_path / "huge").write_text("All work and no play. " * (megabytes * 1_000_000 // 22))
    for words in (["run", "-c", 2048], ["warm"], ["cache", "why"]):
        command = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "-", COMMAND, *words, "-t", 1, "-m", model, "-f", "huge"]
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, "longer than the context" in done.stderr) == (1, True), done.stderr


def test_a_binary_file_keeps_its_line_ends(tiny, tmp_path):
    model, path = tiny("llama"), tmp_path / "prompt"
    sent = "".join(f"Rule {number} of the house.\r\n" for number in range(30))
    path.write_bytes(sent.encode())
    kvseq("warm", "-m", model, "-f", path)
    assert "line ends: the prompt has CRLF" in pykvseq.Store().why(model, sent)["cause"]
    assert "The cause is line ends" in kvseq("cache", "why", "-m", model, "-bf", path).stdout
    assert "has CRLF line ends" in kvseq("cache", "why", "-m", model, "-f", path).stderr

    kvseq("cache", "purge")
    kvseq("warm", "-m", model, "--binary-file", path)
    assert report("run", "-m", model, "-p", sent, "-n", 1)["evaluated_tokens"] == 1
    assert "line ends: the prompt has LF" in report("cache", "why", "-m", model, "-f", path)["cause"]
    assert "cause" not in report("cache", "why", "-m", model, "-p", sent.replace("7", "seven"))
