"""Has the server evaluate a long prompt in steps, ahead of its request.

llama-server saves no slot while that runs a request. Between two steps the slot is idle, so the proxy can save it, for
the requests that wait for the same prefix and in case of a kill. Or it can add a span of approximate KV.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from pykvseq._serve.completion import Completion
from pykvseq._serve.lease import Lease
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.relay import Reply
from pykvseq._serve.restorer import Restorer
from pykvseq._serve.slot import ALL, Slot
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import say_once, uninterrupted
from pykvseq._serve.upstream import Refusal, Upstream
from pykvseq._tokens import common_prefix_length

_MIN_SAVED_TOKENS = 256  # Each stop also costs a pass of the model for one token.
_MIN_STEP_TOKENS = 1024
_STEP_SHARE = 1 / 4  # of the tokens so far. A save writes them all, so this keeps the sum to five times the last.
_MIN_AWAITED_TOKENS = 64
_MAX_SPLICE_SHARE = 1 / 8  # A splice moves the slot's state four times, where a save moves it once.

ProgressHandler = Callable[[Lease, dict[str, int]], Awaitable[None]]
Sender = Callable[[Lease, Coroutine[Any, Any, Reply]], Awaitable[Reply]]


class Prefiller:
    """`send` awaits a request's reply, and knows when to hang up. `notify` is called after each step."""

    def __init__(
        self,
        upstream: Upstream,
        cache: SlotCache,
        restorer: Restorer,
        facts: ServerFacts,
        send: Sender,
        notify: Callable[[], None],
    ) -> None:
        self._upstream = upstream
        self._cache = cache
        self._restorer = restorer
        self._facts = facts
        self._send = send
        self._notify = notify

    def plan(self, lease: Lease) -> None:
        """Choose the first stop, if the slot has been filled and there is enough left to evaluate."""
        lease.n_prefilled = lease.n_held
        lease.stop = self._next_stop(lease)

    def _next_stop(self, lease: Lease) -> int | None:
        if not lease.may_prefill:
            return None
        n_held = lease.n_prefilled
        last = len(lease.request.tokens) - 1  # The request itself must evaluate a token.
        span = lease.restored.next_span
        if span is not None and not self._cache.costs.is_worth_saving(last, last - span, max_share=_MAX_SPLICE_SHARE):
            span = lease.restored.next_span = None
        if lease.slot.is_approximate:
            return span
        n_ubatch = self._facts.n_ubatch
        step = math.ceil(max(_MIN_STEP_TOKENS, n_held * _STEP_SHARE) / n_ubatch) * n_ubatch
        stops = {*range(n_held + step, last - _MIN_SAVED_TOKENS, step), *lease.restored.forks, last}
        for stop in sorted(stop for stop in stops if span is None or stop < span):
            if stop - n_held >= _MIN_SAVED_TOKENS and self._cache.costs.is_worth_saving(stop, stop - n_held):
                return stop
        return span

    def will_supply(self, leader: Lease, request: Completion, slot: Slot) -> bool:
        """Return whether the leader is prefilling a prefix that the request lacks, and have it saved if so."""
        if leader.stop is None or leader.request.scope != request.scope or not request.cache_prompt:
            return False
        if leader.slot.is_approximate or leader.stop == leader.restored.next_span:
            return False
        n_shared = common_prefix_length(leader.request.tokens, request.tokens[:-1])
        if n_shared < max(leader.n_prefilled, slot.n_likely_held(request)) + _MIN_AWAITED_TOKENS:
            return False
        if self._facts.can_rewind:
            return True
        leader.restored.forks.add(n_shared)
        return leader.stop <= n_shared

    async def run(self, lease: Lease, on_progress: ProgressHandler) -> None:
        """Evaluate the prompt up to its last stop. If the server refuses a step, the request evaluates the rest."""
        if lease.stop is None:
            return
        try:
            while lease.stop is not None:
                await self._evaluate(lease, lease.stop, on_progress)
                is_at_span = lease.stop == lease.restored.next_span
                await uninterrupted(self._splice(lease) if is_at_span else self._save(lease))
                lease.n_prefilled = len(lease.slot.tokens)
                lease.stop = self._next_stop(lease)
                self._notify()
        except Refusal as error:
            say_once(f"a prompt was not prefilled in steps: {error}")
        finally:
            lease.stop = None
            self._notify()
        lease.slot.note_request(lease.request)

    async def _splice(self, lease: Lease) -> None:
        await self._restorer.splice(lease.slot, lease.request, lease.restored)

    async def _save(self, lease: Lease) -> None:
        if saved := await self._cache.save(lease.slot):
            saved.is_urgent = True
        else:
            lease.may_prefill = False

    async def _evaluate(self, lease: Lease, stop: int, on_progress: ProgressHandler) -> None:
        slot, tokens = lease.slot, lease.request.tokens
        slot.note_request(lease.request)
        slot.hold(tokens[: lease.n_prefilled])  # in case of a hang-up
        timings: dict[str, Any] = {}
        async with await self._send(lease, self._upstream.start_prefill(slot.id, tokens[:stop])) as reply:
            async for event in self._upstream.events(reply):
                timings = event.get("timings", timings)
                if progress := event.get("prompt_progress"):
                    await self._report(lease, progress, on_progress)
        if "prompt_n" not in timings:
            raise Refusal("its reply had no timings")

        n_evaluated = int(timings["prompt_n"])
        lease.prefilled.n_tokens += n_evaluated
        lease.prefilled.milliseconds += timings["prompt_ms"]
        self._cache.note_prefill(n_evaluated, timings["prompt_ms"] / 1000)
        slot.hold(tokens[:stop])
        if stop - n_evaluated <= slot.n_cacheable:
            slot.n_cacheable = ALL

    async def _report(self, lease: Lease, of_step: dict[str, int], on_progress: ProgressHandler) -> None:
        prefilled = lease.prefilled
        if prefilled.n_tokens and of_step["processed"] == of_step["cache"]:
            return  # The step before has said as much.
        of_prompt = {
            "total": len(lease.request.tokens),
            "cache": of_step["cache"] - prefilled.n_among(of_step["cache"]),
            "time_ms": of_step["time_ms"] + round(prefilled.milliseconds),
        }
        await on_progress(lease, of_step | of_prompt)
