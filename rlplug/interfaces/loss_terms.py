"""Terms that combine with any loss or advantage: a KL penalty, and the correction for sampler mismatch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import Component
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Array, Floats, LossInputs, Needs, Turn


@dataclass(kw_only=True)
class KL(Component):
    """A penalty on the divergence from the reference policy. The estimators are John Schulman's.

    With a `target`, the coefficient adapts as in Ziegler et al. 2019 (arXiv:1909.08593).
    """

    coef: float = option(0.0, at_least=0, finite=True)
    """The KL coefficient, which TRL calls `beta`. At 0, no reference model is loaded."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d = log-prob - reference log-prob: k1 is d, k2 is d²/2, and k3 is exp(-d) - 1 + d."""
    target: float | None = option(None, above=0, finite=True)
    """The KL per token that the coefficient adapts to reach. By default the coefficient is constant."""
    horizon: float = option(10.0, at_least=1)
    """The coefficient changes by at most `max_error / horizon` of itself at a time."""
    max_error: float = option(0.2, above=0, below=1)
    """The relative error `KL / target - 1` is clipped to ±`max_error` before the coefficient adapts."""
    adapted: float = field(default=1.0, init=False)
    """The factor by which adaptation has changed `coef` so far."""

    @property
    def beta(self) -> float:
        """The current coefficient."""
        return self.coef * self.adapted

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.coef > 0)

    def check(self, config: object) -> None:
        if self.target is not None and self.coef == 0:
            raise RlplugError("kl.target adapts a coefficient that starts at kl.coef, so set kl.coef above 0.")

    def divergence(self, logprobs: Array, ref_logprobs: Array, xp: Any) -> Array:
        """The estimate of the KL divergence at each token. `xp` may also be NumPy."""
        log_ratio = logprobs - ref_logprobs
        if self.estimator == "k1":
            return log_ratio
        if self.estimator == "k2":
            return log_ratio * log_ratio / 2
        return xp.exp(-log_ratio) - 1 + log_ratio

    def penalties(self, turns: Sequence[Turn], runtime: Runtime) -> dict[Turn, Floats]:
        """For a KL penalty in the reward: the amount to subtract from each token's reward.

        The caller must ask for `Needs(old_logprobs=True)`. Call it once a step, since it also adapts the coefficient.
        """
        if not self.coef:
            return {turn: np.zeros(len(turn.ids)) for turn in turns}
        divergences = {turn: self.divergence(turn.old_logprobs, turn.ref_logprobs, np) for turn in turns}
        penalties = {turn: self.beta * divergence.astype(np.float64) for turn, divergence in divergences.items()}
        mean = float(np.concatenate(list(divergences.values())).mean())
        runtime.log("advantage/kl", mean)
        runtime.log("advantage/kl_coef", self.beta)
        self.adapt(mean)
        return penalties

    def adapt(self, measured: float) -> None:
        """Raises the coefficient if the `measured` KL is above `target`, and lowers it if it is below."""
        if self.target is not None and math.isfinite(measured):
            error = min(max(measured / self.target - 1, -self.max_error), self.max_error)
            self.adapted *= 1 + error / self.horizon

    def state_dict(self) -> dict[str, Any]:
        return {"adapted": self.adapted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.target is not None:  # A fork may have removed it, and then takes `coef` as it is.
            self.adapted = state["adapted"]


@dataclass(kw_only=True)
class KLTerm(KL):
    """`loss.kl`: the KL penalty as a term of the loss."""

    times_ratio: bool = False
    """Multiplies the term by the importance ratio, so that its gradient is that of KL(policy, reference)."""


@dataclass(kw_only=True)
class Mismatch:
    """`loss.mismatch`: truncated importance sampling between the sampler's log-probs and the trainer's."""

    mode: Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = "none"
    """A ratio for each token or for each turn. Outside `min` and `max` it is clipped (truncate) or set to 0 (mask)."""
    min: float = option(0.0, at_least=0, below="max")
    """The lower bound on the importance weight, exp(old log-prob - sampler's log-prob)."""
    max: float = option(3.0, above=0)
    """The upper bound on that weight."""

    def weights(self, inputs: LossInputs, xp: ArrayNamespace) -> Array:
        """The factor on each token's term: [turns, tokens], or [turns, 1] in the sequence modes."""
        log_ratio = inputs.old_logprobs - inputs.sampler_logprobs
        if self.mode in ("sequence_truncate", "sequence_mask"):
            log_ratio = xp.sum(log_ratio, axis=1, keepdims=True)
        ratio = xp.exp(log_ratio)
        if self.mode in ("token_truncate", "sequence_truncate"):
            return xp.clip(ratio, self.min, self.max)
        return xp.where((ratio >= self.min) & (ratio <= self.max), ratio, 0.0)
