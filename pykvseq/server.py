"""llama-cpp-python's OpenAI server, with the cache on.

    python -m pykvseq.server --model model.gguf [--kvseq-level compact]

Every flag but those below goes to `python -m llama_cpp.server`.
"""

from __future__ import annotations

import argparse
import signal
import sys
from typing import Any

import pykvseq
from pykvseq import _native


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m pykvseq.server",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--kvseq-dir", metavar="DIR", help="the cache's folder (default: $KVSEQ_DIR)")
    parser.add_argument("--kvseq-level", metavar="LEVEL", default="high", help="as for kvseq run (default: high)")
    parser.add_argument("--kvseq-max-size", metavar="SIZE", help="the cache's cap (default: $KVSEQ_MAX_SIZE)")
    parser.add_argument("--kvseq-shared", metavar="URL", help="a shared store to restore from: a folder or a URL")
    parser.add_argument("--kvseq-deltas", action="store_true", help="as kvseq run's --deltas")
    flags, sys.argv[1:] = parser.parse_known_args()
    settings = {
        "directory": flags.kvseq_dir,
        "level": flags.kvseq_level,
        "max_size": flags.kvseq_max_size,
        "shared": flags.kvseq_shared,
        "deltas": flags.kvseq_deltas,
    }
    try:
        _native.options(**settings)
    except pykvseq.ArgumentError as error:
        parser.error(str(error))
    except pykvseq.LlamaError:
        pass  # attach warns of it, and the server runs uncached
    if {"-h", "--help"} & set(sys.argv):
        print(parser.format_help())

    try:
        from llama_cpp.server.__main__ import main as serve
        from llama_cpp.server.model import LlamaProxy
    except ImportError as error:
        sys.exit(f'pykvseq.server: {error}; install the "server" extra')

    load = LlamaProxy.load_llama_from_model_settings

    def load_with_cache(model_settings: Any) -> Any:
        llm = load(model_settings)
        try:
            pykvseq.attach(llm, **settings)
        except pykvseq.KvseqError as error:
            _native.log.warning("kvseq: running without the cache: %s", error)
        return llm

    LlamaProxy.load_llama_from_model_settings = staticmethod(load_with_cache)  # type: ignore[method-assign,assignment]
    # uvicorn raises the signal again once it has shut down, and the default action would skip the flush at exit.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    serve()


if __name__ == "__main__":
    main()
