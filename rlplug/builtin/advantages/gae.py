"""`advantage=gae`. The base class `Penalised` adds the option `kl`, a KL penalty on each token's reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rlplug import AdamW, Array, ArrayNamespace, Floats, Group, Needs, Runtime, Turn, option
from rlplug.builtin.advantages.moments import whitened
from rlplug.builtin.advantages.penalties import (
    Penalised,
    penalised_token_rewards,
    scored_turns,
    with_zeros_for_unscored,
)
from rlplug.toolkit import clipped_value_loss, fit_critic, generalised_advantages, minibatches


@dataclass
class GAE(Penalised):
    """Generalised advantage estimation over tokens, with a trained critic (Schulman et al. 2015, arXiv:1506.02438).

    The critic is a second copy of the model, with a scalar head that starts at zero, and an adapter if the policy has
    one. It trains after the advantages are computed, with its own AdamW, on PPO's clipped value loss.
    """

    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("baseline", "ties"), "its baseline is a critic")

    gamma: float = option(1.0, at_least=0, at_most=1)
    """The discount for each token."""
    lam: float = option(1.0, at_least=0, at_most=1)
    """GAE's lambda."""
    whiten: bool = True
    """Whether the advantages are standardised over the batch's tokens."""
    bootstrap: bool = False
    """Whether a truncated episode bootstraps from the critic's value of its last state. If not, it ends there."""
    critic: AdamW = field(default_factory=lambda: AdamW(lr=5e-5))
    """The settings of the critic's optimiser."""
    critic_epochs: int = option(8, at_least=1)
    """The critic's passes over each step's turns, after advantages are computed."""
    critic_minibatches: int = option(1, at_least=1)
    """The critic's updates in each pass."""
    value_clip: float | None = option(0.5, above=0)
    """PPO's clip on how far a value may move from the one that the advantages were computed with."""

    def needs(self) -> Needs:
        return replace(super().needs(), critics=1)  # So that the run reserves memory for one critic.

    def setup(self, runtime: Runtime) -> None:
        self._critic = runtime.critic(self.config_key, self.critic)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        penalties = self.penalties(groups, runtime)
        turns = [turn for group in groups for turn in scored_turns(group)]
        values = self._critic.predict(turns)
        rewards = {turn: penalised_token_rewards(turn, penalties[turn]) for turn in turns}
        previous: dict[Turn, Turn | None] = {}
        for group in groups:
            previous |= group.previous()
        final_values = {}
        if self.bootstrap:
            has_next_turn = {previous[turn] for turn in turns}
            cut_off = [turn for turn in turns if turn.truncated and turn not in has_next_turn]
            final_values = self._critic.predict_after(cut_off)
        advantages = generalised_advantages(rewards, values, self.gamma, self.lam, final_values, previous)

        targets = {turn: advantages[turn] + values[turn] for turn in turns}
        self._train_critic(values, targets, runtime)
        if self.whiten:
            advantages = whitened(advantages, ddof=0, floor=1e-8)
        return with_zeros_for_unscored(advantages, groups)

    def value_loss(self, values: Array, constants: Mapping[str, Array], xp: ArrayNamespace) -> Array:
        """Each token's loss for the critic. `constants` has the "old" values and "targets" of `_train_critic`."""
        return clipped_value_loss(values, constants["old"], constants["targets"], self.value_clip, xp)

    def _train_critic(self, old: Mapping[Turn, Floats], targets: Mapping[Turn, Floats], runtime: Runtime) -> None:
        batches = []
        for epoch in range(self.critic_epochs):
            rng = runtime.rng(self.config_key, "critic", epoch)
            batches += minibatches(list(targets), self.critic_minibatches, rng)
        fit_critic(self._critic, batches, self.value_loss, runtime, old=old, targets=targets)
