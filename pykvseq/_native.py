"""Call kvseq.h with Python values. Statuses become exceptions here, and nowhere else."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from typing import Any, Literal

from pykvseq import _errors
from pykvseq._callbacks import LOG_FUNCTION, TRANSFER_FUNCTION, log
from pykvseq._library import LLAMA_PIN, ffi, lib
from pykvseq._remote import Remote

__all__ = [
    "Level",
    "PathLike",
    "Report",
    "bind_pinned_llama",
    "c_string",
    "call_for_bytes",
    "call_for_report",
    "check",
    "ffi",
    "lib",
    "log",
    "options",
]

Level = Literal["lossless", "high", "compact", "replay"]
PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Report = dict[str, Any]

# Any other status raises the base class, KvseqError.
_EXCEPTION_FOR_STATUS: dict[int, type[Exception]] = {
    lib.KVSEQ_ERR_ARGUMENT: _errors.ArgumentError,
    lib.KVSEQ_ERR_IO: _errors.StorageError,
    lib.KVSEQ_ERR_BUSY: _errors.StorageError,
    lib.KVSEQ_ERR_FORMAT: _errors.FormatError,
    lib.KVSEQ_ERR_MODEL: _errors.ModelError,
    lib.KVSEQ_ERR_PROFILE: _errors.ProfileError,
    lib.KVSEQ_ERR_LLAMA: _errors.LlamaError,
    lib.KVSEQ_ERR_MEMORY: MemoryError,
}

lib.kvseq_set_log(LOG_FUNCTION, ffi.NULL)


def check(status: int) -> None:
    """Raise the exception for a kvseq_status, with the library's message, unless the status is KVSEQ_OK."""
    if status == lib.KVSEQ_OK:
        return
    exception = _EXCEPTION_FOR_STATUS.get(status, _errors.KvseqError)
    raise exception(os.fsdecode(ffi.string(lib.kvseq_last_error())))


@functools.cache
def bind_pinned_llama() -> bool:
    """Bind libkvseq to the libllama that llama-cpp-python loaded, so that the process has only one.

    Return False, and bind nothing, if that package is missing or is not the version that kvseq was built for.
    """
    try:
        import llama_cpp
    except ImportError:
        return False
    if llama_cpp.__version__ != LLAMA_PIN:
        return False
    return bool(lib.kvseq_use_llama(os.fsencode(llama_cpp.llama_cpp._lib._name)) == lib.KVSEQ_OK)


def c_string(value: object) -> bytes:
    """Encode a path, or the text of any other value, for a `const char *` parameter.

    Raises:
        ArgumentError: The value contains a zero byte, at which C would cut it short.
    """
    encoded = os.fsencode(value if isinstance(value, (bytes, os.PathLike)) else str(value))
    if b"\0" in encoded:
        raise _errors.ArgumentError(f"{value!r} contains a zero byte")
    return encoded


def options(**values: object) -> Any:
    """Return a new kvseq_options, which is freed when it is garbage collected.

    Each keyword is the name of an option, with underscores for its hyphens. A list sets the option once for
    each item, a bool stands for "on" or "off", and None leaves the option at its default.

    If `shared` is a URL, the result owns the connection to it. The caller must then keep the result alive for
    as long as any cache that was attached with it.

    Raises:
        ArgumentError: A name is unknown, or a value is not valid for its option.
    """
    shared = values.get("shared")
    if isinstance(shared, str) and "://" in shared:
        del values["shared"]
        handle = _new_options_with_remote(Remote(shared))
    else:
        handle = ffi.gc(lib.kvseq_options_new(), _free_options)

    for keyword, value in values.items():
        items = value if isinstance(value, list) else [value]
        for item in items:
            _set_option(handle, keyword.replace("_", "-"), item)
    return handle


def _free_options(pointer: Any) -> None:
    lib.kvseq_options_free(pointer)


def _new_options_with_remote(remote: Remote) -> Any:
    remote_handle = ffi.new_handle(remote)

    # The options hold only the address of `remote_handle`. Their destructor holds the reference that keeps it alive.
    def free(pointer: Any, _remote_handle: object = remote_handle) -> None:
        _free_options(pointer)

    handle = ffi.gc(lib.kvseq_options_new(), free)
    check(lib.kvseq_options_set_shared(handle, TRANSFER_FUNCTION, remote_handle))
    return handle


def _set_option(handle: Any, name: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool):
        value = "on" if value else "off"
    check(lib.kvseq_options_set(handle, name.encode(), c_string(value)))


def call_for_bytes(function: Callable[..., int], *arguments: object) -> bytes:
    """Call a function whose last parameter receives a kvseq_buffer, and return a copy of that buffer's bytes."""
    result = ffi.new("kvseq_buffer **")
    check(function(*arguments, result))
    buffer = result[0]
    try:
        return bytes(ffi.buffer(lib.kvseq_buffer_data(buffer), lib.kvseq_buffer_size(buffer)))
    finally:
        lib.kvseq_buffer_free(buffer)


def call_for_report(function: Callable[..., int], *arguments: object) -> Report:
    """Call a function whose last parameter receives a JSON report, and return that report parsed."""
    report: Report = json.loads(call_for_bytes(function, *arguments))
    return report
