from dataclasses import dataclass
from typing import Literal

from rlplug import Array, ArrayNamespace, Loss, LossInputs, LossOutput, option

EPS = 1e-8


@dataclass
class DPPO(Loss):
    """A trust region on each token's probability, and not on its ratio (arXiv:2602.04879).

    So a rare token may still double, which a clip on the ratio forbids.
    """

    vanishes = True

    divergence: Literal["tv", "kl"] = "tv"
    delta_positive: float = option(0.2, at_least=0)
    delta_negative: float = option(0.2, at_least=0)
    max_ratio: float = option(3.0, above=0)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        fixed, advantages = xp.stop_gradient(inputs.logprobs), inputs.advantages
        now, old = xp.exp(fixed), xp.exp(inputs.old_logprobs)
        distance = xp.abs(now - old) if self.divergence == "tv" else _binary_kl(inputs.old_logprobs, fixed, xp)
        limit = xp.where(advantages > 0, self.delta_positive, self.delta_negative)
        outside = ((now - old) * advantages > 0) & (distance > limit)
        weight = xp.where(outside, 0.0, xp.minimum(xp.exp(fixed - inputs.old_logprobs), self.max_ratio))
        return LossOutput(-advantages * weight * inputs.logprobs, {"clip_fraction": xp.where(outside, 1.0, 0.0)})


def _binary_kl(old: Array, now: Array, xp: ArrayNamespace) -> Array:
    """From log-probs, between the chances of this token against all the others."""
    rest_old, rest_now = 1 - xp.exp(old), 1 - xp.exp(now)
    return xp.exp(old) * (old - now) + rest_old * xp.log((rest_old + EPS) / (rest_now + EPS))
