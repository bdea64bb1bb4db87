"""What each step of the codec buys, and each rule of its rate control. kvseq-bench does the measuring."""

from __future__ import annotations

from harness import texts
from harness.bench import Bench
from harness.commands import native_bench
from report.results import Tables


def measure_steps(bench: Bench) -> Tables:
    fit_text = texts.code_and_prose().write(bench.scratch / "fit.txt")
    test_text = bench.text.write(bench.scratch / "test.txt")
    rows = native_bench("ablation", bench.model, fit_text, test_text, cache=bench.empty_cache())
    return {"ablation": bench.table(rows)}


def measure_rate_rules(bench: Bench) -> Tables:
    text = bench.text.write(bench.scratch / "text.txt")
    return {"rate_rules": bench.table(native_bench("rate-rules", bench.model, text, cache=bench.empty_cache()))}
