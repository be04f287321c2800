"""Entropy falls with the covariance of a token's log-prob and its advantage (Cui et al. 2025, arXiv:2505.22617).

Both losses restrain the few tokens at which that is highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import ArrayNamespace, Floats, Group, Loss, LossInputs, LossOutput, Prepared, Runtime, option
from rlplug_methods.clipping import pessimistic
from rlplug_methods.tokens import Tokens


@dataclass
class ClipCov(Loss):
    """The clipped term, without a random few of the tokens whose covariance is high."""

    vanishes = True

    share: float = option(2e-4, above=0, at_most=1)
    """Of an update's tokens, and at least one."""
    min_covariance: float = 1.0
    max_covariance: float = 5.0
    clip_low: float = option(0.2, at_least=0)
    clip_high: float = option(0.2, at_least=0)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        tokens = Tokens(groups)
        now = runtime.score(tokens.turns)["logprobs"]
        logprobs, advantages = (
            tokens.joined(now[x] for x in tokens.turns),
            tokens.joined(x.advantages for x in tokens.turns),
        )
        old = tokens.joined(now[x] if x.old_logprobs is None else x.old_logprobs for x in tokens.turns)
        ratio, spread = np.exp(logprobs - old), covariance(logprobs, advantages)
        clipped = ((advantages > 0) & (ratio > 1 + self.clip_high)) | ((advantages < 0) & (ratio < 1 - self.clip_low))
        eligible = np.flatnonzero((spread > self.min_covariance) & (spread < self.max_covariance) & ~clipped)
        rng, kept = runtime.rng("clip_cov", runtime.policy(tokens.turns[0].policy).version), np.ones(len(spread))
        kept[rng.permutation(eligible)[: max(int(self.share * len(spread)), 1)]] = 0
        return Prepared({"kept": tokens.by_turn(kept)})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        ratio, kept = xp.exp(inputs.logprobs - inputs.old_logprobs), inputs.constants["kept"]
        bounded = pessimistic(ratio, inputs.advantages, 1 - self.clip_low, 1 + self.clip_high, xp)
        metrics = {"clip_fraction": xp.where(bounded != ratio, 1.0, 0.0), "clip_cov/dropped": 1 - kept}
        return LossOutput(-inputs.advantages * bounded * kept, metrics)


@dataclass
class KLCov(Loss):
    """The unclipped term, and a penalty on the log-ratio of the tokens whose covariance is highest."""

    share: float = option(2e-4, above=0, at_most=1)
    """Of an update's tokens, and at least one."""
    coef: float = option(0.1, at_least=0)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        tokens = Tokens(groups)
        now = runtime.score(tokens.turns)["logprobs"]
        spread = covariance(
            tokens.joined(now[x] for x in tokens.turns), tokens.joined(x.advantages for x in tokens.turns)
        )
        chosen = np.zeros(len(spread))
        chosen[np.argsort(spread, kind="stable")[-max(int(self.share * len(spread)), 1) :]] = 1
        return Prepared({"chosen": tokens.by_turn(chosen)})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        log_ratio = inputs.logprobs - inputs.old_logprobs
        # Where old and new are one policy, the log-ratio is rounding, and its sign must not steer the gradient.
        penalty = xp.where(xp.abs(log_ratio) > 1e-5, self.coef * inputs.constants["chosen"] * xp.abs(log_ratio), 0.0)
        return LossOutput(-inputs.advantages * xp.exp(log_ratio) + penalty)


def covariance(logprobs: Floats, advantages: Floats) -> Floats:
    product: Floats = (advantages - advantages.mean()) * (logprobs - logprobs.mean())
    return product
