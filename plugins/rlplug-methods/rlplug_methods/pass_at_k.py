from dataclasses import dataclass

import numpy as np

from rlplug import Advantage, Floats, Needs, option


@dataclass
class PassAtK(Advantage):
    """Only a group's best episode has an advantage: its lead over the second (Tang et al. 2025, arXiv:2503.19595)."""

    scale: bool = True
    """Divides by the group's unbiased deviation."""
    eps: float = option(1e-6, above=0)

    def needs(self) -> Needs:
        return Needs(group_size=2)

    def compare(self, returns: Floats) -> Floats:
        advantages = np.zeros_like(returns)
        if len(returns) > 1:
            second, best = np.sort(returns)[-2:]
            advantages[returns.argmax()] = (best - second) / (returns.std(ddof=1) + self.eps if self.scale else 1)
        return advantages
