"""Each turn's reward, and comparisons among turns. Deviations here are biased."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import KL, Advantage, Config, Floats, Group, Needs, RlplugError, Runtime, Turn
from rlplug_multiagent.tree import Tree


def task_returns(group: Group) -> dict[Turn, float]:
    """The return of each scored episode by its leaf, before shaping, which each turn pays for itself."""
    returns = {}
    for episode, total in zip(group.episodes(), group.returns(), strict=True):
        rewards = [turn.reward if turn.unshaped_reward is None else turn.unshaped_reward for turn in episode]
        if not np.isnan(total):
            returns[episode[-1]] = sum(reward for reward in rewards if reward is not None)
    return returns


def subtree_rewards(group: Group, runtime: Runtime) -> dict[Turn, float]:
    """For each turn with a scored episode through it: their mean return, shaped by the turn's own length."""
    below = defaultdict(list)
    for leaf, value in task_returns(group).items():
        for turn in leaf.path():
            below[turn].append(value)
    return {turn: runtime.config.shaping.shaped(mean(np.array(values)), turn) for turn, values in below.items()}


def grouped(turns: Iterable[Turn], key: Callable[[Turn], Hashable]) -> list[list[Turn]]:
    parts = defaultdict(list)
    for turn in turns:
        parts[key(turn)].append(turn)
    return list(parts.values())


def branches(group: Group) -> bool:
    """Whether a turn has several children."""
    parents = [turn.parent for turn in group.turns if turn.parent]
    return len(set(parents)) < len(parents)


def mean(values: Floats) -> float:
    """Exact for equal values."""
    return float(values[0] + (values - values[0]).mean())


def centred(values: Floats, leave_one_out: bool) -> Floats:
    """Each value minus the mean of all, or of the others."""
    return (values - mean(values)) * (len(values) / max(len(values) - 1, 1) if leave_one_out else 1)


def deviation(values: Floats) -> float:
    return float(np.sqrt(values.var() + 1e-8))


def standardised(values: Floats) -> Floats:
    return (values - mean(values)) / deviation(values)


def zeros(groups: Sequence[Group]) -> dict[Turn, float]:
    return {turn: 0.0 for group in groups for turn in group.turns}


@dataclass
class OnChains(Advantage):
    """The base of estimators that need independent episodes, and take the KL penalty off each turn's reward."""

    kl: KL = field(default_factory=lambda: KL(estimator="k1"))

    def needs(self) -> Needs:
        return Needs(old_logprobs=self.kl.coef > 0)

    def check(self, config: Config) -> None:
        if isinstance(config.generator, Tree) and max(config.generator.widths[1:], default=1) > 1:
            raise self._branching()

    def penalties(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        if any(map(branches, groups)):
            raise self._branching()
        return {turn: float(row.sum()) for turn, row in self.kl.penalties(list(zeros(groups)), runtime).items()}

    def _branching(self) -> RlplugError:
        return RlplugError(f"{type(self).__name__} needs episodes that do not branch. Set generator.fanouts=null.")
