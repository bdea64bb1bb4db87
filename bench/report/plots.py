"""The plots of the peers' comparison."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt
from common import Rows
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, NullFormatter

COLOURS = {"kvseq": "#0b6bcb", "TurboQuant": "#d9730d"}
# Labels go to the right of their points, but for those that would collide there.
OFFSETS = {"TurboQuant 3": (-7, -3), "TurboQuant 4": (-7, -3), "q4_0": (0, -13), "q8_0": (0, -13), "zstd -3": (-7, -3)}
OFFSETS |= {"kvseq compact": (0, -14), "LlamaDiskCache": (0, 7)}


def _scatter(axes: Axes, rows: Rows, x: str, y: str) -> None:
    for row in rows:
        name = row["peer"].removeprefix("slot file, ")
        colour = COLOURS.get(name.split()[0], "#555555")
        offset = OFFSETS.get(name, (7, -3))
        axes.plot(row[x], row[y], "o", color=colour)
        side = "left" if offset[0] > 0 else "right" if offset[0] else "center"
        axes.annotate(name, (row[x], row[y]), offset, textcoords="offset points", ha=side, size=9, color=colour)
    axes.set(xscale="log", yscale="log")
    axes.margins(0.3, 0.12)
    axes.grid(alpha=0.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())


def plot_peers(rows: Rows, path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    exact = ("prefill", "slot file", "slot file, zstd -3", "LlamaDiskCache", "kvseq lossless")
    _scatter(left, [row for row in rows if row["peer"] not in exact], "bits per value", "KL")
    left.set(xlabel="Bits per value", ylabel="Next-token KL", title="Size against fidelity")
    left.set_xticks([0.5, 1, 2, 4, 8])
    _scatter(right, [row for row in rows if row["MB"] and row["first token s"]], "MB", "first token s")
    right.axhline(rows[0]["first token s"], color="#555555", linestyle="--", linewidth=1)
    right.annotate(
        "prefill", (0.02, rows[0]["first token s"]), (0, -12), ("axes fraction", "data"), "offset points", size=9
    )
    right.set(xlabel="MB on disk", ylabel="Seconds to the first token", title="Size against time")
    figure.savefig(path, dpi=100)
