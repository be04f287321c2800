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
        """What to subtract from each token's reward. Call it once a step, since it also adapts the coefficient."""
        turns = [turn for group in groups for turn in group.turns]
        if not self.kl.coef:
            return {turn: np.zeros(len(turn.ids)) for turn in turns}
        divergences = {turn: self.kl.divergence(turn.old_logprobs, turn.ref_logprobs, np) for turn in turns}
        beta, mean = self.kl.beta, float(np.concatenate(list(divergences.values())).mean())
        runtime.log("advantage/kl", mean)
        runtime.log("advantage/kl_coef", beta)
        self.kl.adapt(mean)
        return {turn: beta * divergence.astype(np.float64) for turn, divergence in divergences.items()}


def scored_turns(group: Group) -> list[Turn]:
    """Those on an episode that has a reward, in the group's order."""
    scored = group.credit(np.ones(len(group.episodes())))
    return [turn for turn in group.turns if scored[turn]]
