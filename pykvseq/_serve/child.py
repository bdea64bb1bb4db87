"""The llama-server process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

from pykvseq._errors import LlamaError
from pykvseq._serve.flags import child_environment
from pykvseq._serve.folder import PrivateFolder

_KEPT_OUTPUT_BYTES = 1 << 14
_LAST_LINES = 20
_GRACE_SECONDS = 3
_ANSWER_SECONDS = 60  # A first start may compile GPU kernels.

HOW_TO_GET_IT = "install llama.cpp (`brew install llama.cpp`, or conda-forge's llama.cpp), or give --llama-server PATH"


def find_program(name: str) -> str:
    program = shutil.which(name)
    if program is None:
        raise LlamaError(f"cannot find a program called {name}: {HOW_TO_GET_IT}")
    return program


def ask(program: str, flag: str) -> str:
    """Return all that the program prints for a flag such as --help."""
    try:
        done = subprocess.run(
            [program, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LlamaError(f"cannot run {program}: {error}") from None
    return (done.stdout + done.stderr).decode(errors="replace")


def _write_to_stderr(text: bytes) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(text)
        sys.stderr.buffer.flush()


class Child:
    """A running llama-server, whose output goes on to this process's standard error.

    Attributes:
        exited: A task that ends with the exit status.
    """

    def __init__(self, process: asyncio.subprocess.Process, folder: PrivateFolder) -> None:
        self._process = process
        self._folder = folder
        self._output = b""
        folder.guard(process.pid)
        self.exited = asyncio.create_task(self._copy_output())

    @classmethod
    async def start(cls, command: list[str], variables: dict[str, str], folder: PrivateFolder) -> Child:
        """Start the server on the folder's socket, with those variables added to its environment."""
        folder.socket.unlink(missing_ok=True)
        process = await asyncio.create_subprocess_exec(
            *command,
            *("--host", folder.socket),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=child_environment() | variables,
            umask=0o077,
            start_new_session=True,  # Ctrl-C must leave it running until its slots are saved.
        )
        return cls(process, folder)

    async def _copy_output(self) -> int:
        """Only whole lines are copied, so that the proxy's own do not land within one."""
        assert self._process.stdout
        unwritten = b""
        while text := await self._process.stdout.read(_KEPT_OUTPUT_BYTES):
            self._output = (self._output + text)[-_KEPT_OUTPUT_BYTES:]
            unwritten += text
            end = max(unwritten.rfind(b"\n"), unwritten.rfind(b"\r")) + 1  # A progress bar ends its lines with \r.
            _write_to_stderr(unwritten[:end])
            unwritten = unwritten[end:]
        _write_to_stderr(unwritten)
        return await self._process.wait()

    def describe_exit(self) -> str:
        status = self.exited.result()
        how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        lines = self._output.decode(errors="replace").splitlines()[-_LAST_LINES:]
        return "\n  ".join([f"llama-server {how}. Its last lines were:", *lines])

    async def stop(self) -> None:
        """End the server, and any process that it started."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            await asyncio.wait([self.exited], timeout=_GRACE_SECONDS)
        self._folder.guard(None)
