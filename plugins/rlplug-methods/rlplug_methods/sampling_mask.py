"""`loss=sampling_mask`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from rlplug import (
    ArrayNamespace,
    Config,
    Floats,
    Group,
    LossInputs,
    LossOutput,
    Prepared,
    Query,
    RlplugError,
    Runtime,
    Turn,
)
from rlplug_methods.tokens import trained_turns
from rlplug_methods.wrapper import Wrapper


@dataclass(frozen=True)
class Support:
    """At each position of a completion, the tokens that top-k and top-p left for the sampler to draw from."""

    query: Query
    """Asks the model for the log-probs of [tokens, 1 + k] candidates: the sampled token, and then the top k."""
    kept: Floats
    """[tokens, 1 + k]: 1 for a candidate in the support, and otherwise 0."""
    log_mass: Floats
    """[tokens]: the log of the support's total probability under the weights that sampled."""


@dataclass
class SamplingMask(Wrapper):
    """Renormalises log-probs over the tokens that top-k and top-p kept (DeepSeek-V3.2, arXiv:2512.02556).

    The base loss gets log p - log(sum of p over those tokens). So the policy gradient is that of the distribution which
    was sampled.

    It needs `generator.top_k`, and one mini-batch.
    """

    def check(self, config: Config) -> None:
        super().check(config)
        if not config.generator.top_k:
            raise RlplugError("loss=sampling_mask holds at most generator.top_k tokens at each position. Set that.")
        if config.trainer.minibatches > 1 or config.trainer.asynchronous:
            raise RlplugError(
                "loss=sampling_mask needs the weights that sampled: use one mini-batch, and no overlap or max_lag."
            )

    def setup(self, runtime: Runtime) -> None:
        super().setup(runtime)
        self._supports: WeakKeyDictionary[Turn, Support] = WeakKeyDictionary()
        self._step = -1  # The step that `_supports` belongs to. -1 is none yet.

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        prepared = super().prepare(groups, runtime)
        turns = trained_turns(groups)
        self._find_supports(turns, runtime)
        constants = {
            **prepared.constants,
            "kept": {turn: self._supports[turn].kept for turn in turns},
            "log_mass": {turn: self._supports[turn].log_mass for turn in turns},
        }
        queries = {turn: self._supports[turn].query for turn in turns}
        return Prepared(constants, prepared.weights, queries)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        mass = xp.sum(inputs.constants["kept"] * xp.exp(inputs.outputs["candidate_logprobs"]), axis=-1)
        log_mass = xp.log(xp.where(inputs.mask > 0, mass, 1.0))  # Padding has no mass.
        old_log_mass = inputs.constants["log_mass"]
        renormalised = replace(
            inputs,
            logprobs=inputs.logprobs - log_mass,
            old_logprobs=inputs.old_logprobs - old_log_mass,
            sampler_logprobs=inputs.sampler_logprobs - old_log_mass,
        )
        return self.base.compute(renormalised, xp)

    def _find_supports(self, turns: Sequence[Turn], runtime: Runtime) -> None:
        """Finds the turns' supports before a step's first update, while the weights are still those that sampled.

        Later epochs of the step reuse them.
        """
        if self._step != runtime.step:  # No checkpoint holds supports, so each step starts without any.
            self._step = runtime.step
            self._supports.clear()
        new = [turn for turn in turns if turn not in self._supports]
        if any(turn.version != runtime.policy(turn.policy).version for turn in new):
            raise RlplugError("loss=sampling_mask needs the weights that sampled, so it cannot train on older groups.")

        top_k = runtime.config.generator.top_k
        vocabulary_size = runtime.policy(turns[0].policy).network.vocabulary_size
        if vocabulary_size:
            top_k = min(top_k, vocabulary_size)
        scores = runtime.score(new, queries=dict.fromkeys(new, Query(top_k=top_k)))
        for turn in new:
            self._supports[turn] = _support(
                turn, scores["logprobs"][turn], scores["top_ids"][turn], scores["top_logprobs"][turn]
            )


def _support(turn: Turn, logprobs: Floats, top_ids: Floats, top_logprobs: Floats) -> Support:
    """Applies top-p to the top k, which are [tokens, k] with the likeliest first."""
    probabilities = np.exp(top_logprobs)
    mass_before = (np.cumsum(probabilities, axis=1) - probabilities) / probabilities.sum(axis=1, keepdims=True)
    # The sampled token is kept in any case: the sampler rounds differently, and may have drawn the line elsewhere.
    sampled = np.array(turn.ids)[:, None]
    others_kept = (mass_before < turn.sampling.top_p) & (top_ids != sampled)

    candidates = np.concatenate([sampled, top_ids], axis=1).astype(np.int64)
    kept = np.concatenate([np.ones(sampled.shape), others_kept], axis=1)
    log_mass = np.log(np.exp(logprobs) + (probabilities * others_kept).sum(axis=1))
    return Support(Query(candidates=candidates), kept, log_mass)
