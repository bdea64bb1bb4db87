"""Lookup and eviction, on synthetic prompts with no model. native/store.cpp does the measuring."""

from __future__ import annotations

from harness.bench import Bench
from harness.commands import native_bench
from report.results import Table, Tables


def measure(_bench: Bench) -> Tables:
    return {"lookup": Table(native_bench("lookup")), "eviction": Table(native_bench("eviction"))}
