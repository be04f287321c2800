from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlplug import (
    Array,
    ArrayNamespace,
    Config,
    Group,
    Loss,
    LossInputs,
    LossOutput,
    Needs,
    Prepared,
    RlplugError,
    Runtime,
    Turn,
    option,
)
from rlplug.builtin.advantages.grpo import GRPO
from rlplug.builtin.losses.unread_advantage import warn_of_unread_advantage

Episode = list[Turn]


@dataclass
class DPO(Loss):
    """Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290), averaged over pairs.

    A given pair has the chosen completion first. Of a sampled group, the best and the worst episode are the pair.
    """

    whole_groups = True

    beta: float = option(0.1, above=0)
    variant: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    """IPO (arXiv:2310.12036) takes each side's mean over its tokens, as TRL does. Robust is arXiv:2403.00409."""
    label_smoothing: float = option(0.0, at_least=0, below=0.5)
    """For `robust`, the share of pairs whose preference is taken to be flipped."""

    def needs(self) -> Needs:
        return Needs(ref_logprobs=True)

    def check(self, config: Config) -> None:
        if self.label_smoothing and self.variant != "robust":
            raise RlplugError(f"{self.config_key}.label_smoothing needs {self.config_key}.variant=robust.")
        if len(config.generator.policies()) > 1:
            raise RlplugError("loss=dpo compares the episodes of one policy. Choose a generator that has one.")
        if config.advantage != GRPO():  # A plain `loss=dpo` leaves the default in place, and means nothing by it.
            warn_of_unread_advantage(config, "dpo", "It ranks a group's episodes by their rewards alone.")

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        pairs = [pair for group in groups if (pair := _pair(group))]
        kept = [turn for group in groups for turn in group.turns if turn.weight]
        signs, weights = dict.fromkeys(kept, 0.0), dict.fromkeys(kept, 0.0)
        for pair in pairs:
            turns = dict.fromkeys([*pair[0], *pair[1]])
            weights |= dict.fromkeys(turns, 1 / (len(pairs) * _tokens(list(turns))))
            for episode, sign in zip(pair, (1, -1), strict=True):
                for turn in episode:
                    signs[turn] += sign / (_tokens(episode) if self.variant == "ipo" else 1)
        # Metrics are means over the tokens that pass, and this factor makes them means over pairs.
        passing = _tokens([turn for turn in kept if weights[turn] or self.kl.coef or self.entropy_coef])
        return Prepared({"sign": signs, "share": {turn: passing * weights[turn] for turn in kept}}, weights)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        rows = xp.sum(inputs.constants["sign"] * (inputs.logprobs - inputs.ref_logprobs), axis=1)
        lead, share = xp.sum(inputs.same_group * rows, axis=1, keepdims=True), inputs.constants["share"]
        is_ahead = lead > 1e-4  # While the policy equals its reference, only rounding sets the two apart.
        metrics = {"dpo/margin": share * self.beta * lead, "dpo/accuracy": xp.where(is_ahead, share, 0.0)}
        return LossOutput(self.of_pair(lead, xp), metrics)

    def of_pair(self, lead: Array, xp: ArrayNamespace) -> Array:
        """From the chosen side's log-ratio to the reference, minus the rejected side's."""
        if self.variant == "ipo":
            return (lead - 1 / (2 * self.beta)) ** 2
        flipped = self.label_smoothing
        right, wrong = xp.softplus(-self.beta * lead), xp.softplus(self.beta * lead)
        return ((1 - flipped) * right - flipped * wrong) / (1 - 2 * flipped)


def _pair(group: Group) -> tuple[Episode, Episode] | None:
    episodes = group.episodes()
    if any(turn.sampled for turn in group.turns):
        returns = group.returns()
    elif len(episodes) == 2:
        returns = np.array([1.0, 0.0])
    else:
        raise RlplugError(
            f"loss=dpo needs a pair, and task {group.task.id} gives {len(episodes)}. Set generator=pairs."
        )
    returns[[not all(turn.weight for turn in episode) for episode in episodes]] = np.nan
    if np.isnan(returns).all() or np.nanmax(returns) == np.nanmin(returns):
        return None
    return episodes[int(np.nanargmax(returns))], episodes[int(np.nanargmin(returns))]


def _tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.ids) for turn in turns)
