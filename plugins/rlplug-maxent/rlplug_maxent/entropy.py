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
from rlplug_maxent.clipping import OnClipped
from rlplug_maxent.controllers import mean_kl


@dataclass(kw_only=True)
class KLGate:
    """A factor on the bonus, from how far KL is from a threshold."""

    threshold: float = option(0.04, above=0)
    gain: float = option(1.0, at_least=0)
    raise_below: bool = False
    lower_above: bool = False
    zero_above: bool = False

    @property
    def on(self) -> bool:
        return self.raise_below or self.lower_above or self.zero_above

    def factor(self, kl: float) -> float:
        change = min(1 + self.gain * abs(kl - self.threshold) / self.threshold, 2)
        if kl < self.threshold and self.raise_below:
            return change
        if kl > self.threshold and (self.lower_above or self.zero_above):
            return 0.0 if self.zero_above else 1 / change
        return 1.0


@dataclass
class EntropyRegularized(OnClipped):
    """The clipped term, minus alpha times the mean entropy over the log of the vocabulary's size."""

    aggregation: Aggregation = "sequence_mean"
    alpha: float = option(0.005, at_least=0)
    gate: KLGate = field(default_factory=KLGate)

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.gate.on)

    def setup(self, runtime: Runtime) -> None:
        size = runtime.policy(runtime.config.generator.policies()[0]).network.vocabulary_size
        if size is None:
            raise RlplugError("This model has no vocabulary. Use loss=clipped with loss.entropy_coef.")
        self._largest_entropy = math.log(size)

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        turns = [turn for group in groups for turn in group.turns if turn.weight]
        alpha = self.alpha * (self.gate.factor(mean_kl(runtime.score(turns)["logprobs"])) if self.gate.on else 1)
        runtime.log("maxent/alpha", alpha)
        # The bonus is a mean of the turns' means also where the clipped term has a constant divisor.
        limit, constant = runtime.config.generator.max_new_tokens, self.aggregation == "constant"
        bonus = alpha / self._largest_entropy
        return Prepared({"bonus": {turn: bonus * (limit / len(turn.ids) if constant else 1) for turn in turns}})

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        clipped = super().compute(inputs, xp)
        return LossOutput(clipped.terms, clipped.metrics, regularizer=-inputs.constants["bonus"] * inputs.entropy)
