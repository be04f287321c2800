from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import Advantage, Group, Needs, PerTurn, Runtime, component


@dataclass
class EntropyWeighted(Advantage):
    """Shifts any estimator's advantages towards the tokens whose entropy is above the batch's mean."""

    base: Advantage = field(default_factory=lambda: component("advantage", "grpo"))
    strength: float = 0.1

    def needs(self) -> Needs:
        return Needs(entropy=True)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> PerTurn:
        advantages = self.base.estimate(groups, runtime)
        entropies = {turn: np.asarray(turn.entropy, np.float64) for group in groups for turn in group.turns}
        mean = np.concatenate(list(entropies.values())).mean()
        if mean < 1e-7:
            return advantages
        return {
            turn: advantages[turn] * np.maximum(0, 1 + self.strength * (entropy / (mean + 1e-8) - 1))
            for turn, entropy in entropies.items()
        }
