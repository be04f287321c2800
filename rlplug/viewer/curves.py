"""What the plots show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rlplug.viewer.library import Shown

USUAL = ("reward/mean", "eval/reward", "eval/loss", "length/mean", "grad_norm", "loss")


def metric_names(runs: Sequence[Shown]) -> list[str]:
    return sorted({name for shown in runs for row in shown.run.metrics for name in row} - {"step"})


def panels(methods: Mapping[str, Sequence[Shown]], metrics: Sequence[str]) -> list[dict[str, Any]]:
    """By default, of the first four usual metrics that the runs have."""
    known = metric_names([shown for own in methods.values() for shown in own])
    chosen = metrics or [name for name in USUAL if name in known][:4]
    return [{"metric": name, "lines": [_line(*method, name) for method in methods.items()]} for name in chosen]


def _line(label: str, runs: Sequence[Shown], metric: str) -> dict[str, Any]:
    """The mean and the range over the seeds that have reached each step."""
    values, furthest = defaultdict(list), max(runs, key=lambda shown: len(shown.run.metrics))
    for row in (row for shown in runs for row in shown.run.series(metric)):
        values[int(row["step"])].append(row[metric])
    steps = sorted(values)
    return {
        "label": label,
        "seeds": len(runs),
        "run": furthest.name,
        "set": furthest.set_of(metric),
        "steps": steps,
        "mean": [fmean(values[step]) for step in steps],
        "low": [min(values[step]) for step in steps],
        "high": [max(values[step]) for step in steps],
    }
