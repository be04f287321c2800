"""Computes the data of the overview's plots, which `static/curves.js` draws."""

import colorsys
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlplug.comparison.bands import Curve, band_of
from rlplug.viewer.library import ViewedRun
from rlplug.viewer.methods import Method

DEFAULT_METRICS = ("reward/mean", "eval/reward", "eval/loss", "length/mean", "grad_norm", "loss")
DEFAULT_PANELS = 4
PALETTE = ("#2f7fd6", "#e8830c", "#22a06b", "#d9434e", "#9467bd", "#a9745b", "#dd6fb8", "#8a9099", "#a8a91e", "#17b0c2")


def metric_names(runs: Sequence[ViewedRun]) -> list[str]:
    names: set[str] = set()
    for viewed in runs:
        names.update(*viewed.run.metrics)
    return sorted(names - {"step"})


def default_metrics(logged: Sequence[str]) -> list[str]:
    return [name for name in DEFAULT_METRICS if name in logged][:DEFAULT_PANELS]


def colours(count: int) -> Sequence[str]:
    """A different one for each method. Beyond the palette, hues follow the methods' order, in two shades by turns."""
    if count <= len(PALETTE):
        return PALETTE[:count]
    shades = [colorsys.hls_to_rgb(0.9 * index / count, 0.62 if index % 2 else 0.4, 0.7) for index in range(count)]
    return ["#" + "".join(f"{round(255 * part):02x}" for part in shade) for shade in shades]


def panels(methods: Sequence[Method], metrics: Sequence[str], statuses: Mapping[str, str]) -> list[dict[str, Any]]:
    """A plot for each metric. `statuses` has each run's, by its name."""
    plots = []
    for metric in metrics:
        lines = []
        for method, colour in zip(methods, colours(len(methods)), strict=True):
            lines += [line | {"label": method.label, "colour": colour} for line in _lines(method, metric, statuses)]
        changes = {step for method in methods for viewed in method.runs for step in viewed.run.change_steps}
        plots.append({"metric": metric, "lines": lines, "changes": sorted(changes)})
    return plots


def legend(methods: Sequence[Method], plots: Sequence[dict[str, Any]]) -> list[tuple[str, str, str]]:
    """Each method's label and colour, and how many seeds its means are of. A seed may lack one of the metrics."""
    entries = []
    for method, colour in zip(methods, colours(len(methods)), strict=True):
        means = [line for plot in plots for line in plot["lines"] if line["colour"] == colour and "seeds" in line]
        counts = sorted({line["seeds"] for line in means})
        seeds = f"{' or '.join(map(str, counts))} seed{'' if counts == [1] else 's'}" if counts else "no mean"
        if any(line["is_running"] for line in means):
            seeds += ", running"
        entries.append((method.label, colour, seeds))
    return entries


def _averaged_runs(runs: Sequence[ViewedRun], statuses: Mapping[str, str]) -> list[ViewedRun]:
    """The finished runs, as in `compare`. Until a method has any, those that are running."""
    for status in ("finished", "running"):
        chosen = [viewed for viewed in runs if statuses[viewed.name] == status]
        if chosen:
            return chosen
    return list(runs) if len(statuses) == 1 else []


def _lines(method: Method, metric: str, statuses: Mapping[str, str]) -> list[dict[str, Any]]:
    """The method's mean, the tails of the runs that go on beyond it, and each run that is no part of it."""
    measured = [viewed for viewed in method.runs if viewed.run.series(metric)]
    averaged = [viewed for viewed in _averaged_runs(method.runs, statuses) if viewed.run.series(metric)]
    complete = [viewed for viewed in averaged if statuses[viewed.name] == "running" or viewed.run.ends_with(metric)]
    averaged = complete or averaged
    by_path = {viewed.run.path: viewed for viewed in averaged}

    lines = []
    if averaged:
        band = band_of([viewed.run for viewed in averaged], metric, "steps")
        mean = _line("mean", band.mean, averaged, metric) | {"seeds": len(band.seeds)}
        mean["is_running"] = statuses[averaged[0].name] == "running"
        if len(averaged) > 1:
            mean |= {"low": _finite(band.low), "high": _finite(band.high)}
        lines.append(mean)
        lines += [_line("tail", tail, [by_path[tail.run.path]], metric) for tail in band.beyond if tail.run]
    for viewed in measured:
        if viewed.run.path not in by_path:
            lines.append(_line("apart", band_of([viewed.run], metric, "steps").mean, [viewed], metric))
    return lines


def _line(kind: str, curve: Curve, runs: Sequence[ViewedRun], metric: str) -> dict[str, Any]:
    """`opens` has, for each point, the index of a run that measured the metric at that very step."""
    run_of_step: dict[float, int] = {}
    for index, viewed in reversed(list(enumerate(runs))):
        run_of_step |= dict.fromkeys((row["step"] for row in viewed.run.series(metric)), index)
    steps = [int(step) for step in curve.x]
    return {
        "kind": kind,
        "steps": steps,
        "values": _finite(curve.y),
        "runs": [{"run": viewed.name, "set": viewed.split_of(metric)} for viewed in runs],
        "opens": [run_of_step.get(step) for step in steps],
    }


def _finite(values: Iterable[float]) -> list[float | None]:
    return [float(value) if math.isfinite(value) else None for value in values]
