"""The KL penalty as reward shaping."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import KL, Advantage, Floats, Group, Needs, Runtime, Turn


@dataclass
class Penalised(Advantage):
    kl: KL = field(default_factory=lambda: KL(estimator="k1"))

    def needs(self) -> Needs:
        return Needs(old_logprobs=self.kl.coef > 0)

    def penalties(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, Floats]:
        return self.kl.penalties([turn for group in groups for turn in group.turns], runtime)


def scored_turns(group: Group) -> list[Turn]:
    """Those on an episode that has a reward, in the group's order."""
    scored = group.credit(np.ones(len(group.episodes())))
    return [turn for turn in group.turns if scored[turn]]
