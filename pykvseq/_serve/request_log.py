"""Ends each request in one record, one line of the log, and the sums that /metrics shows."""

from __future__ import annotations

import collections
import functools

from pykvseq._metrics import format_metrics
from pykvseq._native import Report
from pykvseq._serve.completion import Route
from pykvseq._serve.lease import Lease
from pykvseq._serve.reply import PromptCounts
from pykvseq._serve.slot_cache import SlotCache
from pykvseq._serve.support import say


class RequestLog:
    def __init__(self, cache: SlotCache) -> None:
        self._cache = cache
        self._sums: dict[str, float] = collections.defaultdict(int)

    def add(self, lease: Lease) -> None:
        """Call this once the request has left its slot. One that the server refused is left out."""
        request = lease.request
        if request.route is Route.OTHER or lease.reply.status not in (None, 200):
            self._cache.store.discard_request(lease.slot.id)
            return
        is_cached = request.cache_prompt and self._cache.covers(request.scope) and request.route is not Route.INFILL
        correct = functools.partial(_corrected, lease, _counts(lease), is_cached=is_cached)
        self._cache.store.end(lease.slot.id, correct, self._count)

    def _count(self, report: Report) -> None:
        say(report["line"])
        for name, amount in report["counters"].items():
            self._sums[name] += amount

    async def metrics(self) -> bytes:
        """Return the lines for /metrics."""
        await self._cache.store.catch_up()
        return format_metrics(self._sums, await self._cache.store.size()).encode()


def _counts(lease: Lease) -> PromptCounts:
    """Return those of the reply as the client got it. After a hang-up there is only the proxy's estimate."""
    if counts := lease.reply.prompt_counts:
        n_moved = lease.prefilled.n_among(counts.n_reused)
        return PromptCounts(counts.n_reused - n_moved, counts.n_evaluated + n_moved)
    if not lease.request.is_tokenized:
        return PromptCounts(lease.slot.size, 0)
    n_reused = lease.n_held + lease.restored.n_spliced
    return PromptCounts(n_reused, max(len(lease.request.tokens) - n_reused, 0))


def _corrected(lease: Lease, counts: PromptCounts, of_cache: Report, *, is_cached: bool) -> Report:
    """The cache has seen neither the spool nor what the server made of the prompt. Its record may be empty."""
    restored = lease.restored
    n_restored = min(restored.n_gained + restored.n_spliced, counts.n_reused)
    seconds_saved = of_cache.get("prefill_seconds_saved", 0) + restored.seconds_saved
    record: Report = {
        "reason": "hit" if is_cached and len(lease.request.tokens) + counts.n_reused > 0 else "not_cached"
    }
    record |= of_cache
    is_unexplained = record["reason"] in ("hit", "empty", "differs") and counts.n_evaluated > 1
    if is_unexplained and restored.fork_in_spool > of_cache.get("position", 0):
        record = {"reason": "differs", "position": restored.fork_in_spool}
    if restored.has_failed:
        record["reason"] = "unreadable"
    return record | {
        "prompt_tokens": sum(counts),
        "tokens_from_memory": counts.n_reused - n_restored,
        "tokens_restored": n_restored,
        "tokens_evaluated": counts.n_evaluated,
        "tokens_approximate": min(of_cache.get("tokens_approximate", 0), counts.n_reused),
        "prefill_seconds_saved": max(seconds_saved, 0) if n_restored else 0,
    }
