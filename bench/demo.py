"""`make demo`: calibrate, run one long prompt in two processes, and show what the second one gained."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import models
from harness import texts
from harness.commands import COMMAND, kvseq_report
from harness.paths import BUILD
from report.results import BenchError

N_PROMPT_TOKENS = 2048
# `kvseq measure` needs 160 tokens after the prompt. The others allow for a cut text that tokenizes differently.
N_MEASURED_TOKENS = N_PROMPT_TOKENS + 200
N_FIT_TOKENS = 8192
EXIT_FAILURE = 1


def calibrate(model: Path, cache: Path) -> bool:
    """Return whether the model has a profile. If it cannot have one, `kvseq calibrate` has said why."""
    if any(cache.glob("profiles/*.gguf")):
        return True
    print(f"Calibrating {model.name}, on half the usual text", flush=True)
    status = subprocess.run([COMMAND, "calibrate", "-m", model, "--tokens", str(N_FIT_TOKENS)], check=False).returncode
    if status > EXIT_FAILURE:  # This is a usage error, or Ctrl-C.
        sys.exit(status)
    return status == 0


def describe_fidelity(model: Path, cache: Path) -> str:
    print("\nMeasuring its fidelity", flush=True)
    text = texts.manual().shortened(model, N_MEASURED_TOKENS).write(cache / "continued.txt")
    kl = {row["level"]: row["kl"] for row in kvseq_report("measure", "-m", model, "-f", text)["results"]}
    return f"{kl['high']:.4f}  (llama.cpp's q5_0 cache: {kl['q5_0']:.4f}; q8_0: {kl['q8_0']:.4f})"


def demonstrate(model: Path) -> None:
    cache = BUILD / "demo" / f"{model.stem}-{model.stat().st_size}"
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["KVSEQ_DIR"] = str(cache)
    kvseq_report("cache", "purge")
    prompt = texts.manual().shortened(model, N_PROMPT_TOKENS).write(cache / "prompt.txt")
    has_profile = calibrate(model, cache)

    run_prompt = ("run", "-m", model, "-f", prompt, "-n", 1, "--temp", 0)
    print("\nRunning the prompt in a first process", flush=True)
    first = kvseq_report(*run_prompt)
    print("\nRunning the prompt in a second process", flush=True)
    second = kvseq_report(*run_prompt)
    cold = first["first_token_seconds"]
    warm = second["first_token_seconds"]

    stats = kvseq_report("cache", "stats")
    raw = stats["raw_bytes"]
    stored = raw - stats["bytes_saved_by_sharing"] - stats["bytes_saved_by_coding"]
    fidelity = describe_fidelity(model, cache) if has_profile else "not measured"

    print(f"""
tokens reused        {second["cached_tokens"]} of {second["prompt_tokens"]}
time to first token  {cold:.2f} s cold, {warm:.2f} s restored  ({cold / warm:.0f}x sooner)
bytes                {raw / 1e6:.1f} MB raw, {stored / 1e6:.1f} MB stored  ({raw / max(stored, 1):.1f}x smaller)
KL                   {fidelity}""")


def main() -> None:
    try:
        demonstrate(Path(sys.argv[1]) if len(sys.argv) > 1 else models.fetch())
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
