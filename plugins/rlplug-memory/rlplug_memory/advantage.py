"""`advantage=memory_critic`, after Reactive AI's RxNN."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Advantage, Array, ArrayNamespace, Config, Group, RlplugError, Runtime, Turn
from rlplug.toolkit import fit_critic, minibatches


@dataclass
class MemoryCritic(Advantage):
    """A turn's own reward minus a critic's estimate of it, standardised among the step's turns of the same depth.

    There is no discounting: an answer gets no credit for what its write to memory does for later turns.

    The critic is an encoder with a mean and a linear head, over the previous interaction and the query. It fits after
    the advantages are computed, so that it cannot explain away the rewards that it is a baseline for.
    """

    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("baseline", "ties"), "its baseline is a critic, and it compares turns across groups")

    critic: AdamW = field(default_factory=lambda: AdamW(lr=1e-4, weight_decay=0.01))
    """The settings of the critic's optimiser."""

    def check(self, config: Config) -> None:
        if config.trainer.prompts_per_step * config.generator.group_size < 2:
            raise RlplugError("advantage=memory_critic compares a step's episodes. Raise trainer.prompts_per_step.")

    def setup(self, runtime: Runtime) -> None:
        self._critic = runtime.critic(self.config_key, self.critic)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        advantages = {turn: 0.0 for group in groups for turn in group.turns}
        rewards = {turn: turn.reward for turn in advantages if turn.reward is not None}
        values = self._critic.predict(list(rewards))
        by_depth = defaultdict(list)
        for turn in rewards:
            by_depth[len(turn.path())].append(turn)
        for turns in by_depth.values():
            if len(turns) > 1:  # A single turn has no standard deviation.
                # The critic repeats one value for all of a turn's tokens, so the first stands for the turn.
                residuals = np.array([rewards[turn] - float(values[turn][0]) for turn in turns])
                standardised = (residuals - residuals.mean()) / (residuals.std(ddof=1) + 1e-8)
                advantages.update(zip(turns, standardised, strict=True))
        self._fit(rewards, runtime)
        return advantages

    def _fit(self, rewards: Mapping[Turn, float], runtime: Runtime) -> None:
        """One epoch of squared error, in as many mini-batches as the policy's."""
        batches = minibatches(list(rewards), runtime.config.trainer.minibatches, runtime.rng(self.config_key))
        weights: dict[Turn, Array] = {}
        for turns in batches:
            # The core averages over tokens. These weights make that a mean over turns, each at its first token.
            mean_length = float(np.mean([len(turn.ids) for turn in turns]))
            for turn in turns:
                weights[turn] = np.zeros(len(turn.ids))
                weights[turn][0] = mean_length
        fit_critic(self._critic, batches, squared_error, runtime, rewards=rewards, weights=weights)


def squared_error(values: Array, constants: Mapping[str, Array], xp: ArrayNamespace) -> Array:
    return constants["weights"] * (values - constants["rewards"]) ** 2
