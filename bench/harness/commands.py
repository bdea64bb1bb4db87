"""Runs the programs that the benchmarks measure. Their progress and errors go to stderr."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
from report.results import BenchError, Rows

from harness.paths import BENCH, BUILD

COMMAND = Path(os.environ.get("KVSEQ_COMMAND") or Path(sysconfig.get_path("scripts"), "kvseq")).absolute()
NATIVE_BENCH = BUILD / "wheel" / "bin" / "kvseq-bench"


@dataclass(frozen=True)
class Measured:
    """What a process printed, and what it used."""

    output: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    @property
    def report(self) -> Any:
        """The output, read as JSON."""
        return json.loads(self.output)


def _output_of(words: Sequence[object], variables: dict[str, str] | None = None) -> str:
    command = [str(word) for word in words]
    environment = os.environ | (variables or {})
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=False)
    if done.returncode != 0:
        raise BenchError(f"this command ended with status {done.returncode}: {shlex.join(command)[:500]}")
    return done.stdout


def kvseq(*words: object) -> None:
    """Run a kvseq command that has no report."""
    _output_of([COMMAND, *words])


def kvseq_report(*words: object) -> dict[str, Any]:
    """Run a kvseq command with --json, and return its report."""
    report: dict[str, Any] = json.loads(_output_of([COMMAND, *words, "--json"]))
    return report


def native_bench(*words: object, cache: Path | None = None) -> Rows:
    """Run kvseq-bench, and return its rows. It looks for profiles in the folder `cache`."""
    variables = {"LLAMA_CPP_LIB_PATH": str(Path(llama_cpp.llama_cpp._lib._name).parent)}
    if cache:
        variables["KVSEQ_DIR"] = str(cache)
    rows: Rows = json.loads(_output_of([NATIVE_BENCH, *words], variables))
    return rows


def run_measured(*words: object, variables: dict[str, str] | None = None) -> Measured:
    """Run a program, with further environment variables, and measure its time and memory."""
    wrapper = [sys.executable, "-I", "-S", BENCH / "harness" / "resource_usage.py"]
    output, _, usage = _output_of([*wrapper, *words], variables).rstrip().rpartition("\n")
    return Measured(output=output, **json.loads(usage))


def run_module(name: str, *arguments: object, variables: dict[str, str] | None = None) -> Measured:
    """Run one of the benchmarks' own modules in a new process."""
    search_path = [str(BENCH)]
    if os.environ.get("PYTHONPATH"):
        search_path.append(os.environ["PYTHONPATH"])
    variables = {"PYTHONPATH": os.pathsep.join(search_path)} | (variables or {})
    # -P keeps the working directory off the path: in a checkout, its pykvseq/ has no library.
    return run_measured(sys.executable, "-P", "-m", name, *arguments, variables=variables)


def seconds_to(work: Callable[..., object], *arguments: object) -> float:
    """Call `work`, and return how long it took."""
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began
