"""`advantage=mappo`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rlplug import Array, ArrayNamespace, Floats, Group, Needs, Runtime, Turn, option
from rlplug.toolkit import clipped_value_loss, generalised_advantages
from rlplug_multiagent.comparing import IndependentEpisodes, group_by, mean, standardised, task_returns, zero_advantages
from rlplug_multiagent.critic import CriticOptions, TextCritic
from rlplug_multiagent.prompts import transcript


@dataclass
class MAPPO(IndependentEpisodes, CriticOptions):
    """MAPPO: GAE with each turn as one time step, and one critic for all roles (as in arXiv:2603.06859).

    The task's reward comes with an episode's last turn. The critic reads the state before a turn.
    """

    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("baseline", "ties"), "its baseline is a critic")

    gamma: float = option(1.0, at_least=0, at_most=1)
    lam: float = option(1.0, at_least=0, at_most=1)
    normalize: Literal["batch", "group", "episode", "group_role", "episode_role", "none"] = "batch"
    """The turns over which advantages are standardised.

    `episode_role` leaves only zeros, since a role speaks once in an episode.
    """
    divide_by_length: bool = True
    """Divides each turn's advantage by its number of tokens."""
    value_clip: float | None = option(0.5, above=0)

    def needs(self) -> Needs:
        return replace(super().needs(), critics=1)

    def setup(self, runtime: Runtime) -> None:
        self._critic = TextCritic(self.config_key, self, runtime)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        penalties = self.penalties(groups, runtime)
        texts: dict[Turn, str] = {}
        rewards: dict[Turn, Floats] = {}  # GAE takes an array for each turn. Here each has one time step.
        for group in groups:
            for leaf, task_return in task_returns(group).items():
                episode = leaf.path()
                for turn in episode:
                    texts[turn] = state_text(turn, len(episode))
                    reward = runtime.config.shaping.shaped(task_return if turn is leaf else 0.0, turn)
                    rewards[turn] = np.array([reward - penalties[turn]])

        states = self._critic.states([(turn.task, text) for turn, text in texts.items()])
        old_values = self._critic.predict(states)
        values = {turn: np.array([value]) for turn, value in zip(texts, old_values, strict=True)}
        estimates = generalised_advantages(rewards, values, self.gamma, self.lam)
        advantages = {turn: float(estimates[turn][0]) for turn in texts}
        targets = old_values + np.array(list(advantages.values()))
        self._critic.fit(states, self.value_loss, old=old_values, targets=targets)

        advantages = self._normalised(advantages, groups)
        if self.divide_by_length:
            advantages = {turn: advantage / len(turn.ids) for turn, advantage in advantages.items()}
        return zero_advantages(groups) | advantages

    def value_loss(self, values: Array, constants: Mapping[str, Array], xp: ArrayNamespace) -> Array:
        return clipped_value_loss(values, constants["old"], constants["targets"], self.value_clip, xp)

    def _normalised(self, advantages: dict[Turn, float], groups: Sequence[Group]) -> dict[Turn, float]:
        if self.normalize == "none" or not advantages:
            return advantages
        if self.normalize == "batch":
            values = np.array(list(advantages.values()))
            return dict(zip(advantages, (values - mean(values)) / max(values.std(), 1e-8), strict=True))

        group_of = {turn: group for group in groups for turn in group.turns}

        def scope(turn: Turn) -> Hashable:
            first_turn = turn.path()[0]
            scopes: dict[str, Hashable] = {
                "group": group_of[turn],
                "group_role": (group_of[turn], turn.role),
                "episode": first_turn,
                "episode_role": (first_turn, turn.role),
            }
            return scopes[self.normalize]

        normalised: dict[Turn, float] = {}
        for turns in group_by(advantages, scope):
            values = np.array([advantages[turn] for turn in turns])
            normalised |= dict(zip(turns, standardised(values), strict=True))
        return normalised


def state_text(turn: Turn, roles: int) -> str:
    """What the critic reads: all that is known before the turn. Without its output, the baseline is unbiased."""
    earlier = turn.path()[:-1]
    return f"{transcript(turn.task, earlier)}\n\nStep {len(earlier) + 1} of {roles}. Next role: {turn.role}"
