from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Advantage, Array, ArrayNamespace, Config, Group, RlplugError, Runtime, Turn
from rlplug.toolkit import fit_critic, minibatches


@dataclass
class MemoryCritic(Advantage):
    """A turn's own reward less a critic's estimate of it, standardised among the batch's turns of the same depth."""

    exempt = dict.fromkeys(("baseline", "ties"), "its baseline is a critic, and it compares turns across groups")

    critic: AdamW = field(default_factory=lambda: AdamW(lr=1e-4, weight_decay=0.01))

    def check(self, config: Config) -> None:
        if config.trainer.prompts_per_step * config.generator.group_size < 2:
            raise RlplugError("advantage=memory_critic compares a step's episodes. Raise trainer.prompts_per_step.")

    def setup(self, runtime: Runtime) -> None:
        self._critic = runtime.critic(self.config_key, self.critic)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        advantages = {turn: 0.0 for group in groups for turn in group.turns}
        rewards = {turn: turn.reward for turn in advantages if turn.reward is not None}
        values, depths = self._critic.predict(list(rewards)), defaultdict(list)
        for turn in rewards:
            depths[len(turn.path())].append(turn)
        for turns in depths.values():
            if len(turns) > 1:  # A lone turn has no deviation to divide by.
                surprise = np.array([rewards[turn] - float(values[turn][0]) for turn in turns])
                advantages.update(zip(turns, (surprise - surprise.mean()) / (surprise.std(ddof=1) + 1e-8), strict=True))
        self._fit(rewards, runtime)
        return advantages

    def _fit(self, rewards: Mapping[Turn, float], runtime: Runtime) -> None:
        """One pass, in as many updates as the policy takes in one."""
        batches = minibatches(list(rewards), runtime.config.trainer.minibatches, runtime.rng(self.config_key))
        weights: dict[Turn, Array] = {}
        for turns in batches:
            # The core averages over tokens. A turn has one value, at its first token, and counts once.
            scale = float(np.mean([len(turn.ids) for turn in turns]))
            weights |= {turn: scale * np.eye(1, len(turn.ids))[0] for turn in turns}
        fit_critic(self._critic, batches, squared_error, runtime, rewards=rewards, weights=weights)


def squared_error(values: Array, constants: Mapping[str, Array], xp: ArrayNamespace) -> Array:
    return constants["weights"] * (values - constants["rewards"]) ** 2
