"""llama-cpp-python's OpenAI server, with the cache on.

    python -m pykvseq.server --model model.gguf [--kvseq-level compact]

Every flag that is not listed below goes to `python -m llama_cpp.server`.
"""

from __future__ import annotations

import argparse
import logging
import signal
import sys
from types import FrameType
from typing import Any, NoReturn

import pykvseq
from pykvseq import _native

_SIGNAL_STATUS_BASE = 128  # A shell reports a process that a signal ended as this plus the signal's number.


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m pykvseq.server",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,  # --help must reach llama-cpp-python's parser too.
        allow_abbrev=False,
    )
    parser.add_argument("--kvseq-dir", metavar="DIR", help="the cache's folder (default: $KVSEQ_DIR)")
    parser.add_argument("--kvseq-level", metavar="LEVEL", default="high", help="as for kvseq run (default: high)")
    parser.add_argument("--kvseq-max-size", metavar="SIZE", help="the cache's cap (default: $KVSEQ_MAX_SIZE)")
    parser.add_argument("--kvseq-hot-size", metavar="SIZE", help="as kvseq run's --hot-size")
    parser.add_argument("--kvseq-auto-calibrate", metavar="on|off|all", help="as kvseq run's --auto-calibrate")
    parser.add_argument("--kvseq-shared", metavar="URL", help="a shared store to restore from: a folder or a URL")
    parser.add_argument("--kvseq-deltas", action="store_true", help="as kvseq run's --deltas")
    parser.add_argument("--kvseq-reuse-edits", action="store_true", help="the default of a request's reuse_edits")
    return parser


def _check_settings(parser: argparse.ArgumentParser, settings: dict[str, Any]) -> None:
    """Exit with a usage error if a setting is not valid, before any time is spent on loading a model."""
    try:
        _native.options(**settings)
    except pykvseq.ArgumentError as error:
        parser.error(str(error))


def _exit_on_signal(number: int, _frame: FrameType | None) -> NoReturn:
    sys.exit(_SIGNAL_STATUS_BASE + number)


def main() -> None:
    parser = _make_parser()
    flags, other_arguments = parser.parse_known_args()
    sys.argv[1:] = other_arguments  # llama-cpp-python's server reads its flags from here.
    settings = {
        "directory": flags.kvseq_dir,
        "level": flags.kvseq_level,
        "max_size": flags.kvseq_max_size,
        "hot_size": flags.kvseq_hot_size,
        "auto_calibrate": flags.kvseq_auto_calibrate,
        "shared": flags.kvseq_shared,
        "deltas": flags.kvseq_deltas,
        "reuse_edits": flags.kvseq_reuse_edits,
    }
    _check_settings(parser, settings)
    if "-h" in other_arguments or "--help" in other_arguments:
        print(parser.format_help())

    try:
        from pykvseq._server_hooks import ServerHooks

        ServerHooks(settings).install()
        from llama_cpp.server.__main__ import main as serve
    except ImportError as error:
        sys.exit(f'pykvseq.server: {error}; install the "server" extra')

    _native.log.addHandler(logging.StreamHandler())
    _native.log.setLevel(logging.DEBUG)  # Each request's line is logged at this level.
    _native.log.propagate = False
    # uvicorn raises the signal again once it has shut down, and the default action would skip the flush at exit.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    serve()


if __name__ == "__main__":
    main()
