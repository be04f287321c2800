"""Means, differences and their uncertainty. Each seed's final result is one observation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np
from scipy import stats

LEVEL = 0.05
FEWEST_SEEDS = 3
Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    mean: float
    seeds: int
    paired: bool
    interval: Interval | None = None
    """At 95%, for this difference alone."""
    p: float | None = None
    """After Holm's correction for all the comparisons. None with too few seeds."""

    @property
    def verdict(self) -> str:
        if self.p is None:
            return "too few seeds"
        return "unclear" if self.p > LEVEL else "higher" if self.mean > 0 else "lower"


def interval(values: Sequence[float]) -> Interval | None:
    """Student's, for the mean, at 95%."""
    if len(values) < 2:
        return None
    mean, half = (
        np.mean(values),
        stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5,
    )
    return float(mean - half), float(mean + half)


def differences(baseline: Mapping[int, float], others: Sequence[Mapping[int, float]]) -> list[Difference]:
    """Each is results by seed."""
    found = [_difference(baseline, other) for other in others]
    ranked = sorted((each.p, place) for place, each in enumerate(found) if each.p is not None)
    floor = 0.0
    for rank, (p, place) in enumerate(ranked):
        floor = min(max(floor, p * (len(ranked) - rank)), 1.0)
        found[place] = replace(found[place], p=floor)
    return found


def _difference(baseline: Mapping[int, float], other: Mapping[int, float]) -> Difference:
    gaps = [other[seed] - baseline[seed] for seed in other if seed in baseline]
    ours, theirs = list(other.values()), list(baseline.values())
    unpaired = Difference(float(np.mean(ours) - np.mean(theirs)), min(len(ours), len(theirs)), False)
    if unpaired.seeds < FEWEST_SEEDS:
        return unpaired
    if np.ptp(ours) == np.ptp(theirs) == 0:  # A t-test needs a spread. This is the exact permutation test.
        return replace(unpaired, p=2 / comb(len(ours) + len(theirs), len(ours)) if ours[0] != theirs[0] else 1.0)
    if len(gaps) >= FEWEST_SEEDS:
        if np.ptp(gaps) > 1e-12:
            return Difference(float(np.mean(gaps)), len(gaps), True, interval(gaps), stats.ttest_1samp(gaps, 0).pvalue)
        # Equal gaps are a coarse metric's coincidence, not certainty, so only their signs count.
        return Difference(gaps[0], len(gaps), True, p=2.0 ** (1 - len(gaps)) if abs(gaps[0]) > 1e-12 else 1.0)
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    low, high = welch.confidence_interval(1 - LEVEL)
    return replace(unpaired, interval=(float(low), float(high)), p=float(welch.pvalue))
