"""Draws `curves.png`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

PANELS = {
    "reward/mean": "Training reward",
    "eval/reward": "Held-out reward",
    "length/mean": "Reply length (tokens)",
    "grad_norm": "Gradient norm, before clipping",
}


def draw_curves(rows: Sequence[Mapping[str, float]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.1, top=0.94)  # A layout engine would draw it all twice.
    for axes, (key, label) in zip(figure.subplots(2, 2, sharex=True).flat, PANELS.items(), strict=True):
        known = [row for row in rows if key in row]
        axes.plot([row["step"] for row in known], [row[key] for row in known], marker="." if len(known) < 60 else "")
        if not known:
            axes.text(0.5, 0.5, "not measured", ha="center", color="gray", transform=axes.transAxes)
        axes.set_title(label, loc="left", y=1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5]))
        axes.grid(alpha=0.3)
    figure.supxlabel("Step")
    figure.savefig(file, dpi=110)
