from dataclasses import dataclass

from rlplug import Loss, LossInputs, LossOutput, Namespace


@dataclass
class PolicyGradient(Loss):
    """Minus the advantage times the log-prob (Williams 1992). With no ratio, it suits one update a rollout."""

    vanishes = True

    def compute(self, inputs: LossInputs, xp: Namespace) -> LossOutput:
        return LossOutput(-inputs.advantages * inputs.logprobs)
