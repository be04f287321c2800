"""A method's learning curve: the mean over its seeds, with a band. Every plot of `compare` and the viewer draws this.

Seeds may end at different points, and on an axis of tokens or time they nearly always do. The mean is taken only where
all of them have a value. A mean of those that go on would jump as each one ends, and would show the long runs alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np

from rlplug.comparison.measures import independent
from rlplug.comparison.runs import Run
from rlplug.interfaces.types import Floats

Axis: TypeAlias = Literal["steps", "tokens", "time"]
SHORTEST_TAIL = 0.05
"""As a share of the mean's range. Seeds never spend quite the same tokens or time, and a shorter tail is only a speck.

On an axis of steps every tail is kept, since it has the run's last steps and its final result.
"""


@dataclass(frozen=True)
class Curve:
    """Straight lines between points, whose `x` rises."""

    x: Floats
    y: Floats
    run: Run | None = None
    """Whose it is, unless it is a mean."""

    def between(self, start: float, end: float) -> "Curve":
        """The part from `start` to `end`, which must both be within the curve."""
        x = np.unique([start, *self.x[(self.x > start) & (self.x < end)], end])
        return Curve(x, np.interp(x, self.x, self.y), self.run)


@dataclass(frozen=True)
class Band:
    mean: Curve
    """It is empty if the seeds have no point in common."""
    seeds: Floats
    """[seeds, points]: the values that the mean is of. Repeats of a seed, such as a parent's forks, are one row."""
    low: Floats
    high: Floats
    """With `low`, the range of the runs at each point of the mean."""
    beyond: list[Curve]
    """The parts of single runs that lie outside the mean's range."""

    @property
    def half_width(self) -> Floats | None:
        """Student's 95% confidence interval at each point of the mean. None for a single seed."""
        # The viewer starts a second sooner without SciPy.
        from scipy import stats

        from rlplug.comparison.inference import LEVEL

        count = len(self.seeds)
        if count < 2:
            return None
        half_width: Floats = stats.t.ppf(1 - LEVEL / 2, count - 1) * self.seeds.std(0, ddof=1) / count**0.5
        return half_width


def band_of(runs: Sequence[Run], metric: str, axis: Axis, smooth: int = 1) -> Band:
    """Each run is first averaged over its last `smooth` values, so the band is that of the smoothed curves."""
    repeats = list(independent(runs).values())
    curves = [_curve(run, metric, axis, smooth) for same_seed in repeats for run in same_seed]
    x, values = _on_one_grid(curves)
    ends = np.cumsum([len(same_seed) for same_seed in repeats])
    seeds = np.array([rows.mean(0) for rows in np.split(values, ends[:-1])])
    beyond = curves
    if len(x):
        margin = 0 if axis == "steps" else SHORTEST_TAIL * (x[-1] - x[0])
        beyond = [curve.between(curve.x[0], x[0]) for curve in curves if curve.x[0] < x[0] - margin]
        beyond += [curve.between(x[-1], curve.x[-1]) for curve in curves if curve.x[-1] > x[-1] + margin]
    return Band(Curve(x, seeds.mean(0)), seeds, values.min(0), values.max(0), beyond)


def _curve(run: Run, metric: str, axis: Axis, smooth: int) -> Curve:
    if axis == "time":  # Without evaluation, which methods need not have equally often.
        places = list(accumulate(row.get("time/step", 0.0) for row in run.metrics))
    else:
        name = "step" if axis == "steps" else "tokens/total"
        places = list(accumulate((row.get(name, 0.0) for row in run.metrics), max))
    # Where several steps have one place, as those that generate nothing do, the last counts.
    points = {place: row[metric] for place, row in zip(places, run.metrics, strict=True) if metric in row}
    values = np.array(list(points.values()), float)
    if smooth > 1:
        values = np.array([values[max(0, index + 1 - smooth) : index + 1].mean() for index in range(len(values))])
    return Curve(np.array(list(points), float), values, run)


def _on_one_grid(curves: Sequence[Curve]) -> tuple[Floats, Floats]:
    """All the curves' points within the range that they share, and a row of values for each curve."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(x >= max(curve.x[0] for curve in curves)) & (x <= min(curve.x[-1] for curve in curves))]
    return x, np.array([np.interp(x, curve.x, curve.y) for curve in curves])
