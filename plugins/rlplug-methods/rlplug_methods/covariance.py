"""Clip-Cov and KL-Cov, which slow the collapse of entropy (Cui et al. 2025, arXiv:2505.22617).

Entropy falls with the covariance of log-probs and advantages. A token's part in it is cov = (A - mean A) * (log p -
mean log p), with means over the update. Both losses restrain the few tokens with the highest cov.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import ArrayNamespace, Floats, Group, Loss, LossInputs, LossOutput, Prepared, Runtime, option
from rlplug_methods.clipping import ppo_clip
from rlplug_methods.tokens import concatenate, split_by_turn, trained_turns


@dataclass
class ClipCov(Loss):
    """Clip-Cov: PPO's clipped loss, without a random few of the tokens whose covariance is high.

    A token's covariance is (A - mean A) * (log p - mean log p). Tokens are chosen once for a whole update, among the
    unclipped ones between `min_covariance` and `max_covariance`. verl chooses within each micro-batch.
    """

    vanishes = True  # Zero advantages give zero loss, so the core skips such turns.

    share: float = option(2e-4, above=0, at_most=1)
    """The fraction of an update's tokens to drop, and at least one."""
    min_covariance: float = option(1.0, at_most="max_covariance")
    max_covariance: float = 5.0
    clip_low: float = option(0.2, at_least=0)
    clip_high: float = option(0.2, at_least=0)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        turns = trained_turns(groups)
        current = runtime.score(turns)["logprobs"]  # A forward pass without gradients.
        # Before a step's only update there are no old log-probs, since they equal the current ones.
        old = {turn: current[turn] if turn.old_logprobs is None else turn.old_logprobs for turn in turns}
        logprobs = concatenate(turns, current)
        advantages = concatenate(turns, {turn: turn.advantages for turn in turns})

        ratio = np.exp(logprobs - concatenate(turns, old))
        clipped_above = (advantages > 0) & (ratio > 1 + self.clip_high)
        clipped_below = (advantages < 0) & (ratio < 1 - self.clip_low)
        cov = covariance(logprobs, advantages)
        in_range = (cov > self.min_covariance) & (cov < self.max_covariance)
        eligible = np.flatnonzero(in_range & ~clipped_above & ~clipped_below)

        count = max(int(self.share * len(cov)), 1)
        rng = runtime.rng("clip_cov", runtime.policy(turns[0].policy).version)
        kept = np.ones(len(cov))
        kept[rng.permutation(eligible)[:count]] = 0
        return Prepared({"kept": split_by_turn(turns, kept)})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        kept = inputs.constants["kept"]
        ratio = xp.exp(inputs.logprobs - inputs.old_logprobs)
        clipped = ppo_clip(ratio, inputs.advantages, 1 - self.clip_low, 1 + self.clip_high, xp)
        metrics = {"clip_fraction": xp.where(clipped != ratio, 1.0, 0.0), "clip_cov/dropped": 1 - kept}
        return LossOutput(-inputs.advantages * clipped * kept, metrics)


@dataclass
class KLCov(Loss):
    """KL-Cov: the loss -r * A, plus coef * |log r| on the tokens whose covariance is highest."""

    share: float = option(2e-4, above=0, at_most=1)
    """The fraction of an update's tokens to penalise, and at least one."""
    coef: float = option(0.1, at_least=0, finite=True)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        turns = trained_turns(groups)
        logprobs = concatenate(turns, runtime.score(turns)["logprobs"])
        advantages = concatenate(turns, {turn: turn.advantages for turn in turns})
        cov = covariance(logprobs, advantages)

        count = max(int(self.share * len(cov)), 1)
        chosen = np.zeros(len(cov))
        chosen[np.argsort(cov, kind="stable")[-count:]] = 1
        return Prepared({"chosen": split_by_turn(turns, chosen)})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        log_ratio = inputs.logprobs - inputs.old_logprobs
        # On-policy, the log-ratio is only rounding error, and its sign must not steer the gradient.
        penalty = xp.where(xp.abs(log_ratio) > 1e-5, self.coef * inputs.constants["chosen"] * xp.abs(log_ratio), 0.0)
        return LossOutput(-inputs.advantages * xp.exp(log_ratio) + penalty)


def covariance(logprobs: Floats, advantages: Floats) -> Floats:
    product: Floats = (advantages - advantages.mean()) * (logprobs - logprobs.mean())
    return product
