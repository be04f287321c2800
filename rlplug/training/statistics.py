"""Metrics that describe sampled groups."""

from collections.abc import Callable, Mapping, Sequence
from math import comb

import numpy as np

from rlplug.interfaces.types import Group


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate of Chen et al. 2021 (arXiv:2107.03374)."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def pass_rates(passed: Sequence[Sequence[bool]]) -> dict[str, float]:
    """From each group's verdicts: pass@k for the powers of two up to the group size, and for that size."""
    size = min(map(len, passed), default=0)
    ks = sorted({2**power for power in range(size.bit_length())} | {size} - {0})
    return {f"pass@{k}": float(np.mean([pass_at_k(len(p), sum(p), k) for p in passed])) for k in ks}


def rollout_statistics(groups: Sequence[Group]) -> dict[str, float]:
    turns = [turn for group in groups for turn in group.turns]
    if not turns:
        return {}
    length = float(np.mean([len(turn.ids) for turn in turns]))
    if not (groups := [group for group in groups if any(turn.sampled for turn in group.turns)]):
        return {"length/mean": length}
    returns = [group.returns() for group in groups]
    statistics = {
        "length/mean": length,
        "length/truncated": np.mean([turn.truncated for turn in turns]),
        "reward/unscored": np.isnan(np.concatenate(returns)).mean(),
    }
    if scored := [values[~np.isnan(values)] for values in returns if not np.isnan(values).all()]:
        statistics["reward/mean"] = np.concatenate(scored).mean()
        statistics["reward/std"] = np.concatenate(scored).std()
        statistics["groups/tied"] = np.mean([np.ptp(values) == 0 for values in scored])
    for name in dict.fromkeys(name for turn in turns for name in turn.rewards):
        values = np.concatenate([group.returns(name) for group in groups])
        if not np.isnan(values).all():
            statistics[f"reward/{name}/mean"] = np.nanmean(values)
    return {name: float(value) for name, value in statistics.items()}


def by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Of the groups whose tasks name one."""
    parts: dict[str, list[Group]] = {}
    for group in groups:
        if group.task.source is not None:
            parts.setdefault(group.task.source, []).append(group)
    return parts


def source_statistics(
    groups: Sequence[Group], measure: Callable[[Sequence[Group]], Mapping[str, float]] = rollout_statistics
) -> dict[str, float]:
    """Each source's number of groups, and its reward, length and any pass@k."""
    names = {"reward/mean": "reward", "reward": "reward", "length/mean": "length"}
    statistics: dict[str, float] = {}
    for source, own in by_source(groups).items():
        statistics[f"groups/source/{source}"] = len(own)
        for key, value in measure(own).items():
            if key in names or key.startswith("pass@"):
                statistics[f"{names.get(key, key)}/source/{source}"] = value
    return statistics


def advantage_statistics(groups: Sequence[Group]) -> dict[str, float]:
    """Over the turns that train, each counted once whatever its length."""
    rows = [t.advantages for group in groups for t in group.turns if t.advantages is not None and t.weight]
    if not rows:
        return {}
    mean = np.mean([row.mean() for row in rows])
    return {
        "advantage/mean": float(mean),
        "advantage/std": float(np.sqrt(np.mean([np.square(row - mean).mean() for row in rows]))),
        "advantage/min": float(min(row.min() for row in rows)),
        "advantage/max": float(max(row.max() for row in rows)),
    }
