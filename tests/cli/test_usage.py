"""Every command explains itself, and a mistake on the command line is named."""

import re

import pytest
from support.command import USAGE_ERROR, kvseq, refusal

import pykvseq


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("frobnicate", "unknown command"),
        ("run -p x", "missing -m"),
        ("run -m x", "missing the prompt"),
        ("run -m x -p x -f y", "not both"),
        ("run -m x -f x -bf y", "not both"),
        ("run -m x -p x --override-kv a=1", "KEY=TYPE:VALUE"),
        ("run -m x -p x --level best", "unknown level"),
        ("run -m x -p x -n many", "whole number"),
        ("run -m x -p x --wat", "unknown flag"),
        ("run -m", "needs a value"),
        ("run -m x -p x -ctk q3", "unknown cache type"),
        ("compress a -m x", "missing -o"),
        ("inspect", "missing the input"),
        ("cache", "missing the action"),
        ("cache pin", "missing an entry"),
    ],
)
def test_usage_errors(words, cause):
    assert cause in refusal(*words.split(), status=USAGE_ERROR)


def test_every_command_has_help():
    commands = re.findall(r"^  (\w+) ", kvseq("--help").stdout, re.MULTILINE)
    assert len(commands) == 12
    for command in commands:
        assert kvseq(command, "--help").stdout.startswith(f"usage: kvseq {command}")
    assert kvseq("--version").stdout == f"kvseq {pykvseq.__version__}\n"
