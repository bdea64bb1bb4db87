"""`python -m pykvseq.server` is llama-cpp-python's OpenAI server, with a cache that outlives it."""

import contextlib
import os
import re
import subprocess
import sys

import openai
from support.server import message
from support.store import stats


def read_address(log):
    for line in log:
        found = re.search(r"http://127\.0\.0\.1:\d+", line)
        if found:
            return found[0]
    raise AssertionError("the server ended before it listened")


@contextlib.contextmanager
def serving(model, logs, folder):
    """Yield a client of a server on a free port. Then end it as a service manager would, and add its log to `logs`."""
    command = [sys.executable, "-m", "pykvseq.server", "--model", model, "--n_ctx", "1024"]
    command += ["--host", "127.0.0.1", "--port", "0", "--kvseq-level", "lossless"]
    environment = {name: value for name, value in os.environ.items() if name not in ("HOST", "PORT")}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as server:
        try:
            address = read_address(server.stderr)
            http = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=f"{address}/v1", api_key="none", http_client=http)
        finally:
            server.terminate()
            logs.append(server.stderr.read())


def test_the_openai_server_remembers_across_a_restart(any_model, text, tmp_path):
    request = {"model": "any", "max_tokens": 8, "temperature": 0, "messages": [message("user", text(300))]}
    logs = []
    with serving(any_model, logs, tmp_path) as client:
        first = client.chat.completions.create(**request)
    with serving(any_model, logs, tmp_path) as client:
        chunks = list(client.chat.completions.create(**request, stream=True))

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) != ""
    assert "prefix-match hit" not in logs[0]
    assert f"{first.usage.prompt_tokens - 1} prefix-match hit, remaining 1 prompt tokens to eval" in logs[1]
    assert stats()["hits"] == 1
