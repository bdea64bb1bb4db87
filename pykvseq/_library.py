"""Load libkvseq with cffi. The declarations are derived from kvseq.h, so the two cannot drift apart."""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import Any

import cffi

_LIBRARY_NAME = "libkvseq.dylib" if sys.platform == "darwin" else "libkvseq.so"


def _find_built_file(name: str) -> Path:
    """Return the path of a file that the build installs into this package.

    In a checkout, `import pykvseq` finds the sources, which have no built files beside them. The files of
    the installed distribution are used then.
    """
    beside_sources = Path(__file__).with_name(name)
    if beside_sources.exists():
        return beside_sources
    try:
        distribution = importlib.metadata.distribution("kvseq")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError("kvseq's native library is not built: run `pip install .`") from None
    return Path(str(distribution.locate_file(f"pykvseq/{name}")))


def _read_declarations() -> str:
    """Return kvseq.h without what cffi cannot parse: the C++ guards, preprocessor lines and the export macro."""
    header = _find_built_file("kvseq.h").read_text()
    header = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    header = re.sub(r"^#.*", "", header, flags=re.MULTILINE)
    return header.replace("KVSEQ_API", "")


ffi = cffi.FFI()
ffi.cdef(_read_declarations())
lib: Any = ffi.dlopen(str(_find_built_file(_LIBRARY_NAME)))

VERSION = os.fsdecode(ffi.string(lib.kvseq_version()))

# The version of llama-cpp-python that the library was built for.
LLAMA_PIN = _find_built_file("llama-pin.txt").read_text().strip()
# The first version whose state functions kvseq can use in place of that one's.
OLDEST_LLAMA_CPP_PYTHON = (0, 3, 16)


def is_supported_llama_cpp_python(version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", version))) >= OLDEST_LLAMA_CPP_PYTHON
