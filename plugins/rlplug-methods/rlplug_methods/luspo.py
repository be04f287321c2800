from dataclasses import dataclass

from rlplug import Aggregation, ArrayNamespace, Loss, LossInputs, LossOutput, option
from rlplug_methods.clipping import pessimistic


@dataclass
class LUSPO(Loss):
    """GSPO's term times the completion's length, which takes away its bias towards short ones (arXiv:2602.05261)."""

    vanishes = True

    aggregation: Aggregation = "sequence_mean"
    clip_low: float = option(3e-4, at_least=0)
    clip_high: float = option(4e-4, at_least=0)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        fixed = xp.stop_gradient(inputs.logprobs)
        mean = xp.sum(fixed - inputs.old_logprobs, axis=1, keepdims=True) / inputs.lengths
        ratio = xp.exp(mean + (inputs.logprobs - fixed))
        bounded = pessimistic(ratio, inputs.advantages, 1 - self.clip_low, 1 + self.clip_high, xp)
        clipped = xp.where(bounded != ratio, 1.0, 0.0)
        return LossOutput(-inputs.advantages * bounded * inputs.lengths, {"clip_fraction": clipped})
