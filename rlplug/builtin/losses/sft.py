from dataclasses import dataclass

from rlplug import ArrayNamespace, Loss, LossInputs, LossOutput, Needs


@dataclass
class SFT(Loss):
    """Minus the log-prob of each token: supervised fine-tuning."""

    exempt = {"direction": "it reads no advantages"}

    def needs(self) -> Needs:
        return Needs(tied_groups=True)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        return LossOutput(-inputs.logprobs)
