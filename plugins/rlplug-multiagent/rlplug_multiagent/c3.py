"""`advantage=c3`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlplug import Advantage, Array, ArrayNamespace, Config, Floats, Group, Needs, RlplugError, Runtime, Turn, option
from rlplug_multiagent.comparing import (
    centred,
    group_by,
    has_branches,
    standardised,
    subtree_rewards,
    task_returns,
    zero_advantages,
)
from rlplug_multiagent.critic import CriticOptions, TextCritic
from rlplug_multiagent.prompts import transcript
from rlplug_multiagent.tree import Tree


@dataclass
class C3(Advantage, CriticOptions):
    """C3: compares a turn with its siblings, which its role sampled in the very same context (arXiv:2603.06859).

    With R a turn's reward, Q a critic's estimate of it and b the baseline over the siblings, the credit is R - b(R) for
    `reward_only`, Q - b(Q) for `value_only`, and R - (1 - alpha) * b(R) - alpha * b(Q) for `value_assisted`.

    In a group that does not branch, a turn is compared with all turns of its role. That is the ablation without
    replay, in which later roles sample only once from each context.

    The critic reads the question and the outputs up to the turn's own. It learns each episode's return, clipped to [0,
    1], on every prefix of the episode. Unlike in the original, its output gets the same transform in scoring as in
    training. A fan-out of 1 is refused in a tree that branches, since that role would have no siblings.
    """

    free_text = ("critic_preamble",)  # `${...}` in this option is plain text, and is not interpolated.
    # The checks that `rlplug check` skips for this class, and why.
    exempt = {"ties": "a critic is part of its baseline"}

    variant: Literal["reward_only", "value_only", "value_assisted"] = "value_assisted"
    baseline: Literal["leave_one_out", "mean"] = "leave_one_out"
    alpha: float = option(1.0, at_least=0, at_most=1)
    """The critic's share in the baseline of value_assisted."""
    normalize: bool = True
    """Standardises the credit over the siblings.

    Without it, `reward_only` is an unbiased estimate of what a turn adds to the expected return.
    """
    critic_loss: Literal["bce", "mse"] = "bce"
    critic_preamble: str = ""
    """Text that the critic reads before the question."""
    offset: float = field(default=0.0, init=False)
    """The log-odds of success in the last batch. It is added to the critic's logits."""

    def needs(self) -> Needs:
        return Needs(group_size=2, critics=0 if self.variant == "reward_only" else 1)

    def check(self, config: Config) -> None:
        tree = config.generator
        if isinstance(tree, Tree) and tree.branches:
            for role, width in zip(tree.order, tree.widths, strict=True):
                if width == 1:
                    raise RlplugError(
                        f"With a fan-out of 1, {role.role} has no siblings, so c3 could give it no credit. "
                        "Set each of generator.fanouts to 2 or more."
                    )

    def setup(self, runtime: Runtime) -> None:
        self._critic = None if self.variant == "reward_only" else TextCritic(self.config_key, self, runtime)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        rewards: dict[Turn, float] = {}
        for group in groups:
            rewards |= subtree_rewards(group, runtime)
        q = rewards  # Without a critic, `credit` ignores Q.
        if self._critic and rewards:
            q = self._q_values(self._critic, list(rewards))
            self._fit_critic(self._critic, groups)  # Afterwards, so that Q has not seen these rewards.

        advantages = zero_advantages(groups)
        for group in groups:
            scored = [turn for turn in group.turns if turn in rewards]
            key = _role_and_parent if has_branches(group) else _role
            for siblings in group_by(scored, key):
                sibling_rewards = np.array([rewards[turn] for turn in siblings])
                sibling_q = np.array([q[turn] for turn in siblings])
                advantages |= dict(zip(siblings, self.credit(sibling_rewards, sibling_q), strict=True))
        return advantages

    def credit(self, rewards: Floats, q: Floats) -> Floats:
        """The advantages of one set of siblings."""
        if len(rewards) == 1:
            return np.zeros(1)
        leave_one_out = self.baseline == "leave_one_out"
        centred_rewards = centred(rewards, leave_one_out)
        centred_q = centred(q, leave_one_out)
        if self.variant == "reward_only":
            credit = centred_rewards
        elif self.variant == "value_only":
            credit = centred_q
        else:
            over_q_baseline = rewards - q + centred_q  # R - b(Q)
            credit = (1 - self.alpha) * centred_rewards + self.alpha * over_q_baseline
        return standardised(credit) if self.normalize else credit

    def critic_term(self, outputs: Array, constants: Mapping[str, Array], xp: ArrayNamespace) -> Array:
        """The critic's loss for each text: squared error, or binary cross-entropy with logits."""
        if self.critic_loss == "mse":
            return (outputs - constants["targets"]) ** 2
        return xp.softplus(outputs + self.offset) - constants["targets"] * (outputs + self.offset)

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self.offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offset = state["offset"]

    def _q_values(self, critic: TextCritic, turns: list[Turn]) -> dict[Turn, float]:
        """The critic's estimate of the return after each turn."""
        q = critic.predict(self._states(critic, turns))
        if self.critic_loss == "bce":
            q = np.exp(-np.logaddexp(0, -q - self.offset))  # A sigmoid that cannot overflow.
        return dict(zip(turns, q, strict=True))

    def _fit_critic(self, critic: TextCritic, groups: Sequence[Group]) -> None:
        """Trains it to give each episode's return, clipped to [0, 1], after every turn of that episode."""
        turns = []
        returns = []
        for group in groups:
            for leaf, value in task_returns(group).items():
                for turn in leaf.path():
                    turns.append(turn)
                    returns.append(value)
        targets = np.clip(returns, 0, 1)
        # Half a success and half a failure are added, so that the log-odds stay finite.
        success_rate = np.clip((targets.sum() + 0.5) / (len(targets) + 1), 1e-6, 1 - 1e-6)
        self.offset = float(np.log(success_rate / (1 - success_rate)))
        critic.fit(self._states(critic, turns), self.critic_term, targets=targets)

    def _states(self, critic: TextCritic, turns: Sequence[Turn]) -> list[Turn]:
        """What the critic reads for each turn: the question, and the outputs up to and including the turn's own."""
        preamble = f"{self.critic_preamble}\n\n" if self.critic_preamble else ""
        return critic.states([(turn.task, preamble + transcript(turn.task, turn.path())) for turn in turns])


def _role_and_parent(turn: Turn) -> tuple[str, Turn | None]:
    return turn.role, turn.parent


def _role(turn: Turn) -> str:
    return turn.role
