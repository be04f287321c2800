from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rlplug import Config, Group, Needs, RlplugError, Runtime, Turn
from rlplug_multiagent.comparing import (
    OnChains,
    centred,
    deviation,
    grouped,
    standardised,
    subtree_rewards,
    task_returns,
    zeros,
)


@dataclass
class MAGRPO(OnChains):
    """GRPO over whole episodes, whose roles share one advantage, or over each role's turns."""

    mode: Literal["joint_action", "per_role"] = "joint_action"
    baseline: Literal["mean", "leave_one_out"] = "mean"
    normalize: bool = True
    token_normalize: bool = False
    """Then standardises over all the step's tokens. Over a micro-batch's, their split would change the gradient."""

    def needs(self) -> Needs:
        return replace(super().needs(), group_size=2)

    def check(self, config: Config) -> None:
        super().check(config)
        if self.token_normalize and self.mode != "per_role":
            raise RlplugError(f"{self.config_key}.token_normalize needs {self.config_key}.mode=per_role.")

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        penalties, joint = self.penalties(groups, runtime), self.mode == "joint_action"
        advantages: dict[Turn, float] = {}
        for group in groups:
            rewards = subtree_rewards(group, runtime)
            for turns in grouped(task_returns(group) if joint else rewards, lambda turn: joint or turn.role):
                scores = np.array([rewards[turn] - penalties[turn] for turn in turns])
                values = centred(scores, self.baseline == "leave_one_out") / (
                    deviation(scores) if self.normalize else 1
                )
                for turn, value in zip(turns, values, strict=True):
                    advantages |= dict.fromkeys(turn.path() if joint else [turn], value)
        if self.token_normalize and advantages:
            lengths = np.array([len(turn.ids) for turn in advantages])
            tokens = standardised(np.repeat(list(advantages.values()), lengths))
            advantages = dict(zip(advantages, tokens[lengths.cumsum() - 1], strict=True))
        return zeros(groups) | advantages
