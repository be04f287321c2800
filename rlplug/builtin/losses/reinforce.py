from dataclasses import dataclass

from rlplug import ArrayNamespace, Loss, LossInputs, LossOutput


@dataclass
class PolicyGradient(Loss):
    """Minus the advantage times the log-prob (Williams 1992). It has no ratio, so take one update per step."""

    vanishes = True  # The loss is 0 where the advantages are 0, so such turns skip the forward pass.

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        return LossOutput(-inputs.advantages * inputs.logprobs)
