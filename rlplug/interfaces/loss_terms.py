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

    coef: float = option(0.0, at_least=0)
    estimator: Literal["k1", "k2", "k3"] = "k3"
    target: float | None = option(None, above=0)
    horizon: float = option(10.0, at_least=1)
    """The coefficient changes by at most `max_error / horizon` of itself at a time."""
    max_error: float = option(0.2, above=0, below=1)
    adapted: float = field(default=1.0, init=False)

    @property
    def beta(self) -> float:
        """The coefficient now."""
        return self.coef * self.adapted

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.coef > 0)

    def check(self, config: object) -> None:
        if self.target is not None and self.coef == 0:
            raise RlplugError("kl.target adapts a coefficient that starts at kl.coef, so set kl.coef above 0.")

    def divergence(self, logprobs: Array, ref_logprobs: Array, xp: Any) -> Array:
        """Per token. `xp` may be NumPy."""
        gap = logprobs - ref_logprobs
        if self.estimator == "k1":
            return gap
        return gap * gap / 2 if self.estimator == "k2" else xp.exp(-gap) - 1 + gap

    def penalties(self, turns: Sequence[Turn], runtime: Runtime) -> dict[Turn, Floats]:
        """As reward shaping: what to take off each token's reward. It needs old log-probs.

        Call it once a step, since it also adapts the coefficient.
        """
        if not self.coef:
            return {turn: np.zeros(len(turn.ids)) for turn in turns}
        divergences = {turn: self.divergence(turn.old_logprobs, turn.ref_logprobs, np) for turn in turns}
        beta, mean = self.beta, float(np.concatenate(list(divergences.values())).mean())
        runtime.log("advantage/kl", mean)
        runtime.log("advantage/kl_coef", beta)
        self.adapt(mean)
        return {turn: beta * divergence.astype(np.float64) for turn, divergence in divergences.items()}

    def adapt(self, measured: float) -> None:
        if self.target is not None and math.isfinite(measured):
            error = min(max(measured / self.target - 1, -self.max_error), self.max_error)
            self.adapted *= 1 + error / self.horizon

    def state_dict(self) -> dict[str, Any]:
        return {"adapted": self.adapted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adapted = state["adapted"]


@dataclass(kw_only=True)
class KLTerm(KL):
    """The penalty as a term of the loss."""

    times_ratio: bool = False
    """Multiplies it by the policy ratio, which makes its gradient that of KL(policy, reference) at each token."""


@dataclass(kw_only=True)
class Mismatch:
    """Truncated importance sampling between the sampler's log-probs and the trainer's."""

    mode: Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = "none"
    min: float = option(0.0, at_least=0)
    max: float = option(3.0, above=0)

    def weights(self, inputs: LossInputs, xp: ArrayNamespace) -> Array:
        gap = inputs.old_logprobs - inputs.sampler_logprobs
        ratio = xp.exp(xp.sum(gap, axis=1, keepdims=True) if self.mode.startswith("sequence") else gap)
        if self.mode.endswith("truncate"):
            return xp.clip(ratio, self.min, self.max)
        return xp.where((ratio >= self.min) & (ratio <= self.max), ratio, 0.0)
