from dataclasses import dataclass

from rlplug import ArrayNamespace, Loss, LossInputs, LossOutput, option


@dataclass
class CISPO(Loss):
    """The policy gradient times a capped, detached ratio, so no token drops out (MiniMax 2025, arXiv:2506.13585)."""

    vanishes = True  # The loss is 0 where the advantages are 0, so such turns skip the forward pass.

    max_ratio: float = option(5.0, above=0)
    """The cap on the importance ratio."""

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        ratio = xp.stop_gradient(xp.exp(inputs.logprobs - inputs.old_logprobs))
        terms = -xp.minimum(ratio, self.max_ratio) * inputs.advantages * inputs.logprobs
        return LossOutput(terms, {"clip_fraction": xp.where(ratio > self.max_ratio, 1.0, 0.0)})
