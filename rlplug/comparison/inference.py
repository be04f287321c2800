"""Means, differences and their uncertainty. Each seed's final result is one observation."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np
from scipy import stats
from scipy.special import stdtrit

LEVEL = 0.05
FEWEST_SEEDS = 3
MOST_SEEDS = 10_000
POWER = 0.8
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
    error: float | None = None
    """The standard error, where a t-test was used."""
    freedom: float | None = None
    equivalent_within: float | None = None
    """The margin, if two one-sided tests put the difference within it."""
    more_seeds: int | None = None
    """If it is unclear, how many more of each would find a difference of this size four times in five."""
    censored: bool = False
    """Whether the test's finding rests on runs that ended before a threshold, whose true costs are unknown."""

    @property
    def verdict(self) -> str:
        if self.p is None:
            return "too few seeds"
        if self.censored:
            return "not reached"
        if self.equivalent_within is not None:
            return f"equivalent within ±{self.equivalent_within:g}"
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


def differences(
    baseline: Mapping[int, float], others: Sequence[Mapping[int, float]], margin: float | None = None
) -> list[Difference]:
    """Each is results by seed."""
    found = [_difference(baseline, other) for other in others]
    within = _holm([_p_within(each, margin) if margin else None for each in found])
    for place, (each, p) in enumerate(zip(found, _holm([each.p for each in found]), strict=True)):
        is_equivalent = (p_within := within[place]) is not None and p_within <= LEVEL
        each = replace(each, p=p, equivalent_within=margin if is_equivalent else None)
        found[place] = (
            replace(each, more_seeds=_more_seeds(each, LEVEL / len(found))) if each.verdict == "unclear" else each
        )
    return found


def _holm(values: Sequence[float | None]) -> list[float | None]:
    ranked, corrected, floor = sorted((p, place) for place, p in enumerate(values) if p is not None), list(values), 0.0
    for rank, (p, place) in enumerate(ranked):
        corrected[place] = floor = min(max(floor, p * (len(ranked) - rank)), 1.0)
    return corrected


def _p_within(difference: Difference, margin: float) -> float | None:
    """Schuirmann's two one-sided tests."""
    if not difference.error:
        return None
    return float(stats.t.sf((margin - abs(difference.mean)) / difference.error, difference.freedom))


def _more_seeds(difference: Difference, level: float) -> int | None:
    if not difference.error:
        return None
    now, effect = difference.seeds, abs(difference.mean) / difference.error

    def is_enough(seeds: int) -> bool:
        return bool(effect * (seeds / now) ** 0.5 >= stdtrit(seeds - 1, [1 - level / 2, POWER]).sum())

    seeds = bisect_left(range(MOST_SEEDS), True, now + 1, key=is_enough)
    return seeds - now if seeds < MOST_SEEDS else None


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
            p, error = stats.ttest_1samp(gaps, 0).pvalue, float(stats.sem(gaps))
            return Difference(float(np.mean(gaps)), len(gaps), True, interval(gaps), p, error, len(gaps) - 1)
        # Equal gaps are a coarse metric's coincidence, not certainty, so only their signs count.
        return Difference(gaps[0], len(gaps), True, p=2.0 ** (1 - len(gaps)) if abs(gaps[0]) > 1e-12 else 1.0)
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    low, high = welch.confidence_interval(1 - LEVEL)
    error, bounds = float(np.hypot(stats.sem(ours), stats.sem(theirs))), (float(low), float(high))
    return replace(unpaired, interval=bounds, p=float(welch.pvalue), error=error, freedom=float(welch.df))
