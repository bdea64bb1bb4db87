"""A persistent, compressed KV cache for llama-cpp-python: never prefill twice.

    import llama_cpp, pykvseq

    llm = llama_cpp.Llama("model.gguf", n_ctx=8192)
    pykvseq.attach(llm)

`attach` caches a model's prompts across processes, and `Store` shows and manages what is cached. `compress`,
`decompress` and `inspect` work on states that you keep yourself.
"""

from pykvseq._cache import Cache, attach
from pykvseq._codec import compress, decompress, inspect
from pykvseq._draft import TrieDraftModel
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
