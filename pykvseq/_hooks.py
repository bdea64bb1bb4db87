"""Wrap a method of one object, without changing its class or keeping the object alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


class Hook:
    """Until the hook is removed, `target.name(...)` calls `wrapper(target, original, ...)`.

    `original` is what `target.name` was before: the bound method, or a wrapper that someone else had put there.
    """

    def __init__(self, target: Any, name: str, wrapper: Method) -> None:
        # A reference cycle through the target would keep gigabytes of weights in memory until a garbage collection.
        self._target = weakref.ref(target)
        self._name = name
        self._wrapper: Method | None = wrapper
        self._earlier_wrapper: Method | None = vars(target).get(name)

        # The hook takes the method's name, docstring and signature, for callers that inspect it.
        functools.update_wrapper(self, getattr(type(target), name), updated=())
        setattr(target, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        original = self._original(target)
        if self._wrapper is None:
            return original(*args, **kwargs)
        return self._wrapper(target, original, *args, **kwargs)

    def remove(self) -> None:
        """Stop calling the wrapper.

        If another wrapper has since been put on top, it still calls this hook, which then passes calls through.
        """
        self._wrapper = None
        target = self._target()
        if target is None or vars(target).get(self._name) is not self:
            return
        if self._earlier_wrapper:
            setattr(target, self._name, self._earlier_wrapper)
        else:
            delattr(target, self._name)

    def _original(self, target: Any) -> Method:
        if self._earlier_wrapper:
            return self._earlier_wrapper
        return functools.partial(getattr(type(target), self._name), target)
