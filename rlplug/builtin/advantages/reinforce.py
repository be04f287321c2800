from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rlplug import Advantage, Floats, Group, Needs, Runtime, Turn
from rlplug.builtin.advantages.moments import centred, whitened
from rlplug.builtin.advantages.penalties import Penalised, scored_turns


@dataclass
class Reinforce(Advantage):
    """The episode's return itself, with no baseline (Williams 1992)."""

    exempt = dict.fromkeys(("baseline", "ties"), "it has no baseline")

    def compare(self, returns: Floats) -> Floats:
        return returns


@dataclass
class ReinforcePlusPlus(Penalised):
    """The return minus the KL penalty still to come, whitened over the batch's tokens (Hu 2025, arXiv:2501.03262)."""

    exempt = dict.fromkeys(("baseline", "ties"), "its baseline is the batch's mean")

    baseline: Literal["none", "mean"] = "none"
    """Whether to subtract the group's mean return first."""

    def needs(self) -> Needs:
        return replace(super().needs(), group_size=1 if self.baseline == "none" else 2)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        penalties, rows = self.penalties(groups, runtime), {}
        for group in groups:
            returns = centred(group.returns()) if self.baseline == "mean" else group.returns()
            # An episode's whole penalty comes off, and what was paid before each token goes back on.
            credit = group.credit(returns - [sum(penalties[turn].sum() for turn in path) for path in group.episodes()])
            previous = group.previous()
            paid: dict[Turn | None, float] = {None: 0.0}
            for turn in scored_turns(group):
                rows[turn] = credit[turn] + paid[previous[turn]] + np.cumsum(penalties[turn]) - penalties[turn]
                paid[turn] = paid[previous[turn]] + penalties[turn].sum()
        return {**dict.fromkeys(penalties, 0.0), **whitened(rows, ddof=1, eps=1e-8)}
