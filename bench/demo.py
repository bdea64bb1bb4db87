"""`make demo`: calibrate, run one long prompt in two processes, and show what the second one gained."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import models
from common import COMMAND, ROOT, kvseq, write_prose

N_TOKENS = 2048


def main() -> None:
    model = Path(sys.argv[1]) if len(sys.argv) > 1 else models.fetch()
    folder = ROOT / "build" / "demo" / f"{model.stem}-{model.stat().st_size}"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["KVSEQ_DIR"] = str(folder)
    kvseq("cache", "purge")
    prompt = write_prose(folder / "prompt.txt", model, N_TOKENS)

    lossy = True
    if not list(folder.glob("profiles/*.gguf")):
        print(f"Calibrating {model.name}, on half the usual text", flush=True)
        status = subprocess.run([COMMAND, "calibrate", "-m", model, "--tokens", "8192"], check=False).returncode
        if status > 1:
            sys.exit(status)
        lossy = status == 0  # otherwise it has said why not

    runs = []
    for name in ("first", "second"):
        print(f"\nRunning the prompt in a {name} process", flush=True)
        runs.append(kvseq("run", "-m", model, "-f", prompt, "-n", 1, "--temp", 0))
    cold, warm = (run["first_token_seconds"] for run in runs)
    stats = kvseq("cache", "stats")
    raw = stats["raw_bytes"]
    stored = raw - stats["bytes_saved_by_sharing"] - stats["bytes_saved_by_coding"]

    fidelity = "not measured"
    if lossy:
        print("\nMeasuring its fidelity", flush=True)
        longer = write_prose(folder / "continued.txt", model, N_TOKENS + 200)
        kl = {row["level"]: row["kl"] for row in kvseq("measure", "-m", model, "-f", longer)["results"]}
        fidelity = f"{kl['high']:.4f}  (llama.cpp's q5_0 cache: {kl['q5_0']:.4f}; q8_0: {kl['q8_0']:.4f})"

    print(f"""
tokens reused        {runs[1]["cached_tokens"]} of {runs[1]["prompt_tokens"]}
time to first token  {cold:.2f} s cold, {warm:.2f} s restored  ({cold / warm:.0f}x sooner)
bytes                {raw / 1e6:.1f} MB raw, {stored / 1e6:.1f} MB stored  ({raw / max(stored, 1):.1f}x smaller)
KL                   {fidelity}""")


if __name__ == "__main__":
    main()
