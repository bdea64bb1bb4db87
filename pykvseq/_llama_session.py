"""Open a Session on a Llama: directly on the pinned llama.cpp, and through the package's own functions on any other."""

from __future__ import annotations

import ctypes
import os

import llama_cpp
from llama_cpp import Llama

from pykvseq import _native
from pykvseq._engine import EngineSession
from pykvseq._errors import ArgumentError, LlamaError
from pykvseq._library import OLDEST_LLAMA_CPP_PYTHON, is_supported_llama_cpp_python
from pykvseq._llama_engine import LlamaEngine
from pykvseq._native import ffi, lib
from pykvseq._session import Session

_ALL_LAYERS = -1
_ROPE_FIELDS = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)
_ROPE_SCALING_NAMES = {0: "none", 1: "linear", 2: "yarn"}

# What kvseq uses of a Llama and of its context that llama-cpp-python does not promise to keep.
_PRIVATE_NAMES = ("_ctx", "_stack", "_logits_all", "_create_completion", "scores", "input_ids", "context_params")
_PRIVATE_CONTEXT_NAMES = ("ctx", "kv_cache_seq_shift", "kv_cache_clear")


def require_supported(llm: Llama) -> None:
    """Raise LlamaError unless kvseq can hook this version's Llama."""
    version = llama_cpp.__version__
    if not is_supported_llama_cpp_python(version):
        oldest = ".".join(map(str, OLDEST_LLAMA_CPP_PYTHON))
        raise LlamaError(f"llama-cpp-python is {version}, and kvseq needs {oldest} or later")
    missing = [name for name in _PRIVATE_NAMES if not hasattr(llm, name)]
    missing = missing or [name for name in _PRIVATE_CONTEXT_NAMES if not hasattr(llm._ctx, name)]
    if missing:
        raise LlamaError(f"llama-cpp-python {version} has no {missing[0]}, which kvseq needs")


def open_session(llm: Llama, **settings: object) -> Session:
    """Open a cache on the Llama's context, which empties it. `settings` are options for `_native.options`."""
    if not llm._ctx.ctx or llm.model_params.vocab_only:
        raise ArgumentError("this Llama is closed, or has no weights")
    if not _native.bind_pinned_llama():
        return EngineSession(
            _native.options(**_model_options(llm), **_context_options(llm), **settings), LlamaEngine(llm)
        )
    context = ffi.cast("struct llama_context *", llm._ctx.ctx)
    params = ffi.cast("struct llama_context_params *", ctypes.addressof(llm.context_params))
    return Session(lib.kvseq_attach, _native.options(**_model_options(llm), **settings), context, params)


def request_options(llm: Llama, namespace: str | None, reuse_edits: bool) -> object:
    """Return the `request` for `Session.begin`. It replaces the Llama's LoRA too, so it must name that again."""
    return _native.options(**_model_options(llm), namespace=namespace, reuse_edits=bool(reuse_edits))


def _context_options(llm: Llama) -> dict[str, object]:
    """Return what kvseq reads of llama_context_params by itself only if it knows that structure's layout."""
    params = llm.context_params
    if params.attention_type == llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL:
        raise ArgumentError("attention is not causal, so a prefix's KV depends on what follows it")
    options: dict[str, object] = {name: getattr(params, name) for name in _ROPE_FIELDS}
    options["ctx_size"] = llm.n_ctx()
    if params.rope_scaling_type in _ROPE_SCALING_NAMES:
        options["rope_scaling"] = _ROPE_SCALING_NAMES[params.rope_scaling_type]
    elif params.rope_scaling_type != llama_cpp.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED:
        options["override"] = f"rope_scaling_type={params.rope_scaling_type}"
    return options


def _model_options(llm: Llama) -> dict[str, object]:
    """Return the options that describe a Llama's model, since kvseq cannot ask a context for them."""
    lora = None
    if llm.lora_path:
        lora = f"{os.fspath(llm.lora_path)}:{llm.lora_scale!r}"
    overrides = llm.kv_overrides or {}
    return {
        "model": llm.model_path,
        "lora_scaled": lora,
        "override_kv": [_format_override(key, value) for key, value in overrides.items()],
        "threads": llm.n_threads_batch,
        "n_gpu_layers": max(llm.model_params.n_gpu_layers, _ALL_LAYERS),  # Any negative number means all layers.
    }


def _format_override(key: str, value: bool | int | float | str) -> str:
    """Spell one of a Llama's `kv_overrides` as llama.cpp's --override-kv does."""
    if isinstance(value, bool):
        return f"{key}=bool:{str(value).lower()}"
    if isinstance(value, int):
        return f"{key}=int:{value:d}"
    if isinstance(value, float):
        return f"{key}=float:{value}"
    return f"{key}=str:{value}"
