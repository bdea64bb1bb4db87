"""Runs each C++ test in this folder optimized, and under ASan and UBSan. Those of the policy run under TSan too."""

import subprocess

import pytest
from support.paths import BUILD, ROOT

PROGRAMS = {
    "optimized": BUILD / "wheel" / "bin" / "kvseq-tests",
    "asan": BUILD / "sanitized" / "bin" / "kvseq-tests",
    "tsan": BUILD / "threads" / "bin" / "kvseq-policy-tests",
}


def cases():
    for build, program in PROGRAMS.items():
        names = subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()
        assert names
        yield from ((name, build) for name in names)


@pytest.mark.parametrize(("name", "build"), list(cases()))
def test_native(name, build):
    done = subprocess.run([PROGRAMS[build], name], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
