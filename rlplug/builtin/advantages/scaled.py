from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rlplug import Advantage, Floats, Group, Runtime, Turn, component, option
from rlplug.builtin.advantages.moments import deviation


@dataclass
class Scaled(Advantage):
    """Multiplies any estimator's advantages by a factor, and can divide them by the returns' standard deviation."""

    base: Advantage = field(default_factory=lambda: component("advantage", "dr_grpo"))
    factor: float = option(1.0, finite=True)
    """The multiplier."""
    scale: Literal["none", "group", "batch"] = "none"
    """The returns whose standard deviation is the divisor: the group's, or the whole batch's. "none" divides by 1."""
    eps: float = option(1e-4, above=0, finite=True)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        advantages = self.base.estimate(groups, runtime)
        batch_deviation = deviation(np.concatenate([group.returns() for group in groups]))
        scaled: dict[Turn, float | Floats] = {}
        for group in groups:
            factor = self.factor
            if self.scale != "none":
                spread = deviation(group.returns()) if self.scale == "group" else batch_deviation
                # Equal returns skip the division, since 1 / eps blows up what a critic or a KL penalty has added.
                if spread:
                    factor /= spread + self.eps
            scaled |= {turn: advantages[turn] * factor for turn in group.turns}
        return scaled
