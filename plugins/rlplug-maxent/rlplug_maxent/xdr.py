from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import Aggregation, ArrayNamespace, Group, LossInputs, LossOutput, Prepared, Runtime, Turn, option
from rlplug_maxent.clipping import OnClipped
from rlplug_maxent.distributions import entropy, softmax


@dataclass
class XDr(OnClipped):
    """xDr.GRPO: the clipped term, with a group's weight moved to the turns of most advantage times length."""

    vanishes = True

    aggregation: Aggregation = "constant"
    tau: float = option(0.05, at_least=0)
    """At 0 the best turns share all the weight. At inf this is Dr. GRPO."""

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        """It reads nothing that an update changes, so the weights hold for a whole rollout."""
        weights: dict[Turn, float] = {}
        for group in groups:
            turns = [turn for turn in group.turns if turn.weight]
            utilities = np.array([np.asarray(turn.advantages).sum() for turn in turns])
            utilities /= runtime.config.generator.max_new_tokens
            best = np.isclose(utilities, utilities.max(), rtol=1e-9, atol=0)
            shares = softmax(utilities / self.tau) if self.tau else best / best.sum()
            weights |= dict(zip(turns, len(turns) * shares, strict=True))
            runtime.log("xdr/weight_entropy", entropy(shares))
        return Prepared({"xdr": weights})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        clipped = super().compute(inputs, xp)
        return LossOutput(clipped.terms * inputs.constants["xdr"], clipped.metrics)
