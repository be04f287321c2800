from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rlplug import Advantage, Config, Floats, Group, RlplugError, Runtime, Turn, component
from rlplug.builtin.advantages.gdpo import GDPO
from rlplug.builtin.advantages.maxrl import MaxRL
from rlplug.builtin.advantages.penalties import Penalised, scored_turns


@dataclass
class KLShaped(Penalised):
    """Takes the KL penalty off each token's reward, as a reward named "kl", before any estimator sees it."""

    base: Advantage = field(default_factory=lambda: component("advantage", "grpo"))

    def check(self, config: Config) -> None:
        # gdpo would standardise the coefficient away, and maxrl takes no negative rewards.
        if any(isinstance(x, GDPO | MaxRL) and k.startswith(f"{self.config_key}.") for k, x in config.parts().items()):
            raise RlplugError("gdpo and maxrl cannot take a KL penalty in the reward. Use loss.kl.coef.")

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        penalties = self.penalties(groups, runtime)
        # Copies, since a buffer may bring the same turns again.
        copies: dict[Turn, Turn] = {}
        for group in groups:
            copies |= {turn: replace(turn) for turn in group.turns}
            for turn in group.turns:
                copies[turn].parent = turn.parent and copies[turn.parent]
            for turn in scored_turns(group):
                copy, penalty = copies[turn], penalties[turn]
                copy.rewards = turn.rewards | {"kl": -penalty}
                copy.reward = (turn.reward or 0.0) - float(penalty.sum())
                copy.token_rewards = -penalty if turn.token_rewards is None else turn.token_rewards - penalty
        shaped = [replace(group, turns=[copies[turn] for turn in group.turns]) for group in groups]
        advantages = self.base.estimate(shaped, runtime)
        return {turn: advantages[copy] for turn, copy in copies.items()}
