from collections.abc import Iterable, Sequence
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
from rlplug.builtin.losses.unread_advantage import refuse_unread_advantage


@dataclass
class DPO(Loss):
    """Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290), averaged over pairs.

    A data set's pair has the chosen completion first. In a sampled group, the best and the worst episode are the pair.
    """

    whole_groups = True  # `compute` relates a pair's turns, so no group is split across micro-batches.

    beta: float = option(0.1, above=0, finite=True)
    """The factor on the difference between the two sides' log-ratios to the reference."""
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
        if config.advantage != GRPO():  # GRPO is the default, which `loss=dpo` alone leaves in place.
            refuse_unread_advantage(config, "dpo", "It ranks a group's episodes by their rewards alone.")

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        """Gives each turn its sign in its pair's log-ratio, and weights that make the loss a mean over pairs."""
        pairs = []
        for group in groups:
            pair = _chosen_and_rejected(group)
            if pair is not None:
                pairs.append(pair)

        turns = [turn for group in groups for turn in group.turns if turn.weight]
        signs = dict.fromkeys(turns, 0.0)
        weights = dict.fromkeys(turns, 0.0)
        for chosen, rejected in pairs:
            # `compute` gives each token its whole pair's loss, so the weights of a pair's tokens sum to 1 / pairs.
            pair_turns = set(chosen) | set(rejected)  # The two episodes may share their first turns.
            weights |= dict.fromkeys(pair_turns, 1 / (len(pairs) * _count_tokens(pair_turns)))
            for episode, sign in ((chosen, 1), (rejected, -1)):
                divisor = _count_tokens(episode) if self.variant == "ipo" else 1
                for turn in episode:
                    signs[turn] += sign / divisor

        # The core logs metrics as means over the tokens of the forward pass. This factor makes them means over pairs.
        if self.kl.coef or self.entropy_coef:  # These terms bring the turns outside any pair into the pass too.
            forward_tokens = _count_tokens(turns)
        else:
            forward_tokens = _count_tokens(turn for turn in turns if weights[turn])
        metric_factors = {turn: forward_tokens * weights[turn] for turn in turns}
        return Prepared(constants={"sign": signs, "metric_factor": metric_factors}, weights=weights)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        # [turns]. `same_group`, [turns, turns], is 1 for two turns of one group, so the next line sums each group.
        signed_log_ratios = xp.sum(inputs.constants["sign"] * (inputs.logprobs - inputs.ref_logprobs), axis=1)
        # [turns, 1]: the chosen episode's log-ratio to the reference, minus the rejected one's, in each turn's group.
        difference = xp.sum(inputs.same_group * signed_log_ratios, axis=1, keepdims=True)
        is_ranked_right = difference > 1e-4  # While the policy equals its reference, the difference is only rounding.
        factor = inputs.constants["metric_factor"]
        metrics = {
            "dpo/margin": factor * self.beta * difference,
            "dpo/accuracy": xp.where(is_ranked_right, factor, 0.0),
        }
        return LossOutput(self._pair_loss(difference, xp), metrics)

    def _pair_loss(self, difference: Array, xp: ArrayNamespace) -> Array:
        if self.variant == "ipo":
            return (difference - 1 / (2 * self.beta)) ** 2
        as_labelled = xp.softplus(-self.beta * difference)  # -log sigmoid(beta * difference)
        if_flipped = xp.softplus(self.beta * difference)
        smoothing = self.label_smoothing
        return ((1 - smoothing) * as_labelled - smoothing * if_flipped) / (1 - 2 * smoothing)


def _chosen_and_rejected(group: Group) -> tuple[list[Turn], list[Turn]] | None:
    """The turns of the group's best episode and of its worst. None if the group expresses no preference."""
    episodes = group.episodes()
    if any(turn.sampled for turn in group.turns):
        returns = group.returns()
    elif len(episodes) == 2:
        returns = np.array([1.0, 0.0])  # The data set's pair: chosen, then rejected.
    else:
        raise RlplugError(
            f"loss=dpo needs a pair, and task {group.task.id} gives {len(episodes)}. Set generator=pairs."
        )
    for index, episode in enumerate(episodes):
        if any(turn.weight == 0 for turn in episode):  # A masked episode can be neither side of the pair.
            returns[index] = np.nan
    if np.isnan(returns).all() or np.nanmax(returns) == np.nanmin(returns):
        return None
    return episodes[int(np.nanargmax(returns))], episodes[int(np.nanargmin(returns))]


def _count_tokens(turns: Iterable[Turn]) -> int:
    return sum(len(turn.ids) for turn in turns)
