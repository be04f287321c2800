from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlplug import Advantage, Floats, Group, Needs, Runtime, Turn, option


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


def centred(returns: Floats) -> Floats:
    """Minus the mean of those that are scored. Equal returns give exact zeros, whatever the rounding of their mean."""
    scored = returns[~np.isnan(returns)]
    return returns - (scored[0] + (scored - scored[0]).mean()) if len(scored) else returns


def deviation(returns: Floats) -> float:
    """Unbiased, over those that are scored; 0 for fewer than two."""
    scored = returns[~np.isnan(returns)]
    return float(scored.std(ddof=1)) if len(scored) > 1 else 0.0
