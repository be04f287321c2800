"""Changes to a turn's total reward that apply in training alone, so that evaluation stays comparable."""

from dataclasses import dataclass

import numpy as np

from rlplug.options import option
from rlplug.types import Turn


@dataclass(kw_only=True)
class Shaping:
    overlong_share: float = option(0.0, at_least=0, at_most=1)
    """The last share of the token limit, over which DAPO's penalty grows from 0 to `overlong_penalty`."""
    overlong_penalty: float = option(1.0, at_least=0)
    clip: float | None = option(None, above=0)
    """Bounds the total's size."""
    zero_truncated: bool = False
    """Gives truncated turns a total of 0. They still train, so under negative rewards this favours truncation."""

    def apply(self, turn: Turn) -> None:
        if turn.reward is None or turn.token_rewards is None:
            return
        if self.overlong_share:
            limit = turn.sampling.max_new_tokens
            excess = 1 - (limit - len(turn.ids)) / (limit * self.overlong_share)
            turn.rewards["overlong"] = penalty = 0.0 - self.overlong_penalty * min(max(excess, 0.0), 1.0)
            turn.token_rewards[-1] += penalty
            turn.reward += penalty
        if self.zero_truncated and turn.truncated:
            turn.reward, turn.token_rewards = 0.0, np.zeros(len(turn.ids))
        elif self.clip is not None and abs(turn.reward) > self.clip:
            turn.token_rewards *= self.clip / abs(turn.reward)
            turn.reward = float(np.copysign(self.clip, turn.reward))
