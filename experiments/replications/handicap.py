"""A method that is known to be worse."""

from collections.abc import Sequence
from dataclasses import dataclass

import rlplug


@dataclass
class Handicap(rlplug.Advantage):
    """GRPO's advantages, half of them with a sign that is drawn at random."""

    def estimate(self, groups: Sequence[rlplug.Group], runtime: rlplug.Runtime) -> rlplug.PerTurn:
        advantages, rng = rlplug.component("advantage", "grpo").estimate(groups, runtime), runtime.rng("handicap")
        return {turn: x * (rng.choice([-1, 1]) if rng.random() < 0.5 else 1) for turn, x in advantages.items()}
