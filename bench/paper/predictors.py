"""The paper's predictors and claims, on a model and its draft model. native/paper.cpp does the measuring."""

from __future__ import annotations

import shutil
from pathlib import Path

from harness import profiles
from harness.bench import Bench
from harness.commands import native_bench
from report.results import Rows, Table, Tables

# A calibration with a draft model fits two profiles, so it is given fewer tokens than the default.
FIT_TOKENS = 12_288


def _calibrated_pair(bench: Bench) -> Path:
    """Return a cache folder with the profiles of the draft model, of the target, and of the target given the draft."""
    cache = bench.work_folder(f"{bench.larger_model.stem}-with-draft-{bench.model.stem}")
    if not (cache / profiles.REPORT_NAME).exists():
        flags = bench.size(["--tokens", FIT_TOKENS], quick=profiles.QUICK_FLAGS)
        profiles.calibrate(bench.larger_model, cache, "-md", bench.model, *flags)
    for profile in bench.calibrated_cache(bench.model).glob("profiles/**/*.gguf"):
        shutil.copy2(profile, cache / "profiles")
    return cache


def _with_ratios(curve: Rows, raw_bits_per_token: float) -> Rows:
    return [
        {
            "method": row["method"],
            "bits per token": row["bits per token"],
            "times smaller than raw": raw_bits_per_token / row["bits per token"],
            "KL": row["KL"],
            "restore s": row["restore s"] or None,  # A baseline is only rounded in place, so it has no time.
        }
        for row in curve
    ]


def measure(bench: Bench) -> Tables:
    cache = _calibrated_pair(bench)
    text = bench.text.shortened(bench.larger_model, bench.size(8000, quick=1600)).write(bench.scratch / "text.txt")
    (report,) = native_bench("paper", bench.larger_model, bench.model, text, cache=cache)

    def table(rows: Rows, note: str | None = None) -> Table:
        return Table(rows, bench.larger_model.stem, bench.text.name, note)

    (floor,) = report["floor"]
    floor_row = {"raw bits per token": floor["raw"], "surprisal": floor["surprisal"], "coded": floor["coded"]}
    note = f"The draft model is {bench.model.stem}. The target's profiles were fitted with `--tokens {FIT_TOKENS}`."
    return {
        "paper_predictors": table(_with_ratios(report["curve"], floor["raw"]), note),
        "paper_floor": table([floor_row]),
        "paper_residuals": table(report["residuals"]),
        "paper_positions": table(report["positions"]),
    }
