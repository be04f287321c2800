"""`loss=entropy_regularized`, from the MaxEnt-GRPO project."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rlplug import (
    Aggregation,
    ArrayNamespace,
    Group,
    LossInputs,
    LossOutput,
    Needs,
    Prepared,
    RlplugError,
    Runtime,
    option,
)
from rlplug_maxent.clipping import ClippedLossVariant
from rlplug_maxent.controllers import mean_kl


@dataclass(kw_only=True)
class KLGate:
    """Scales the entropy bonus by how far the KL from the reference is from a threshold.

    With x = min(1 + gain * |KL - threshold| / threshold, 2), the factor is x under `raise_below`, 1 / x under
    `lower_above`, and 0 under `zero_above`.
    """

    threshold: float = option(0.04, above=0)
    gain: float = option(1.0, at_least=0, finite=True)
    raise_below: bool = False
    lower_above: bool = False
    zero_above: bool = False

    @property
    def is_enabled(self) -> bool:
        return self.raise_below or self.lower_above or self.zero_above

    def factor(self, kl: float) -> float:
        change = min(1 + self.gain * abs(kl - self.threshold) / self.threshold, 2)
        if kl < self.threshold and self.raise_below:
            return change
        if kl > self.threshold and self.zero_above:
            return 0.0
        if kl > self.threshold and self.lower_above:
            return 1 / change
        return 1.0


@dataclass
class EntropyRegularized(ClippedLossVariant):
    """PPO's clipped loss with an entropy bonus: minus alpha * mean token entropy / log(vocabulary size).

    `gate` makes alpha depend on the KL, at the cost of a reference model and one more forward pass. Let x = 1 + gain *
    |KL - threshold| / threshold, and at most 2. `raise_below` multiplies alpha by x below the threshold, `lower_above`
    divides it by x above, and `zero_above` removes the bonus there.
    """

    aggregation: Aggregation = "sequence_mean"
    alpha: float = option(0.005, at_least=0, finite=True)
    gate: KLGate = field(default_factory=KLGate)

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.gate.is_enabled)

    def setup(self, runtime: Runtime) -> None:
        size = runtime.policy(runtime.config.generator.policies()[0]).network.vocabulary_size
        if size is None:
            raise RlplugError("This model has no vocabulary. Use loss=clipped with loss.entropy_coef.")
        self._max_entropy = math.log(size)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        # A turn of weight 0 is masked out of the loss.
        turns = [turn for group in groups for turn in group.turns if turn.weight]
        alpha = self.alpha
        if self.gate.is_enabled:
            # `runtime.score` is a forward pass without gradients.
            alpha *= self.gate.factor(mean_kl(runtime.score(turns)["logprobs"]))
        runtime.log("maxent/alpha", alpha)

        bonus = dict.fromkeys(turns, alpha / self._max_entropy)
        if self.aggregation == "constant":
            # The core will divide by max_new_tokens, but the bonus is to stay a mean over each completion's tokens.
            for turn in turns:
                bonus[turn] *= runtime.config.generator.max_new_tokens / len(turn.ids)
        return Prepared({"bonus": bonus})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        clipped = super().compute(inputs, xp)
        return LossOutput(clipped.terms, clipped.metrics, regularizer=-inputs.constants["bonus"] * inputs.entropy)
