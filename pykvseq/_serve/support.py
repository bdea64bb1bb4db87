"""Logging and cancellation, as all parts of the proxy use them."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any, TypeVar

from pykvseq._native import log

_Result = TypeVar("_Result")


def say(message: str) -> None:
    log.warning("kvseq: %s", message)


@functools.lru_cache
def say_once(message: str) -> None:
    say(message)


async def uninterrupted(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run `work` to its end even if the caller is cancelled meanwhile, and only then let the cancellation go on."""
    task = asyncio.create_task(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    return task.result()
