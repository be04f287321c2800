"""`loss=score_centering`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import (
    Array,
    ArrayNamespace,
    Config,
    Floats,
    Group,
    Loss,
    LossInputs,
    LossOutput,
    Needs,
    Prepared,
    Query,
    RlplugError,
    Runtime,
    Turn,
    option,
)
from rlplug_methods.tokens import trained_turns

TINY = float(np.finfo(np.float32).tiny)


@dataclass
class ScoreCentering(Loss):
    """-A (w log p - E_q[w log p]), where q is the sampler's distribution (arXiv:2609.20807).

    The weight w = p / q has no gradient, and is 0 outside [`low`, `high`]. The expectation takes the sampler's top k
    tokens, and treats the others as one class. Each class's term is then p log p, if its w is not 0.

    w replaces `loss.mismatch`. Top-k and top-p sampling are refused. It logs `masked` and `sampler_top_mass`.
    """

    vanishes = True
    suggests = {"loss": {"mismatch": {"mode": "none"}}}  # w is the correction for the sampler.

    top_k: int = option(8, at_least=1)
    low: float = option(0.5, at_least=0, below="high")
    high: float = option(5.0, above=0, finite=True)

    @property
    def corrects_mismatch(self) -> bool:
        return True

    def needs(self) -> Needs:
        return Needs(sampler_top_k=self.top_k)

    def check(self, config: Config) -> None:
        if config.loss.mismatch.mode != "none":
            raise RlplugError("loss=score_centering has its own weight for the sampler. Set loss.mismatch.mode=none.")
        if config.generator.top_k or config.generator.top_p < 1 or not config.generator.temperature:
            raise RlplugError(
                "loss=score_centering takes an expectation over the distribution that was sampled. "
                "Set generator.top_k=0, generator.top_p=1, and a temperature above 0."
            )

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        queries: dict[Turn, Query] = {}
        top_q: dict[Turn, Floats] = {}
        for turn in trained_turns(groups):
            if turn.sampler_top_ids is None or turn.sampler_top_logprobs is None:
                raise RlplugError("loss=score_centering needs the sampler's top k, so it cannot train on given turns.")
            queries[turn] = Query(candidates=turn.sampler_top_ids[:, : self.top_k])
            top_q[turn] = np.exp(turn.sampler_top_logprobs[:, : self.top_k])
        return Prepared({"top_q": top_q}, queries=queries)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        ratio = xp.stop_gradient(xp.exp(inputs.logprobs - inputs.sampler_logprobs))
        is_kept = self._is_within(ratio, 1.0)
        weight = xp.where(is_kept, ratio, 0.0)

        log_p = inputs.outputs["candidate_logprobs"]  # [turns, tokens, k]
        q = inputs.constants["top_q"]
        p = xp.where(q > 0, xp.stop_gradient(xp.exp(log_p)), 0.0)
        tail_p = xp.maximum(1 - xp.sum(p, axis=-1, keepdims=True), 0.0)
        tail_q = xp.maximum(1 - xp.sum(q, axis=-1, keepdims=True), TINY)
        # The gradient of p log p sums to 0 over all tokens, so the tail's is minus that of the top k.
        factors = xp.where(self._is_within(p, q), p, 0.0) - xp.where(self._is_within(tail_p, tail_q), p, 0.0)
        expectation = xp.sum(factors * log_p, axis=-1)

        terms = -inputs.advantages * (weight * inputs.logprobs - expectation)
        return LossOutput(terms, {"masked": xp.where(is_kept, 0.0, 1.0), "sampler_top_mass": xp.sum(q, axis=-1)})

    def _is_within(self, p: Array, q: Array | float) -> Array:
        return (p >= self.low * q) & (p <= self.high * q)
