"""Wrap methods of one object, without keeping it alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


class Hook:
    """Until removed, `target.name(...)` calls `wrapper(target, original, ...)`."""

    def __init__(self, target: Any, name: str, wrapper: Method) -> None:
        # A cycle through the target would keep gigabytes of weights in memory until a garbage collection.
        self._target = weakref.ref(target)
        self._name = name
        self._wrapper: Method | None = wrapper
        self._previous: Method | None = vars(target).get(name)
        functools.update_wrapper(self, getattr(type(target), name), updated=())
        setattr(target, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        original = self._previous or functools.partial(getattr(type(target), self._name), target)
        return self._wrapper(target, original, *args, **kwargs) if self._wrapper else original(*args, **kwargs)

    def remove(self) -> None:
        self._wrapper = None  # if another wrapper has gone on top, this one stays, and passes calls through
        target = self._target()
        if target is not None and vars(target).get(self._name) is self:
            if self._previous:
                setattr(target, self._name, self._previous)
            else:
                delattr(target, self._name)
