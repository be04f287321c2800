"""The learning curves of `rlplug compare --plot` and `--html`."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlplug.comparison.bands import Axis, Band, band_of
from rlplug.comparison.inference import interval
from rlplug.comparison.verdict import Comparison, Method
from rlplug.interfaces.errors import RlplugError

LINE_STYLES = ("-", "--", ":")
"""matplotlib has ten colours, so the style changes after every ten methods."""


def format_of(file: str | Path, option: str) -> str:
    """The format that a file's suffix names, or PNG if it has none."""
    named = Path(file).suffix.removeprefix(".").lower() or "png"
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # That one needs LaTeX.
    if named not in formats:
        raise RlplugError(f"{option} cannot write .{named} files. Choose from: {', '.join(sorted(formats))}.")
    return named


def draw(comparison: Comparison, file_format: str = "png") -> bytes:
    """A picture with four panels: the metric by step and by tokens, a second metric, and each seed's result."""
    metric = comparison.metric
    methods = comparison.methods
    second_metric = "length/mean" if metric == "reward/mean" else "reward/mean"
    labels = [textwrap.fill(method.label, 28, max_lines=3) for method in methods]
    picture = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):  # A label's dollar signs are text.
        figure = Figure(figsize=(10, 7 + len(methods) / 6), layout="constrained")
        by_step, by_tokens, second, results = figure.subplots(2, 2).flat
        _draw_curves(by_step, methods, metric, "steps")
        _draw_curves(by_tokens, methods, metric, "tokens")
        _draw_curves(second, methods, second_metric, "steps")
        _draw_results(results, comparison, labels)
        handles = [Line2D([], [], **_line_style(index)) for index in range(len(methods))]
        figure.legend(handles, labels, loc="outside upper center", ncols=min(len(methods), 4), frameon=False)
        figure.savefig(picture, format=file_format, dpi=110)
    return picture.getvalue()


def _draw_curves(axes: Any, methods: Sequence[Method], metric: str, axis: Axis) -> None:
    for index, method in enumerate(methods):
        runs = [run for run in method.runs if run.series(metric)]
        if runs:
            _draw_band(axes, band_of(runs, metric, axis), _line_style(index))
    axes.set_title(f"{metric}: mean and range over seeds", loc="left", fontsize=11)
    axes.set_xlabel("Step" if axis == "steps" else "Tokens generated")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def _line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": LINE_STYLES[index // 10 % len(LINE_STYLES)]}


def _draw_band(axes: Any, band: Band, style: dict[str, Any]) -> None:
    axes.plot(band.mean.x, band.mean.y, marker="." if len(band.mean.x) == 1 else "", **style)
    axes.fill_between(band.mean.x, band.low, band.high, color=style["color"], alpha=0.15, linewidth=0)
    for curve in band.beyond:
        axes.plot(curve.x, curve.y, color=style["color"], linewidth=0.5, marker="." if len(curve.x) == 1 else "")


def _draw_results(axes: Any, comparison: Comparison, labels: list[str]) -> None:
    for index, method in enumerate(comparison.methods):
        values = list(method.finals.values())
        axes.plot(values, [index] * len(values), "o", color=f"C{index}", alpha=0.7)
        bounds = interval(values)
        if bounds:
            axes.plot(bounds, [index, index], "|-", color=f"C{index}")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_title("Each seed, and the 95% interval", loc="left", fontsize=11)
    axes.set_xlabel(comparison.measure.name)
    axes.grid(alpha=0.3, axis="x")
