from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Array, Floats, Group, Namespace, Runtime, Turn, option
from rlplug.builtin.advantages.moments import whitened
from rlplug.builtin.advantages.penalties import Penalised, scored_turns


@dataclass
class GAE(Penalised):
    """Generalised advantage estimation over tokens, with a trained critic (Schulman et al. 2015, arXiv:1506.02438)."""

    gamma: float = option(1.0, at_least=0, at_most=1)
    lam: float = option(1.0, at_least=0, at_most=1)
    whiten: bool = True
    critic: AdamW = field(default_factory=lambda: AdamW(lr=5e-5))
    critic_epochs: int = option(8, at_least=1)
    """Updates of the critic on each step's whole batch, after advantages are computed."""
    value_clip: float | None = option(0.5, above=0)

    def setup(self, runtime: Runtime) -> None:
        self._critic = runtime.critic(self.config_key, self.critic)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        penalties = self.penalties(groups, runtime)
        turns = [turn for group in groups for turn in scored_turns(group)]
        values = self._critic.predict(turns)
        rewards = {t: -penalties[t] if t.token_rewards is None else t.token_rewards - penalties[t] for t in turns}
        advantages = generalised_advantages(rewards, values, self.gamma, self.lam)
        targets = {turn: advantages[turn] + values[turn] for turn in turns}
        for _ in range(self.critic_epochs if turns else 0):
            for name, value in self._critic.fit(turns, self.value_loss, old=values, targets=targets).items():
                runtime.log(f"critic/{name}", value)
        scaled = whitened(advantages, ddof=0, floor=1e-8) if self.whiten else advantages
        return {**dict.fromkeys(penalties, 0.0), **scaled}

    def value_loss(self, values: Array, constants: Mapping[str, Array], xp: Namespace) -> Array:
        old, targets = constants["old"], constants["targets"]
        near = values if self.value_clip is None else xp.clip(values, old - self.value_clip, old + self.value_clip)
        return 0.5 * xp.maximum((values - targets) ** 2, (near - targets) ** 2)


def generalised_advantages(
    rewards: Mapping[Turn, Floats], values: Mapping[Turn, Floats], gamma: float, lam: float
) -> dict[Turn, Floats]:
    """`rewards` lists parents first. An episode runs on through a turn's children, averaged, and ends at a leaf."""
    advantages: dict[Turn, Floats] = {}
    ahead: dict[Turn | None, list[float]] = defaultdict(list)
    for turn in reversed(list(rewards)):
        # What follows a token is worth the next value, plus lambda times the next advantage.
        row, following = np.zeros(len(turn.ids)), float(np.mean(ahead[turn] or 0.0))
        for t in reversed(range(len(row))):
            row[t] = rewards[turn][t] + gamma * following - values[turn][t]
            following = values[turn][t] + lam * row[t]
        advantages[turn] = row
        ahead[turn.parent].append(following)
    return advantages
