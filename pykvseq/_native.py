"""kvseq.h through cffi. Statuses become exceptions here, and nowhere else."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import cffi

from pykvseq import _errors
from pykvseq._remote import Remote

Level = Literal["lossless", "high", "compact", "replay"]
PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

log = logging.getLogger("pykvseq")


def _installed(name: str) -> Path:
    """Find a built file. In a checkout, `import pykvseq` finds the sources, which have none beside them."""
    beside = Path(__file__).with_name(name)
    if beside.exists():
        return beside
    try:
        return Path(str(importlib.metadata.distribution("kvseq").locate_file(f"pykvseq/{name}")))
    except importlib.metadata.PackageNotFoundError:
        raise ImportError("kvseq's native library is not built: run `pip install .`") from None


def _declarations() -> str:
    header = re.sub(r"#ifdef __cplusplus.*?#endif", "", _installed("kvseq.h").read_text(), flags=re.DOTALL)
    return re.sub(r"^#.*|KVSEQ_API", "", header, flags=re.MULTILINE)


ffi = cffi.FFI()
ffi.cdef(_declarations())
lib: Any = ffi.dlopen(str(_installed("libkvseq.dylib" if sys.platform == "darwin" else "libkvseq.so")))


def _text(pointer: Any) -> str:
    return os.fsdecode(ffi.string(pointer))


VERSION = _text(lib.kvseq_version())
LLAMA_PIN = _installed("llama-pin.txt").read_text().strip()

_ERRORS: dict[int, type[Exception]] = {
    lib.KVSEQ_ERR_ARGUMENT: _errors.ArgumentError,
    lib.KVSEQ_ERR_IO: _errors.StorageError,
    lib.KVSEQ_ERR_BUSY: _errors.StorageError,
    lib.KVSEQ_ERR_FORMAT: _errors.FormatError,
    lib.KVSEQ_ERR_MODEL: _errors.ModelError,
    lib.KVSEQ_ERR_PROFILE: _errors.ProfileError,
    lib.KVSEQ_ERR_LLAMA: _errors.LlamaError,
    lib.KVSEQ_ERR_MEMORY: MemoryError,
}


def check(status: int) -> None:
    if status != lib.KVSEQ_OK:
        raise _ERRORS.get(status, _errors.KvseqError)(_text(lib.kvseq_last_error()))


# The two callbacks are ctypes', as llama-cpp-python's are. ffi.callback() can need memory that is both writable and
# executable, which Apple Silicon refuses.
def _as_pointer(callback: Any, c_type: str) -> Any:
    return ffi.cast(c_type, ctypes.cast(callback, ctypes.c_void_p).value or 0)


def _forward_log(_level: int, message: bytes, _user: int | None) -> None:
    # Notes too: they are rare, each asks something of the user, and logging hides all below a warning.
    log.warning("kvseq: %s", os.fsdecode(message))


_log_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_forward_log)
lib.kvseq_set_log(_as_pointer(_log_handler, "kvseq_log_fn"), ffi.NULL)


@functools.cache
def use_llama() -> None:
    """Bind to the libllama that llama-cpp-python loaded, so that the process has only one."""
    import llama_cpp

    # kvseq reads its ctypes structures and hooks its private methods, which no other version has been checked for.
    if llama_cpp.__version__ != LLAMA_PIN:
        raise _errors.LlamaError(f"llama-cpp-python is {llama_cpp.__version__}, but kvseq was built for {LLAMA_PIN}")
    check(lib.kvseq_use_llama(os.fsencode(llama_cpp.llama_cpp._lib._name)))


def c_string(value: object) -> bytes:
    encoded = os.fsencode(value if isinstance(value, (bytes, os.PathLike)) else str(value))
    if b"\0" in encoded:
        raise _errors.ArgumentError(f"{value!r} contains a zero byte")
    return encoded


def _transfer(name: bytes, data: int | None, size: int, seconds: float, result: int, user: int) -> int:
    status: int = lib.KVSEQ_OK
    try:
        remote = ffi.from_handle(ffi.cast("void *", user))
        answer = remote.transfer(os.fsdecode(name), ctypes.string_at(data, size) if data else None, seconds)
    except BaseException as error:  # if one escaped, ctypes would return an arbitrary status
        status, answer = lib.KVSEQ_ERR_IO, (str(error) or type(error).__name__).encode(errors="replace")
    if answer is None:
        return status
    return lib.kvseq_buffer_new(answer, len(answer), ffi.cast("kvseq_buffer **", result)) or status


_transfer_handler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double, ctypes.c_void_p, ctypes.c_void_p
)(_transfer)


def options(**values: object) -> Any:
    """Make a kvseq_options. Underscores stand for hyphens, a list repeats an option, and None leaves it out.

    If `shared` is a URL, the result must outlive whatever it is given to.
    """
    use_llama()
    is_url = isinstance(values.get("shared"), str) and "://" in str(values["shared"])
    remote = ffi.new_handle(Remote(str(values.pop("shared")))) if is_url else None

    def free(made: Any, _kept: object = remote) -> None:
        lib.kvseq_options_free(made)

    handle = ffi.gc(lib.kvseq_options_new(), free)
    if remote is not None:
        check(lib.kvseq_options_set_shared(handle, _as_pointer(_transfer_handler, "kvseq_transfer_fn"), remote))
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                text = ("on" if item else "off") if isinstance(item, bool) else item
                check(lib.kvseq_options_set(handle, name.replace("_", "-").encode(), c_string(text)))
    return handle


def call(function: Callable[..., int], *arguments: object) -> bytes:
    """Call a function whose last parameter receives a kvseq_buffer, and return that buffer's bytes."""
    result = ffi.new("kvseq_buffer **")
    check(function(*arguments, result))
    try:
        return bytes(ffi.buffer(lib.kvseq_buffer_data(result[0]), lib.kvseq_buffer_size(result[0])))
    finally:
        lib.kvseq_buffer_free(result[0])


def report(function: Callable[..., int], *arguments: object) -> dict[str, Any]:
    parsed: dict[str, Any] = json.loads(call(function, *arguments))
    return parsed
