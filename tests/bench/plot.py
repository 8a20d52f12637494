"""Draws each row's ratio to its peer, beside its target."""

from pathlib import Path

import matplotlib
from harness import Row
from matplotlib.figure import Figure

MET, MISSED, INK = "#2a7f62", "#c8553d", "#222222"
TICKS = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32]


def draw(rows: list[Row], path: Path, axis: str) -> None:
    rows = [row for row in reversed(rows) if row.peer]
    if not rows:
        return
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(10, 1 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        colour = MET if row.figure >= (row.target or 0) else MISSED
        spread = [row.figure * f(row.ours.values) / row.ours.median for f in (min, max)]
        axes.plot(spread, [y, y], color=colour, alpha=0.35, linewidth=5, solid_capstyle="butt")
        axes.plot(row.figure, y, "o", color=colour)
        if row.target:
            axes.plot(row.target, y, "|", color=INK, markersize=11)
    axes.set_yticks(range(len(rows)), [row.work.replace("`", "") for row in rows])
    if max(row.figure for row in rows) > 2:
        axes.set_xscale("log", base=2)
    limits = axes.get_xlim()
    if axes.get_xscale() == "log":
        axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set(xlim=limits, ylim=(-0.7, len(rows) - 0.3))
    axes.set_xlabel(axis)
    axes.grid(axis="x", color="#dddddd")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
