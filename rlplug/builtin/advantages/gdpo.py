from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import Advantage, Config, Floats, Group, Needs, Reward, RlplugError, Runtime, Turn, option
from rlplug.builtin.advantages.moments import centred, deviation


@dataclass
class GDPO(Advantage):
    """GRPO on each named reward apart, then their weighted sum standardised over the batch."""

    eps: float = option(1e-4, above=0)

    def needs(self) -> Needs:
        return Needs(group_size=2)

    def check(self, config: Config) -> None:
        if config.shaping.clip is not None or config.shaping.zero_truncated:
            raise RlplugError("gdpo never sees the total, which shaping.clip and zero_truncated change. Turn them off.")

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        sums = [self._summed(group, runtime.config.rewards_of(group.task)) for group in groups]
        batch = np.concatenate(sums)
        # Each group's sum is centred already. Centring again would only give tied groups a rounding error.
        divisor = deviation(batch) + self.eps
        return {
            t: a for group, values in zip(groups, sums, strict=True) for t, a in group.credit(values / divisor).items()
        }

    def _summed(self, group: Group, rewards: Mapping[str, Reward]) -> Floats:
        weights = {name: reward.weight for name, reward in rewards.items()}
        total = group.returns() * 0
        for name in dict.fromkeys(name for turn in group.turns for name in turn.rewards):
            values = group.returns(name)
            total += weights.get(name, 1.0) * np.nan_to_num(centred(values) / (deviation(values) + self.eps))
        return total
