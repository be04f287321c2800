"""From a run's curve to the one number that is compared."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np

from rlplug.comparison.runs import Run
from rlplug.interfaces.errors import RlplugError

Summary: TypeAlias = Literal["final", "auc", "tokens", "seconds"]
COSTS = {"tokens": "tokens/generated", "seconds": "time/step"}


@dataclass(frozen=True)
class Measure:
    metric: str
    summary: Summary = "final"
    threshold: float | None = None
    falls: bool = False
    """Whether a lower value of the metric itself is better."""

    def __post_init__(self) -> None:
        if self.summary not in ("final", "auc", *COSTS) or (self.summary in COSTS) != (self.threshold is not None):
            raise RlplugError("--summary is final or auc, or else tokens or seconds together with --threshold.")

    @property
    def name(self) -> str:
        if self.summary in COSTS:
            return f"{self.summary} to {self.metric} {'≤' if self.falls else '≥'} {self.threshold:g}"
        return f"area under {self.metric}" if self.summary == "auc" else self.metric

    @property
    def lower_is_better(self) -> bool:
        return self.falls or self.summary in COSTS

    def of(self, run: Run) -> float:
        """The last value, since the best would favour the noisiest method. The area is divided by the steps."""
        steps, values = np.array([(row["step"], row[self.metric]) for row in run.series(self.metric)]).T
        if self.summary == "final" or (self.summary == "auc" and len(steps) == 1):
            return float(values[-1])
        if self.summary == "auc":
            return float(np.average((values[1:] + values[:-1]) / 2, weights=np.diff(steps)))
        spent = accumulate(row.get(COSTS[self.summary], 0) for row in run.metrics)
        costs = [cost for cost, row in zip(spent, run.metrics, strict=True) if self.metric in row]
        if (place := self._first_reaching(run)) is None or place == 0:
            return float(costs[-1 if place is None else 0])
        # Between two evaluations, the curve is taken to be straight.
        share = (self.threshold - values[place - 1]) / (values[place] - values[place - 1])
        return float(costs[place - 1] + share * (costs[place] - costs[place - 1]))

    def falls_short(self, run: Run) -> bool:
        return self.summary in COSTS and self._first_reaching(run) is None

    def _first_reaching(self, run: Run) -> int | None:
        sign, threshold = -1 if self.falls else 1, self.threshold or 0.0
        reached = (sign * row[self.metric] >= sign * threshold for row in run.series(self.metric))
        return next((place for place, has in enumerate(reached) if has), None)
