"""Runs tests/native, as `make test` built it: optimized, and under sanitizers."""

import subprocess

import pytest
from support import ROOT

PROGRAMS = {build: ROOT / "build" / build / "bin" / "kvseq-tests" for build in ("wheel", "sanitized")}
NAMES = subprocess.run([PROGRAMS["wheel"]], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("build", PROGRAMS)
@pytest.mark.parametrize("name", NAMES)
def test_native(name, build):
    done = subprocess.run([PROGRAMS[build], name], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
