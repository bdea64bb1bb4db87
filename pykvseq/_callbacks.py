"""The two Python functions that libkvseq calls: one for its log, and one to reach a shared store at a URL.

Both are ctypes callbacks, as llama-cpp-python's are. `ffi.callback()` can need memory that is both writable
and executable, which Apple Silicon refuses.
"""

from __future__ import annotations

import ctypes
import logging
import os
from typing import Any

from pykvseq._library import ffi, lib
from pykvseq._remote import Remote

log = logging.getLogger("pykvseq")


def _forward_log(_level: int, message: bytes, _user: int | None) -> None:
    """Implement kvseq_log_fn."""
    # Notes are logged as warnings too. They are rare, each asks something of the user, and by default
    # `logging` hides everything below a warning.
    log.warning("kvseq: %s", os.fsdecode(message))


def _transfer(name: bytes, data: int | None, size: int, seconds: float, result: int, user: int) -> int:
    """Implement kvseq_transfer_fn. `user` is a cffi handle to a `Remote`."""
    status: int = lib.KVSEQ_OK
    try:
        remote: Remote = ffi.from_handle(ffi.cast("void *", user))
        if data:
            remote.put(os.fsdecode(name), ctypes.string_at(data, size), seconds)
            reply = None
        else:
            reply = remote.get(os.fsdecode(name), seconds)
    except BaseException as error:  # If an exception escaped, ctypes would return an arbitrary status.
        status = lib.KVSEQ_ERR_IO
        cause = str(error) or type(error).__name__
        reply = cause.encode(errors="replace")

    if reply is not None:
        copy_status: int = lib.kvseq_buffer_new(reply, len(reply), ffi.cast("kvseq_buffer **", result))
        if copy_status != lib.KVSEQ_OK:
            return copy_status
    return status


def to_cffi_pointer(callback: Any, c_type: Any) -> Any:
    """Return a ctypes callback as a cffi function pointer, which is valid only while the callback lives."""
    address = ctypes.cast(callback, ctypes.c_void_p).value
    assert address is not None
    return ffi.cast(c_type, address)


_LogFunction = ctypes.CFUNCTYPE(
    None,
    ctypes.c_int,  # level
    ctypes.c_char_p,  # message
    ctypes.c_void_p,  # user
)
_TransferFunction = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,  # name
    ctypes.c_void_p,  # data
    ctypes.c_size_t,  # size
    ctypes.c_double,  # seconds
    ctypes.c_void_p,  # result
    ctypes.c_void_p,  # user
)

# The pointers below are valid only while these two objects live.
_log_callback = _LogFunction(_forward_log)
_transfer_callback = _TransferFunction(_transfer)

LOG_FUNCTION = to_cffi_pointer(_log_callback, "kvseq_log_fn")
TRANSFER_FUNCTION = to_cffi_pointer(_transfer_callback, "kvseq_transfer_fn")
