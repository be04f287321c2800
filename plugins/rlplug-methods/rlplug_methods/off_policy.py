from dataclasses import dataclass, replace

from rlplug import ArrayNamespace, LossInputs, LossOutput, option
from rlplug_methods.wrapper import Wrapper


@dataclass
class OffPolicyMask(Wrapper):
    """Drops the policy terms of a bad completion that the policy has left far behind (DeepSeek-V3.2, arXiv:2512.02556).

    The denominators keep it.
    """

    threshold: float = option(0.5, at_least=0)
    """On the mean of the sampler's log-probs minus the policy's."""

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        gaps = inputs.sampler_logprobs - xp.stop_gradient(inputs.logprobs)
        masked = (inputs.advantages < 0) & (xp.sum(gaps, axis=1, keepdims=True) / inputs.lengths > self.threshold)
        own = self.base.compute(replace(inputs, advantages=xp.where(masked, 0.0, inputs.advantages)), xp)
        return replace(own, metrics=own.metrics | {"off_policy/masked": xp.where(masked, 1.0, 0.0)})
