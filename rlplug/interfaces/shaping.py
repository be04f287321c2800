"""Changes to a turn's total reward that apply in training alone, so that evaluation stays comparable."""

from dataclasses import dataclass

from rlplug.interfaces.bounds import option
from rlplug.interfaces.types import Turn

OVERLONG = "overlong"
"""The name under which the penalty appears among a turn's rewards."""


@dataclass(kw_only=True)
class Shaping:
    """The config's `shaping` section. `runtime.rollout` applies it to each turn after the rewards."""

    overlong_share: float = option(0.0, at_least=0, at_most=1)
    """DAPO's length penalty grows from 0 to `overlong_penalty` over this last fraction of `max_new_tokens`."""
    overlong_penalty: float = option(1.0, at_least=0, finite=True)
    """The penalty at `max_new_tokens`. It is logged as the reward `overlong`."""
    clip: float | None = option(None, above=0)
    """Clips the total reward to [-clip, clip]."""
    zero_truncated: bool = False
    """Gives truncated turns a total of 0. They still train, so under negative rewards this favours truncation."""

    def overlong(self, turn: Turn) -> float:
        """The turn's length penalty, which is 0 or negative."""
        if not self.overlong_share:
            return 0.0
        limit = turn.sampling.max_new_tokens
        # 0 where the last `overlong_share` of the limit begins, and 1 at the limit.
        excess = 1 - (limit - len(turn.ids)) / (limit * self.overlong_share)
        return 0.0 - self.overlong_penalty * min(max(excess, 0.0), 1.0)  # `0.0 - x` never gives -0.0.

    def shaped(self, total: float, turn: Turn) -> float:
        """Returns what the reward `total` would become for this turn. The turn is not changed."""
        if self.zero_truncated and turn.truncated:
            return 0.0
        total += self.overlong(turn)
        if self.clip is None:
            return total
        return min(max(total, -self.clip), self.clip)

    def apply(self, turn: Turn) -> None:
        """Shapes the turn's `reward`, and changes its `token_rewards` so that they still sum to it."""
        if turn.reward is None or turn.token_rewards is None:
            return
        turn.unshaped_reward = turn.reward
        penalty = self.overlong(turn)
        if self.overlong_share:
            turn.rewards[OVERLONG] = penalty
            turn.token_rewards[-1] += penalty
        unclipped = turn.reward + penalty
        turn.reward = self.shaped(turn.reward, turn)
        if self.zero_truncated and turn.truncated:
            turn.token_rewards[:] = 0
        elif turn.reward != unclipped:
            turn.token_rewards *= turn.reward / unclipped
