"""Attaches a cache through kvseq.h, for tests that play the host themselves."""

import ctypes

from pykvseq import _native
from pykvseq._native import ffi, lib


def attach_context(context, params, **options):
    """Return a kvseq_cache on one of llama-cpp-python's contexts, which was made with those parameters."""
    context_pointer = ffi.cast("struct llama_context *", context)
    params_pointer = ffi.cast("struct llama_context_params *", ctypes.addressof(params))
    handle = ffi.new("kvseq_cache **")
    _native.check(lib.kvseq_attach(_native.options(**options), context_pointer, params_pointer, handle))
    return handle[0]
