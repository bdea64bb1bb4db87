"""A cache on a sequence that Python code reads and writes. kvseq.h has the full contracts."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from pykvseq._callbacks import log, to_cffi_pointer
from pykvseq._library import ffi, lib
from pykvseq._session import Session
from pykvseq._tokens import Tokens

# A state is these bytes, and then those of the sequence's memory.
STATE_HEAD = struct.pack("<Ii", 0xAF143CD8, 0)


class Engine(Protocol):
    """One sequence of some version of llama.cpp. An exception from any method is logged, and counts as a failure."""

    def evaluate(self, tokens: Tokens) -> int:
        """Empty the sequence, evaluate the tokens, and return how many it holds."""

    def length(self) -> int:
        """Return how many tokens the sequence holds."""

    def truncate(self, n_tokens: int) -> int:
        """Keep at most that many tokens, and return how many are left."""

    def state_size(self) -> int:
        """Return the size of the sequence's state, with its head."""

    def read(self, state: memoryview) -> int:
        """Copy the sequence's state to `state`, and return its size."""

    def write(self, state: memoryview, n_tokens: int) -> int:
        """Replace the sequence with `state`, and return how many tokens it holds."""


class EngineSession(Session):
    """A Session on an Engine. Opening one empties the sequence."""

    def __init__(self, options: Any, engine: Engine) -> None:
        self._callbacks = _callbacks_for(engine)
        functions: Any = ffi.new("kvseq_engine *")
        for name, callback in self._callbacks.items():
            setattr(functions, name, to_cffi_pointer(callback, ffi.typeof(getattr(functions, name))))
        super().__init__(lib.kvseq_attach_engine, options, functions, ffi.NULL)

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        with _signals_deferred():
            return function(*arguments)


def _callbacks_for(engine: Engine) -> dict[str, Any]:
    """Return a ctypes callback for each member of a kvseq_engine."""

    def evaluate(tokens: int, n_tokens: int) -> int:
        return engine.evaluate(np.frombuffer(_view(tokens, n_tokens * ffi.sizeof("int32_t")), np.int32).copy())

    def read(state: int | None, size: int) -> int:
        return engine.read(_view(state, size)) if state else engine.state_size()

    def write(state: int, size: int, n_tokens: int) -> int:
        return engine.write(_view(state, size), n_tokens)

    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    return {
        "evaluate": _callback(evaluate, pointer, size),
        "length": _callback(engine.length),
        "truncate": _callback(engine.truncate, size),
        "read": _callback(read, pointer, size),
        "write": _callback(write, pointer, size, size),
    }


def _callback(function: Callable[..., int], *parameter_types: Any) -> Any:
    def call(*arguments: object) -> int:
        try:
            return function(*arguments[:-1])  # The last is kvseq's `user`.
        except Exception as error:  # If it escaped, ctypes would return an arbitrary number.
            log.warning("kvseq: %s", error)
            return 0

    return ctypes.CFUNCTYPE(ctypes.c_size_t, *parameter_types, ctypes.c_void_p)(call)


def _view(address: int, size: int) -> memoryview:
    return memoryview(ffi.buffer(ffi.cast("char *", address), size))


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Run Python's signal handlers after the block. Within a callback, their KeyboardInterrupt would be lost."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    installed = {number: signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {number: handler for number, handler in installed.items() if callable(handler)}
    received: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            handlers[signal.Signals(caught)](caught, None)
