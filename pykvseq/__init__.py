"""A persistent, compressed KV cache for llama-cpp-python: never prefill twice.

    import llama_cpp, pykvseq

    llm = llama_cpp.Llama("model.gguf", n_ctx=8192)
    pykvseq.attach(llm)

`attach` caches a model's prompts across processes, and `Store` shows and manages what is cached. `compress`,
`decompress` and `inspect` work on states that you keep yourself.
"""

import importlib
from typing import TYPE_CHECKING

from pykvseq._codec import compress, decompress, inspect
from pykvseq._errors import (
    ArgumentError,
    FormatError,
    KvseqError,
    LlamaError,
    ModelError,
    ProfileError,
    StorageError,
)
from pykvseq._library import VERSION as __version__
from pykvseq._store import Store

if TYPE_CHECKING:
    from pykvseq._cache import Cache, attach
    from pykvseq._draft import TrieDraftModel

__all__ = [
    "ArgumentError",
    "Cache",
    "FormatError",
    "KvseqError",
    "LlamaError",
    "ModelError",
    "ProfileError",
    "StorageError",
    "Store",
    "TrieDraftModel",
    "__version__",
    "attach",
    "compress",
    "decompress",
    "inspect",
]

# Only these need llama-cpp-python, which `kvseq serve` does without. So each is imported at its first use.
_MODULE_OF = {"Cache": "pykvseq._cache", "attach": "pykvseq._cache", "TrieDraftModel": "pykvseq._draft"}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'pykvseq' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
