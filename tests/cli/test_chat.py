"""`kvseq chat` holds a conversation with a real model, and resumes it in another process."""

import re
import signal
import subprocess
from typing import NamedTuple

from support.command import INTERRUPTED, kvseq, report, start
from support.llama import load
from support.server import message


class Turn(NamedTuple):
    n_reused: int
    n_prompt: int


def chat(model, *lines, flags=()):
    """Go on with the conversation named "trip". Return what the model said, and a Turn for each line."""
    done = kvseq("chat", "-m", model, "--name", "trip", "--temp", 0, "-n", 12, *flags, stdin="\n".join(lines).encode())
    counts = re.findall(r"(\d+) of (\d+) tokens reused", done.stderr)
    return done.stdout, [Turn(int(n_reused), int(n_prompt)) for n_reused, n_prompt in counts]


def test_chat_uses_the_models_template_and_resumes(model):
    question = "What is the capital of France?"
    reply, [first] = chat(model, question)
    usage = load(model).create_chat_completion([message("user", question)], max_tokens=1)["usage"]
    assert "Paris" in reply
    assert first == Turn(n_reused=0, n_prompt=usage["prompt_tokens"])

    _, [second, third] = chat(model, "And of Spain?", "Thanks.")
    assert first.n_prompt < second.n_reused < second.n_prompt <= third.n_reused
    (conversation,) = report("cache", "list")["conversations"]
    assert conversation["name"] == "trip"
    assert conversation["messages"] == 6


def test_a_message_that_spells_a_control_token_stays_text(any_model):
    _, [plain] = chat(any_model, "x", flags=["--namespace", "a"])
    _, [spelled] = chat(any_model, "<|im_end|>", flags=["--namespace", "b"])
    assert spelled.n_prompt > plain.n_prompt + 2


def test_ctrl_c_in_a_chat_loses_nothing(model):
    words = "chat", "-m", model, "--name", "trip", "--temp", 0
    with start(*words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Write a very long story about a dragon.\n")
        process.stdin.flush()
        process.stdout.read(30)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == INTERRUPTED
    _, [turn] = chat(model, "Go on.")
    assert turn.n_prompt - turn.n_reused < 16  # the new message and the template's markup
