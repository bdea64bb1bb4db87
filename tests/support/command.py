"""Runs the `kvseq` command: the installed one, or the one that KVSEQ_COMMAND names."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

COMMAND = Path(os.environ.get("KVSEQ_COMMAND") or Path(sysconfig.get_path("scripts")) / "kvseq")

USAGE_ERROR = 2
INTERRUPTED = 130

LOSSLESS = ("--level", "lossless")


def kvseq(*words, status=0, stdin=b"", env=None, timeout=900):
    """Return the finished process, with its output as text. `env` adds to the environment."""
    done = subprocess.run(
        [COMMAND, *map(str, words)],
        capture_output=True,
        input=stdin or b"",
        env=os.environ | (env or {}),
        timeout=timeout,
    )
    done.stdout = done.stdout.decode(errors="surrogateescape")  # a random model's answer need not be UTF-8
    done.stderr = done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def start(*words, **options):
    """Return the running command. `options` go to Popen."""
    return subprocess.Popen([COMMAND, *map(str, words)], **options)


def report(*words, **options):
    """Return what a command prints with --json."""
    return json.loads(kvseq(*words, "--json", **options).stdout)


def run(model, prompt, *flags, n=1, **options):
    """Return the report of `kvseq run`, which generates `n` tokens greedily."""
    return report("run", "-m", model, "-f", "-", "-n", n, "--temp", 0, *flags, stdin=prompt.encode(), **options)


def restored(model, prompt, *flags, **options):
    """Run a prompt, and return how many of its tokens came from the cache."""
    return run(model, prompt, *flags, **options)["cached_tokens"]


def restored_and_warnings(model, prompt, *flags, **options):
    """Run a prompt, and return how many of its tokens came from the cache, and the standard error."""
    done = kvseq("run", "-m", model, "-p", prompt, "-n", 1, "--json", *flags, **options)
    return json.loads(done.stdout)["cached_tokens"], done.stderr


def refusal(*words, status=1, **options):
    """Return the one line that a failing command prints."""
    done = kvseq(*words, status=status, **options)
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    return line


def by_level(outcome):
    """Return the rows of a report of `kvseq measure` or `kvseq calibrate`, by their level or cache type."""
    return {row["level"]: row for row in outcome["results"]}
