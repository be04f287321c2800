from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rlplug import Advantage, Floats, Group, Runtime, Turn, component, option
from rlplug.builtin.advantages.moments import deviation


@dataclass
class Scaled(Advantage):
    """Any estimator's advantages times a factor, and over the deviation of returns in the group or the batch."""

    base: Advantage = field(default_factory=lambda: component("advantage", "dr_grpo"))
    factor: float = 1.0
    scale: Literal["none", "group", "batch"] = "none"
    eps: float = option(1e-4, above=0)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        advantages = self.base.estimate(groups, runtime)
        scaled: dict[Turn, float | Floats] = {}
        batch = deviation(np.concatenate([group.returns() for group in groups]))
        for group in groups:
            spread = {"none": 0.0, "group": deviation(group.returns()), "batch": batch}[self.scale]
            # Tied returns give no scale, and dividing by eps would blow up a critic's or a penalty's small part.
            factor = self.factor / (spread + self.eps if spread else 1.0)
            scaled |= {turn: advantages[turn] * factor for turn in group.turns}
        return scaled
