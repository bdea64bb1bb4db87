"""Writes kvseq's lines of /metrics for both Python servers, under the names that the patched llama-server uses."""

from __future__ import annotations

from collections.abc import Mapping

_COUNTERS = {
    "requests": "Requests that had a prompt.",
    "hits": "Prompts that kvseq restored.",
    "misses": "Prompts that were neither restored nor mostly in memory.",
    "prompt_tokens": "Tokens of all prompts.",
    "tokens_from_memory": "Tokens that a slot held already.",
    "tokens_restored": "Tokens that kvseq restored.",
    "tokens_evaluated": "Tokens that were prefilled.",
    "prefill_seconds_saved": "Seconds of prefill that restores saved.",
}


def format_metrics(sums: Mapping[str, float], store_bytes: int) -> str:
    """Return Prometheus's text format. A counter that `sums` lacks is 0."""
    lines = [_metric(f"{name}_total", "counter", text, sums.get(name, 0)) for name, text in _COUNTERS.items()]
    lines.append(_metric("store_bytes", "gauge", "Size of kvseq's store on disk.", store_bytes))
    return "".join(lines)


def _metric(name: str, kind: str, description: str, value: float) -> str:
    full_name = f"llamacpp:kvseq_{name}"
    return f"# HELP {full_name} {description}\n# TYPE {full_name} {kind}\n{full_name} {value}\n"
