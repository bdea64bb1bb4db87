"""The time, memory and profile of a default calibration."""

from __future__ import annotations

from harness import profiles
from harness.bench import Bench
from report.results import Table, Tables


def measure(bench: Bench) -> Tables:
    models = [bench.model]
    if not bench.inputs.model and not bench.inputs.is_quick:
        models += [bench.larger_model, bench.wide_model]
    rows = []
    for model in models:
        # The folder is new, since a calibration that finds a profile adopts its maps and fits nothing.
        run = profiles.calibrate(model, bench.uncalibrated_cache(), *bench.calibration_flags())
        rows.append(
            {
                "model": model.stem,
                "seconds": run.seconds,
                "peak memory GB": run.peak_bytes / 1e9,
                "profile MB": run.report["profile_bytes"] / 1e6,
            }
        )
    return {"calibration": Table(rows)}
