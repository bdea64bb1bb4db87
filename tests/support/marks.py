"""Marks for tests and their parameters."""

import sys

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it preloads or links a library as glibc does")


def in_full(*values):
    """Return parameters that only `make test-full` runs."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def case_in_full(*values):
    """Return one case of several parameters that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)
