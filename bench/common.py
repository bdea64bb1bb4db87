"""What the demo and the benchmarks share."""

from __future__ import annotations

import json
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_cpp
from llama_cpp._utils import suppress_stdout_stderr

ROOT = Path(__file__).parent.parent
COMMAND = Path(sysconfig.get_path("scripts")) / "kvseq"


def kvseq(*words: object) -> dict[str, Any]:
    """Run the command with --json, and exit if it fails. Its progress and errors go to stderr."""
    done = subprocess.run([COMMAND, *map(str, words), "--json"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def write_prose(path: Path, model: Path, n_tokens: int) -> Path:
    """Write about that many tokens of Python's reference manual, which every installation has."""
    try:
        with suppress_stdout_stderr(disable=False):  # llama.cpp warns about the context of a bare vocabulary
            vocabulary = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    except ValueError as error:
        sys.exit(str(error))
    text = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))
    tokens = vocabulary.tokenize(text.encode(), add_bos=False)[:n_tokens]
    path.write_text(vocabulary.detokenize(tokens).decode(errors="ignore"), encoding="utf-8")
    return path
