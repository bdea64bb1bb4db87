"""`kvseq doctor`: what was found on this machine, what will be cached, and what to do about the remainder."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import importlib.metadata
import os
import sys
import textwrap
from pathlib import Path

from pykvseq import _native
from pykvseq._errors import KvseqError
from pykvseq._library import LLAMA_PIN, OLDEST_LLAMA_CPP_PYTHON, is_supported_llama_cpp_python
from pykvseq._serve import child, flags
from pykvseq._serve.backend import Backend, ChildExited
from pykvseq._serve.folder import PrivateFolder
from pykvseq._serve.probe import NotCacheable
from pykvseq._store import Store

_LABEL_WIDTH = 18
_WIDTH = 120


class Report:
    """Prints each finding at once, since trying a model takes as long as loading it."""

    def __init__(self) -> None:
        self.has_problem = False

    def found(self, label: str, text: str) -> None:
        lines = textwrap.wrap(text, _WIDTH - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
        print(label.ljust(_LABEL_WIDTH) + f"\n{' ' * _LABEL_WIDTH}".join(lines), flush=True)

    def problem(self, label: str, text: str) -> None:
        self.has_problem = True
        self.found(label, text)


def _check_server(report: Report, name: str) -> tuple[str, str] | None:
    """Return the program and its help, if it can be run."""
    try:
        program = child.find_program(name)
        server_help = child.ask(program, "--help")
        versions = [line for line in child.ask(program, "--version").splitlines() if line.startswith("version")]
        _, _, listing = child.ask(program, "--list-devices").partition("Available devices:")
    except KvseqError as error:
        report.found("llama-server", f"{error}. Only `kvseq serve` needs it.")
        report.found("GPU", "not known, without a llama-server to ask")
        return None
    if "--slot-save-path" not in server_help:
        report.problem("llama-server", f"{program} is no llama-server that saves slots: {child.HOW_TO_GET_IT}")
        return None
    report.found("llama-server", ", ".join([program, *versions]))
    devices = [line.strip() for line in listing.splitlines() if ":" in line and not line.strip().startswith("BLAS")]
    report.found("GPU", "; ".join(devices) or "none that this llama-server can use")
    return program, server_help


def _check_python(report: Report) -> None:
    try:
        version = importlib.metadata.version("llama-cpp-python")
    except importlib.metadata.PackageNotFoundError:
        report.found("llama-cpp-python", "not installed. Only `pykvseq.attach` and the next line's commands need it.")
    else:
        if is_supported_llama_cpp_python(version):
            report.found("llama-cpp-python", f"{version}: `pykvseq.attach` will cache its prompts")
        else:
            oldest = ".".join(map(str, OLDEST_LLAMA_CPP_PYTHON))
            report.found(
                "llama-cpp-python", f"{version}: `pykvseq.attach` will cache nothing. It needs {oldest} or later."
            )

    commands = "run, chat, warm, calibrate, measure, and the cache actions that take a prompt"
    if _native.bind_pinned_llama():
        report.found("libllama", f"the pinned one, so these commands work: {commands}")
    else:
        report.found(
            "libllama", f"not the pinned one. For {commands}, run `pip install llama-cpp-python=={LLAMA_PIN}`."
        )


def _check_store(report: Report, given: flags.Flags) -> None:
    try:
        stats = Store(given.store["directory"], given.store["max_size"]).stats()
    except KvseqError as error:
        report.problem("store", f"{error}. Give another folder with --dir or KVSEQ_DIR.")
        return
    folder = Path(stats["directory"])
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        report.problem("store", f"{folder} cannot be written. Give another folder with --dir or KVSEQ_DIR.")
        return
    limit = f" of at most {stats['max_bytes'] / 1e9:.1f} GB" if stats["max_bytes"] else ""
    size = f"{stats['bytes'] / 1e6:.1f} MB{limit}, of which {stats['hot_bytes'] / 1e6:.1f} MB is still raw"
    report.found("store", f"{folder}: {stats['entries']} entries, in {size}")

    for model in stats["models"]:
        report.found("calibration", f"{model['model']}: {model['calibration']}")
    if not stats["models"]:
        report.found("calibration", "no model has entries yet. Most calibrate by themselves, once they have enough.")


async def _check_model(report: Report, given: flags.Flags, program: str, server_help: str) -> None:
    with PrivateFolder() as folder:
        backend = Backend(given, program, server_help, folder)
        try:
            facts = await backend.start_cached()
            report.found("model", f"`kvseq serve` will cache it: {facts.describe()}")
        except NotCacheable as reason:
            report.problem("model", f"`kvseq serve` will pass its requests through, uncached: {reason}")
        except ChildExited:
            assert backend.child
            report.problem("model", "it does not load")
            print(backend.child.describe_exit())
        finally:
            await backend.close()


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        argparse.ArgumentParser(
            usage="kvseq doctor [--llama-server PATH] [--dir DIR] [-m MODEL [the flags of kvseq serve]]",
            description="Say what kvseq finds on this machine, what it will cache, and what to do about the remainder. "
            "With a model, it starts llama-server as `kvseq serve` would, and tries its slot files. "
            "The exit status is 1 if the store or that model cannot be used.",
        ).parse_args(["--help"])
    given = flags.parse(sys.argv[1:])
    report = Report()
    server = _check_server(report, given.llama_server)
    _check_python(report)
    _check_store(report, given)
    if not given.server.words:
        report.found("model", "none given. `kvseq doctor -m MODEL` tries one with llama-server.")
    elif server is None:
        report.problem("model", "it cannot be tried without a llama-server")
    else:
        with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stderr(nowhere):  # for llama-server's log
            asyncio.run(_check_model(report, given, *server))
    sys.exit(1 if report.has_problem else 0)
