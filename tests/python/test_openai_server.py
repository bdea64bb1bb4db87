import contextlib
import os
import re
import subprocess
import sys

import openai

import pykvseq


@contextlib.contextmanager
def serving(model, log):
    """Yield a client of a server on a free port, and end the server as a service manager would."""
    command = [
        sys.executable,
        "-m",
        "pykvseq.server",
        "--model",
        model,
        "--n_ctx",
        "1024",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    environment = {name: value for name, value in os.environ.items() if name not in ("HOST", "PORT")}
    with subprocess.Popen(
        [*command, "--kvseq-level", "lossless"], stderr=subprocess.PIPE, text=True, errors="replace", env=environment
    ) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            yield openai.OpenAI(
                base_url=f"{address}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
            )
        finally:
            server.terminate()
            log.append(server.stderr.read())


def test_the_openai_server_remembers_across_a_restart(model, text):
    request = {"model": "any", "max_tokens": 8, "temperature": 0, "messages": [{"role": "user", "content": text(300)}]}
    log = []
    with serving(model, log) as client:
        first = client.chat.completions.create(**request)
    with serving(model, log) as client:
        chunks = list(client.chat.completions.create(**request, stream=True))

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "prefix-match hit" not in log[0]
    assert f"{first.usage.prompt_tokens - 1} prefix-match hit, remaining 1 prompt tokens to eval" in log[1]
    assert pykvseq.Store().stats()["hits"] == 1
