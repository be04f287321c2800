"""Changes to a turn's total reward that apply in training alone, so that evaluation stays comparable."""

from dataclasses import dataclass

from rlplug.interfaces.bounds import option
from rlplug.interfaces.types import Turn

OVERLONG = "overlong"
"""The name under which the penalty appears among a turn's rewards."""


@dataclass(kw_only=True)
class Shaping:
    overlong_share: float = option(0.0, at_least=0, at_most=1)
    """The last share of the token limit, over which DAPO's penalty grows from 0 to `overlong_penalty`."""
    overlong_penalty: float = option(1.0, at_least=0)
    clip: float | None = option(None, above=0)
    """Bounds the total's size."""
    zero_truncated: bool = False
    """Gives truncated turns a total of 0. They still train, so under negative rewards this favours truncation."""

    def overlong(self, turn: Turn) -> float:
        """The turn's penalty: 0 or less."""
        if not self.overlong_share:
            return 0.0
        limit = turn.sampling.max_new_tokens
        excess = 1 - (limit - len(turn.ids)) / (limit * self.overlong_share)
        return 0.0 - self.overlong_penalty * min(max(excess, 0.0), 1.0)

    def shaped(self, total: float, turn: Turn) -> float:
        """What `total` becomes as this turn's reward."""
        if self.zero_truncated and turn.truncated:
            return 0.0
        total += self.overlong(turn)
        return total if self.clip is None else min(max(total, -self.clip), self.clip)

    def apply(self, turn: Turn) -> None:
        if turn.reward is None or turn.token_rewards is None:
            return
        turn.unshaped_reward, penalty = turn.reward, self.overlong(turn)
        if self.overlong_share:
            turn.rewards[OVERLONG] = penalty
            turn.token_rewards[-1] += penalty
        penalised, turn.reward = turn.reward + penalty, self.shaped(turn.reward, turn)
        if self.zero_truncated and turn.truncated:
            turn.token_rewards[:] = 0
        elif turn.reward != penalised:
            turn.token_rewards *= turn.reward / penalised
