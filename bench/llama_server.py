"""Starts the patched llama-server on a free loopback port. The tests use this too."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai

PROGRAM = Path(__file__).parent.parent / "build" / "bin" / "llama-server"


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path, port: int) -> None:
        self.process, self._log, self._port = process, log, port
        self.http = openai.DefaultHttpxClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=900)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=self.http, max_retries=0, timeout=900
        )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def is_ready(self) -> bool:
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            is_listening = probe.connect_ex(("127.0.0.1", self._port)) == 0
        return is_listening and self.http.get("/health").status_code == 200

    def complete(self, prompt: str | list[int], n: int = 1, **fields: object) -> dict[str, Any]:
        """Return the timings of a greedy completion, with its `text`."""
        reply = self.client.completions.create(
            model="any", prompt=prompt, max_tokens=n, temperature=0, extra_body=fields
        )
        return dict((reply.model_extra or {})["timings"], text=reply.choices[0].text)

    def chat(self, messages: Any, n: int = 1, **fields: object) -> dict[str, Any]:
        reply = self.client.chat.completions.create(
            model="any", messages=messages, max_tokens=n, temperature=0, extra_body=fields
        )
        return dict((reply.model_extra or {})["timings"], text=reply.choices[0].message.content)

    def stream(self, prompt: str | list[int], n: int, **fields: object) -> openai.Stream[openai.types.Completion]:
        return self.client.completions.create(
            model="any",
            prompt=prompt,
            max_tokens=n,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True} | fields,
        )

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^llamacpp:{name} (\S+)", self.http.get("/metrics").text, re.MULTILINE)[0])

    def tokenize(self, text: str) -> list[int]:
        return list(self.http.post("/tokenize", json={"content": text}).json()["tokens"])


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def serving(model: Path, *flags: object, program: Path = PROGRAM, kvseq: bool = True) -> Iterator[Server]:
    """Yield a Server, and end it with SIGTERM, as a service manager would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command: list[object] = [
        program,
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-c",
        4096,
        "--metrics",
        "--no-warmup",
    ]
    command += ["-t", os.cpu_count(), *(["--kvseq"] if kvseq else []), *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        server = Server(process, Path(log.name), port)
        try:
            wait_until(server.is_ready)
            yield server
        finally:
            server.http.close()
            process.terminate()
            try:
                status = process.wait(60)
            finally:
                process.kill()  # or leaving Popen would wait for a hung server for ever
        assert status in (0, -9), server.log
