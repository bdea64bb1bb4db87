"""Runs each C++ test in this folder three ways: optimized, under ASan and UBSan, and under ThreadSanitizer."""

import subprocess

import pytest
from support.marks import case_in_full
from support.paths import BUILD

# The tests of the layers that start threads of their own. Only `make test-full` runs the others under TSan.
THREADED = ("cache_", "session_", "save_queue_")


def program(build):
    return BUILD / build / "bin" / "kvseq-tests"


def cases():
    names = subprocess.run([program("wheel")], capture_output=True, text=True, check=True).stdout.split()
    assert names
    for name in names:
        yield name, "wheel"
        yield name, "sanitized"
        if name.startswith(THREADED):
            yield name, "threads"
        else:
            yield case_in_full(name, "threads")


@pytest.mark.parametrize(("name", "build"), list(cases()))
def test_native(name, build):
    done = subprocess.run([program(build), name], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
