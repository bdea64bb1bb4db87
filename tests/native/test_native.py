"""Runs each C++ test in this folder optimized, and under ASan and UBSan. Those of the policy run under TSan too."""

import subprocess

import pytest
from support.marks import case_in_full
from support.paths import BUILD, ROOT

PROGRAMS = {
    "optimized": BUILD / "wheel" / "bin" / "kvseq-tests",
    "asan": BUILD / "sanitized" / "bin" / "kvseq-tests",
    "tsan": BUILD / "threads" / "bin" / "kvseq-policy-tests",
}
# These take the longest. `make test` runs them optimized only.
SLOW_UNDER_ASAN = {"two_hundred_kills_leave_the_store_sound", "nothing_drifts_over_131072_positions"}


def cases():
    for build, program in PROGRAMS.items():
        names = subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()
        assert names
        for name in names:
            if build == "asan" and name in SLOW_UNDER_ASAN:
                yield case_in_full(name, build)
            else:
                yield name, build


@pytest.mark.parametrize(("name", "build"), list(cases()))
def test_native(name, build):
    done = subprocess.run([PROGRAMS[build], name], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
