"""Finds or makes a model's profile. A calibration takes minutes, so its result is kept in the work folder.

WORK/MODEL/ is a cache folder as `kvseq calibrate --dir` leaves it, with that command's report in calibration.json.
"""

from __future__ import annotations

from pathlib import Path

import pykvseq
from harness.commands import COMMAND, Measured, run_measured
from harness.host import Host

# These make `kvseq calibrate` write and fit as little as it can.
QUICK_FLAGS: list[object] = ["-c", 512, "--tokens", 512]
REPORT_NAME = "calibration.json"


def has_profile(model: Path, cache: Path) -> bool:
    """Return whether kvseq finds a profile for `model` in the folder `cache`."""
    if not any(cache.glob("profiles/2/*.gguf")):
        return False
    host = Host(model, n_ctx=256)
    host.prefill(host.llm.tokenize(b"Does this model have a profile? A small state will tell."))
    packed = pykvseq.compress(bytes(host.llm.save_state().llama_state), model, directory=cache)
    host.close()
    return bool(pykvseq.inspect(packed).get("profile"))


def calibrate(model: Path, cache: Path, *flags: object) -> Measured:
    """Calibrate `model` into the folder `cache`, and keep the report there."""
    print(f"Calibrating {model.name}", flush=True)
    cache.mkdir(parents=True, exist_ok=True)
    run = run_measured(COMMAND, "calibrate", "-m", model, "--dir", cache, "--json", *flags)
    (cache / REPORT_NAME).write_text(run.output, encoding="utf-8")
    return run
