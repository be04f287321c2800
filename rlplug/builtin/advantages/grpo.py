from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlplug import Advantage, Group, Needs, Runtime, Turn, option
from rlplug.builtin.advantages.moments import centred, deviation


@dataclass
class GRPO(Advantage):
    """Each return minus its group's mean, over the unbiased deviation (Shao et al. 2024, arXiv:2402.03300)."""

    scale: Literal["group", "batch", "none"] = "group"
    eps: float = option(1e-4, above=0)

    def needs(self) -> Needs:
        return Needs(group_size=2)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        returns = [group.returns() for group in groups]
        advantages: dict[Turn, float] = {}
        batch = deviation(np.concatenate(returns))
        for group, values in zip(groups, returns, strict=True):
            divisor = {"group": deviation(values) + self.eps, "batch": batch + self.eps, "none": 1.0}[self.scale]
            advantages |= group.credit(centred(values) / divisor)
        return advantages


@dataclass
class DrGRPO(GRPO):
    """Each return minus its group's mean, unscaled (Liu et al. 2025, arXiv:2503.20783)."""

    scale: Literal["group", "batch", "none"] = "none"
