from dataclasses import dataclass

from rlplug import Aggregation, ArrayNamespace, Loss, LossInputs, LossOutput, option


@dataclass
class SAPO(Loss):
    """A sigmoid gate on the ratio in place of the clip (Gao et al. 2025, arXiv:2511.20347)."""

    vanishes = True  # The loss is 0 where the advantages are 0, so such turns skip the forward pass.

    aggregation: Aggregation = "sequence_mean"
    temperature_positive: float = option(1.0, above=0, finite=True)
    """The gate's steepness where the advantage is positive."""
    temperature_negative: float = option(1.05, above=0, finite=True)
    """The gate's steepness where the advantage is negative."""

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        ratio = xp.exp(inputs.logprobs - inputs.old_logprobs)
        temperature = xp.where(inputs.advantages > 0, self.temperature_positive, self.temperature_negative)
        gate = xp.sigmoid(temperature * (ratio - 1))
        # The gate's slope at ratio 1 is temperature / 4, so this factor gives the plain policy gradient there.
        return LossOutput(-inputs.advantages * 4 / temperature * gate)
