from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlplug import ArrayNamespace, Group, LossInputs, LossOutput, Prepared, Runtime, option
from rlplug_methods.tokens import Tokens
from rlplug_methods.wrapper import Wrapper


@dataclass
class HighEntropy(Wrapper):
    """Keeps the policy terms of the tokens with the highest entropy (Wang et al. 2025, arXiv:2506.01939).

    KL terms and denominators keep every token.
    """

    share: float = option(0.2, above=0, at_most=1)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        tokens, prepared = Tokens(groups), super().prepare(groups, runtime)
        scores = runtime.score(tokens.turns)["entropy"]
        entropy = tokens.joined(scores[turn] for turn in tokens.turns)
        # Equal states, such as a group's first, must not be parted by how they round in different micro-batches.
        kept = entropy >= np.quantile(entropy, 1 - self.share) - 1e-6
        return replace(prepared, constants=prepared.constants | {"high_entropy": tokens.by_turn(kept)})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        return self.base.compute(replace(inputs, advantages=inputs.advantages * inputs.constants["high_entropy"]), xp)
