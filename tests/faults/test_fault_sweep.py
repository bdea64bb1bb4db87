"""Nothing stored is lost when any one file operation in the cache's folder fails, or the process is killed there.

SQLite's operations count too. fault_sweep.py has the checks.
"""

import collections
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.builds import shared_library
from support.marks import in_full, needs_linux
from support.processes import interpreter

pytestmark = needs_linux

HERE = Path(__file__).parent

# A plain, a hybrid and a sliding-window model.
SWEEPS = [
    {"family": "llama", "level": "high", "hot_size": 0, "operations": ["save", "verify", "list"]},
    {"family": "llama", "level": "lossless", "hot_size": 0, "operations": ["evict", "restore after a crash"]},
    {"family": "lfm2", "level": "lossless", "hot_size": "1G", "operations": ["restore", "verify damaged"]},
    {"family": "gemma3", "level": "compact", "hot_size": 0, "operations": ["restore", "verify without index"]},
    {"family": "llama", "level": "high", "hot_size": "1G", "operations": ["save", "save beside raw chunks", "compact"]},
]
# Each of its cases takes seconds, so even `make test-full` runs a sample of them.
CALIBRATION = {"family": "llama", "level": "high", "hot_size": "1G", "operations": ["calibrate"]}


def run_sweep(task, library):
    """Return what fault_sweep.py's `sweep` returns for those arguments, in a process that has the library preloaded."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where a sync costs nothing
    with tempfile.TemporaryDirectory(dir=in_memory) as folder:
        env = {"LD_PRELOAD": str(library), "OPENBLAS_NUM_THREADS": "1"}
        done = interpreter(HERE / "fault_sweep.py", json.dumps(task | {"folder": folder}), env=env, timeout=3600)
    return json.loads(done.stdout)


def run_sweeps(sweeps, small, folder, sample_size=None, profile=None):
    """Return how many cases each call had. The sweeps at `high` use `profile`, if there is one."""
    library = folder / "interposer.so"
    shared_library(library, (HERE / "fault_sweep.c").read_text(), "-ldl")
    tasks = [
        {
            "model": str(small(sweep["family"])),
            "level": sweep["level"],
            "hot_size": sweep["hot_size"],
            "operations": sweep["operations"],
            "profile": profile if sweep["level"] == "high" else None,
            "sample_size": sample_size,
        }
        for sweep in sweeps
    ]
    with ThreadPoolExecutor(len(tasks)) as pool:
        outcomes = list(pool.map(lambda task: run_sweep(task, library), tasks))

    counts = collections.Counter()
    failures = []
    for sweep, outcome in zip(sweeps, outcomes, strict=True):
        counts.update(outcome["counts"])
        failures += [f"{sweep['family']} at {sweep['level']}, {failure}" for failure in outcome["failures"]]
    print(f"{counts.total()} cases, of which {len(failures)} failed", *failures, sep="\n")
    assert len(failures) == 0
    return counts


def test_a_sample_of_faults_loses_nothing(small, small_calibration, tmp_path):
    n_operations = sum(len(sweep["operations"]) for sweep in SWEEPS)
    counts = run_sweeps(SWEEPS, small, tmp_path, sample_size=20, profile=small_calibration["profile"])
    assert counts.total() == 20 * n_operations


@pytest.mark.parametrize("n_cases", [6, *in_full(300)])
def test_a_sample_of_faults_in_a_calibration_loses_nothing(small, tmp_path, n_cases):
    assert run_sweeps([CALIBRATION], small, tmp_path, sample_size=n_cases).total() == n_cases


@pytest.mark.full
def test_no_fault_loses_anything(small, small_calibration, tmp_path):
    counts = run_sweeps(SWEEPS, small, tmp_path, profile=small_calibration["profile"])
    assert counts.total() >= 10_000

    # A call under another name, in another C library, would slip past the interposer. So these must have been seen.
    calls_by_path_ending = {
        "index": {"open", "fstat", "fcntl", "pread", "pwrite"},
        "rec": {"open", "fstat", "pread", "stat", "unlink"},
        "gguf": {"open", "pread"},
        "tmp-*": {"open", "write", "fsync", "rename"},
        "lock": {"flock"},
        "store/2": {"readdir", "fsync"},
    }
    for ending, names in calls_by_path_ending.items():
        assert names <= {call.split()[0] for call in counts if call.endswith(ending)}
