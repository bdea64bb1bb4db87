"""The tables and the plot of docs/paper.md. Calibrate first: the draft, the model, and the model with `-md DRAFT`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import models
from common import ROOT, Rows, native, print_table, write_prose


def plot(curve: Rows, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    shown = [row for row in curve if row["restore s"] and "then" not in row["method"] and "stored" not in row["method"]]
    for i, row in enumerate(shown):
        name = {"high": "default"}.get(row["method"], row["method"].removeprefix("high, "))
        point = row["restore s"], row["bits per token"]
        axes.plot(*point, "o", color="tab:orange" if "Turbo" in name else "tab:blue")
        offset = (
            (8, 5 if name.endswith("4") else -12) if "Turbo" in name else (0, 8 if i % 2 or name == "replay" else -24)
        )
        label = f"{name}{', ' if 'Turbo' in name else chr(10)}KL {row['KL']:.4f}"
        axes.annotate(
            label, point, xytext=offset, textcoords="offset points", ha="left" if "Turbo" in name else "center", size=8
        )
    axes.set(xscale="log", yscale="log", xlabel="Seconds to restore 1,024 tokens", ylabel="Bits per token")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    parser.add_argument("--plot", type=Path, default=ROOT / "build" / "paper.png")
    flags = parser.parse_args()
    model = flags.model or models.fetch("HuggingFaceTB/SmolLM2-360M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        text = flags.text or write_prose(Path(scratch) / "text", model, 8000)
        (tables,) = native("paper", model, flags.draft or models.fetch(), text)
    for name, rows in tables.items():
        print(f"\n{name}:\n")
        print_table(rows)
    plot(tables["curve"], flags.plot)


if __name__ == "__main__":
    main()
