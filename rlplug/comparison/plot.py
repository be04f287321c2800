"""A comparison's learning curves."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlplug.comparison.inference import interval
from rlplug.comparison.runs import Run
from rlplug.comparison.verdict import Comparison


def draw(comparison: Comparison) -> bytes:
    """As a PNG."""
    metric, methods = comparison.metric, comparison.methods
    other = "length/mean" if metric == "reward/mean" else "reward/mean"
    with matplotlib.rc_context({"text.parse_math": False}):  # A label's dollar signs are text.
        figure = Figure(figsize=(10, 7 + len(methods) / 6), layout="constrained")
        *curves, finals = figure.subplots(2, 2).flat
        for axes, (name, x) in zip(curves, [(metric, "step"), (metric, "tokens/total"), (other, "step")], strict=True):
            for place, method in enumerate(methods):
                _curve(axes, method.runs, name, x, f"C{place}", ("-", "--", ":")[place // 10 % 3])
            axes.set_title(f"{name}: mean and range over seeds", loc="left", fontsize=11)
            axes.set_xlabel("Step" if x == "step" else "Tokens generated")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        for place, method in enumerate(methods):
            values = list(method.finals.values())
            finals.plot(values, [place] * len(values), "o", color=f"C{place}", alpha=0.7)
            finals.plot(interval(values) or [], [place] * 2 * (len(values) > 1), "|-", color=f"C{place}")
        labels = [textwrap.fill(method.label, 28, max_lines=3) for method in methods]
        finals.set_yticks(range(len(methods)), labels)
        finals.set_ylim(len(methods) - 0.5, -0.5)
        finals.set_title("Each seed, and the 95% interval", loc="left", fontsize=11)
        finals.set_xlabel(comparison.measure.name)
        finals.grid(alpha=0.3, axis="x")
        figure.legend(curves[0].lines, labels, loc="outside upper center", ncols=min(len(methods), 4), frameon=False)
        figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _curve(axes: Any, runs: Sequence[Run], metric: str, x: str, colour: str, style: str) -> None:
    """Over the stretch that all the runs cover. Between its own points, a run is a straight line."""
    lines = [
        np.array([(row.get(x, 0), row[metric]) for row in run.series(metric)]).T for run in runs if run.series(metric)
    ]
    if not lines:
        return
    grid = np.unique(np.concatenate([xs for xs, _ in lines]))
    grid = grid[grid <= min(xs[-1] for xs, _ in lines)]
    values = np.array([np.interp(grid, *line) for line in lines])
    axes.plot(grid, values.mean(0), style, color=colour, marker="." if len(grid) == 1 else "")
    axes.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
