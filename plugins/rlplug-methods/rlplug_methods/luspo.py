"""`loss=luspo`."""

from dataclasses import dataclass

from rlplug import Aggregation, ArrayNamespace, Loss, LossInputs, LossOutput, option
from rlplug_methods.clipping import ppo_clip


@dataclass
class LUSPO(Loss):
    """LUSPO: GSPO's loss times the completion's length, which removes its bias to short ones (arXiv:2602.05261).

    The loss is -n * min(s * A, clip(s) * A), where s = exp(mean(log r)) over the completion's n tokens.

    A KL term stays a mean within the turn, where TRL's is a sum.
    """

    vanishes = True  # Zero advantages give zero loss, so the core skips such turns.

    aggregation: Aggregation = "sequence_mean"
    clip_low: float = option(3e-4, at_least=0)
    clip_high: float = option(4e-4, at_least=0)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        detached = xp.stop_gradient(inputs.logprobs)
        mean_log_ratio = xp.sum(detached - inputs.old_logprobs, axis=1, keepdims=True) / inputs.lengths
        # `logprobs - detached` is 0, and gives each token its own gradient.
        ratio = xp.exp(mean_log_ratio + (inputs.logprobs - detached))
        clipped = ppo_clip(ratio, inputs.advantages, 1 - self.clip_low, 1 + self.clip_high, xp)
        metrics = {"clip_fraction": xp.where(clipped != ratio, 1.0, 0.0)}
        return LossOutput(-inputs.advantages * clipped * inputs.lengths, metrics)
