"""Draws the docs' plots from their tables."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from report.results import Rows, Tables

BLUE = "#0b6bcb"
ORANGE = "#d9730d"
GREY = "#555555"

# Where a label stands, in points from its marker.
Offset = tuple[int, int]
RIGHT = (7, -3)
LEFT = (-7, -3)
ABOVE = (0, 7)
BELOW = (0, -14)
TWO_LINES_BELOW = (0, -25)

# A label goes to the right of its point, but for these, which would collide there.
PEER_LABELS = {
    "TurboQuant 3": LEFT,
    "TurboQuant 4": LEFT,
    "zstd -3": LEFT,
    "q4_0": BELOW,
    "q8_0": BELOW,
    "kvseq compact": BELOW,
    "LlamaDiskCache": ABOVE,
}
PREDICTOR_LABELS = {"replay": ABOVE, "default": TWO_LINES_BELOW, "topk 1": TWO_LINES_BELOW, "TurboQuant 3": (7, -18)}

# These peers keep the state bit for bit, so they have no place in a plot of size against fidelity.
EXACT_PEERS = ("prefill", "slot file", "slot file, zstd -3", "LlamaDiskCache", "kvseq lossless")


def _mark(axes: Axes, point: tuple[float, float], label: str, offset: Offset, colour: str) -> None:
    alignment = "center"
    if offset[0] > 0:
        alignment = "left"
    elif offset[0] < 0:
        alignment = "right"
    axes.plot(*point, "o", color=colour)
    axes.annotate(label, point, offset, textcoords="offset points", ha=alignment, size=9, color=colour)


def _use_log_scales(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log")
    axes.grid(alpha=0.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())


def _scatter_peers(axes: Axes, rows: Rows, x_column: str, y_column: str) -> None:
    colours = {"kvseq": BLUE, "TurboQuant": ORANGE}
    for row in rows:
        if row.get(x_column) and row.get(y_column):
            name = row["peer"].removeprefix("slot file, ")
            colour = colours.get(name.split()[0], GREY)
            _mark(axes, (row[x_column], row[y_column]), name, PEER_LABELS.get(name, RIGHT), colour)
    _use_log_scales(axes)
    axes.margins(0.3, 0.12)


def _draw_peers(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")

    left = figure.add_subplot(1, 2, 1)
    _scatter_peers(left, [row for row in rows if row["peer"] not in EXACT_PEERS], "bits per value", "KL")
    left.set(xlabel="Bits per value", ylabel="Next-token KL", title="Size against fidelity")
    left.set_xticks([0.5, 1, 2, 4, 8])

    right = figure.add_subplot(1, 2, 2)
    prefill_seconds = next(row["first token s"] for row in rows if row["peer"] == "prefill")
    right.axhline(prefill_seconds, color=GREY, linestyle="--", linewidth=1)
    right.annotate("prefill", (0.02, prefill_seconds), BELOW, ("axes fraction", "data"), "offset points", size=9)
    _scatter_peers(right, rows, "MB", "first token s")
    right.set(xlabel="MB on disk", ylabel="Seconds to the first token", title="Size against time")
    figure.savefig(path, dpi=100)


def _draw_predictors(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.add_subplot()
    for row in rows:
        method = row["method"]
        # The compositions and the stored draft would hide the points that they are close to.
        if not row.get("restore s") or "then" in method or "stored" in method:
            continue
        name = "default" if method == "high" else method.removeprefix("high, ")
        is_turboquant = name.startswith("TurboQuant")
        offset = PREDICTOR_LABELS.get(name, RIGHT if is_turboquant else ABOVE)
        point = (row["restore s"], row["bits per token"])
        _mark(axes, point, f"{name}\nKL {row['KL']:.4f}", offset, ORANGE if is_turboquant else BLUE)
    _use_log_scales(axes)
    axes.set(xlabel="Seconds to restore 1,024 tokens", ylabel="Bits per token")
    axes.margins(0.1, 0.15)
    figure.savefig(path, dpi=110)


def _draw_agent_day(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.add_subplot()
    peers = dict.fromkeys(row["peer"] for row in rows)
    for peer, colour in zip(peers, (BLUE, ORANGE, GREY), strict=True):
        caps, seconds = zip(
            *((row["cap %"], row["total first token s"]) for row in rows if row["peer"] == peer), strict=True
        )
        axes.plot(caps, seconds, "o-", color=colour, label=peer)
    axes.set(xlabel="Disk cap, in % of the conversations' raw states", ylabel="Total seconds to the first token")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path, dpi=100)


def draw_all(tables: Tables, folder: Path) -> None:
    """Draw the plots of those of `tables` that have one."""
    if "peers" in tables:
        _draw_peers(tables["peers"].rows, folder / "peers.png")
    if "agent_day" in tables:
        _draw_agent_day(tables["agent_day"].rows, folder / "agent_day.png")
    if "paper_predictors" in tables:
        _draw_predictors(tables["paper_predictors"].rows, folder / "paper.png")
