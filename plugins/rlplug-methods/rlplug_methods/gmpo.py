from dataclasses import dataclass

from rlplug import Aggregation, ArrayNamespace, Loss, LossInputs, LossOutput, option
from rlplug_methods.clipping import pessimistic


@dataclass
class GMPO(Loss):
    """The geometric mean of a completion's ratios, each clipped in log space (arXiv:2507.20673)."""

    vanishes = True

    aggregation: Aggregation = "sequence_mean"
    clip_low: float = option(0.4, at_least=0)
    clip_high: float = option(0.4, at_least=0)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        log_ratio = inputs.logprobs - inputs.old_logprobs
        bounded = pessimistic(log_ratio, inputs.advantages, -self.clip_low, self.clip_high, xp)
        fixed = xp.stop_gradient(bounded)
        # Each token carries its own share of the mean's gradient, which is right for one advantage a token too.
        ratio = xp.exp(xp.sum(fixed, axis=1, keepdims=True) / inputs.lengths + (bounded - fixed))
        return LossOutput(-inputs.advantages * ratio, {"clip_fraction": xp.where(fixed != log_ratio, 1.0, 0.0)})
