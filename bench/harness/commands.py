"""What the demo and the benchmarks share."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_cpp
import models
from llama_cpp._utils import suppress_stdout_stderr

ROOT = Path(__file__).parent.parent
COMMAND = Path(sysconfig.get_path("scripts")) / "kvseq"
PROSE = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))
Rows = list[dict[str, Any]]
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
LIBRARIES = Path(llama_cpp.llama_cpp._lib._name).parent


def native(*words: object) -> Rows:
    program = ROOT / "build" / "wheel" / "bin" / "kvseq-bench"
    environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(LIBRARIES)}
    rows: Rows = json.loads(subprocess.check_output([program, *map(str, words)], env=environment))
    return rows


def print_table(rows: Rows) -> None:
    if not rows:
        return
    for row in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(
            "| "
            + " | ".join(
                f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else str(cell) for cell in row
            )
            + " |",
            flush=True,
        )


def kvseq(*words: object) -> dict[str, Any]:
    """Run the command with --json, and exit if it fails. Its progress and errors go to stderr."""
    done = subprocess.run([COMMAND, *map(str, words), "--json"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def kvseq_quietly(*words: object) -> None:
    """Run a command that has no report."""
    subprocess.run([COMMAND, *map(str, words)], check=True)


def run_measured(*words: object) -> dict[str, Any]:
    """Return the JSON that a program prints, with its `peak_bytes` of memory."""
    # Through a small process of its own: a child's peak starts at its parent's size.
    done = subprocess.run([sys.executable, "-S", "-c", _MEASURE, *map(str, words)], stdout=subprocess.PIPE, check=True)
    report, peak = done.stdout.splitlines()[-2:]
    return dict(json.loads(report), peak_bytes=int(peak) * (1 if sys.platform == "darwin" else 1024))


def write_prose(path: Path, model: Path, n_tokens: int, text: str = PROSE) -> Path:
    """Write about that many tokens of a text: by default Python's reference manual, which every installation has."""
    try:
        with suppress_stdout_stderr(disable=False):  # llama.cpp warns about the context of a bare vocabulary
            vocabulary = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    except ValueError as error:
        sys.exit(str(error))
    tokens = vocabulary.tokenize(text.encode(), add_bos=False)[:n_tokens]
    path.write_text(vocabulary.detokenize(tokens).decode(errors="ignore"), encoding="utf-8")
    return path


def empty_cache(scratch: Path, calibrated: bool = True) -> Path:
    """Make a cache folder under `scratch`, with the profiles of KVSEQ_DIR or with none."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if calibrated:
        (folder / "profiles").symlink_to(Path(kvseq("cache", "stats")["directory"]) / "profiles")
    return folder


def print_tables(description: str | None, start: Callable[[Path, str, Path, Path], object], names: list[str]) -> None:
    """Be a command that prints the tables which the named methods of `start(model, text, scratch, out)` return."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", type=Path, help="default: SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="UTF-8; default: Python's reference manual")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "results", help="for JSON and plots")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    flags = parser.parse_args()
    try:
        text = flags.text.read_text("utf-8-sig") if flags.text else PROSE
        flags.out.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as scratch:
        bench = start(flags.model or models.fetch(), text, Path(scratch), flags.out)
        for name in flags.only:
            print(f"\n{getattr(bench, name).__doc__}:\n", flush=True)
            rows = getattr(bench, name)()
            print_table(rows)
            (flags.out / f"{name}.json").write_text(json.dumps(rows, indent=2))
