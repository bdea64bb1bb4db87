"""Describes the machine that takes a measurement."""

from __future__ import annotations

import datetime
import os
import platform
import subprocess
import sys
from pathlib import Path

import llama_cpp
from report.results import Machine

N_CORES = os.cpu_count() or 1


def _cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    fields = {}
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    if "cpu family" not in fields:
        return platform.machine()
    # A virtual machine may give only a brand as the name. The family and the model tell the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def describe_machine(cpu_name: str | None) -> Machine:
    return Machine(
        cpu=cpu_name or _cpu_name(),
        cores=N_CORES,
        llama_cpp_python=llama_cpp.__version__,
        date=datetime.date.today().isoformat(),
    )
