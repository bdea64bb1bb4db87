"""Each file operation in the cache's folder, SQLite's too, fails in turn; and the process is killed at each."""

import collections
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile

import pytest
from builds import shared_library
from support import ROOT, report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library as glibc does")

# A plain, a hybrid and a sliding-window model. The full sweep has a profile for `high`.
SWEEPS = [
    ("llama", "high", ["save", "verify", "list"]),
    ("llama", "lossless", ["evict", "restore after a crash"]),
    ("lfm2", "lossless", ["restore", "verify damaged"]),
    ("gemma3", "compact", ["restore", "verify without index"]),
]


@pytest.fixture(scope="module")
def sweep(small, tmp_path_factory):
    """Return a function that runs all the sweeps, and returns how many cases each call had."""
    models = {family: small(family) for family, _, _ in SWEEPS}
    folder = tmp_path_factory.mktemp("sweep")
    shared_library(folder / "interposer.so", (ROOT / "tests" / "fault_sweep.c").read_text(), "-ldl")

    def run_one(family, level, operations, sample, profile):
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as scratch:
            task = {"folder": scratch, "model": str(models[family]), "level": level, "operations": operations}
            task |= {"profile": profile if level == "high" else None, "sample": sample}
            done = subprocess.run(
                [sys.executable, ROOT / "tests" / "fault_sweep.py", json.dumps(task)],
                env=os.environ | {"LD_PRELOAD": str(folder / "interposer.so"), "OPENBLAS_NUM_THREADS": "1"},
                capture_output=True,
                text=True,
                timeout=3600,
            )
        assert done.returncode == 0, f"{family} at {level} crashed:\n{done.stderr[-2000:]}"
        outcome = json.loads(done.stdout)
        return outcome["counts"], [f"{family} at {level}, {failure}" for failure in outcome["failures"]]

    def run_all(sample=None, profile=None):
        counts, failures = collections.Counter(), []
        with concurrent.futures.ThreadPoolExecutor(len(SWEEPS)) as pool:
            for more_counts, more_failures in pool.map(lambda each: run_one(*each, sample, profile), SWEEPS):
                counts.update(more_counts)
                failures += more_failures
        print(f"{counts.total()} cases, of which {len(failures)} failed", *failures, sep="\n")
        assert len(failures) == 0
        return counts

    return run_all


def test_a_sample_of_faults_loses_nothing(sweep):
    assert sweep(sample=20).total() == 20 * sum(len(operations) for _, _, operations in SWEEPS)


@pytest.mark.full
def test_no_fault_loses_anything(sweep, small):
    counts = sweep(profile=report("calibrate", "-m", small(), "-c", 512, "--tokens", 2048)["profile"])
    assert counts.total() >= 10_000
    # A call under another name, in another C library, would slip past the interposer.
    calls = {"index": "open fstat fcntl pread pwrite", "rec": "open fstat pread stat unlink", "gguf": "open pread"}
    calls |= {"tmp-*": "open write fsync rename", "lock": "flock", "store": "readdir fsync"}
    for suffix, names in calls.items():
        assert set(names.split()) <= {call.split()[0] for call in counts if call.endswith(suffix)}
