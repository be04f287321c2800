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
from rlplug_methods.tokens import Tokens
from rlplug_methods.wrapper import Wrapper


@dataclass(frozen=True)
class Support:
    """The tokens that sampling chose among. The first of each row is the one that it chose."""

    query: Query
    kept: Floats
    """1 or 0 for each of the query's candidates."""
    log_mass: Floats
    """What they had together when they were sampled."""


@dataclass
class SamplingMask(Wrapper):
    """Renormalises log-probs over the tokens that top-k and top-p kept (DeepSeek-V3.2, arXiv:2512.02556).

    The policy gradient is then that of the distribution which was sampled.
    """

    def check(self, config: Config) -> None:
        super().check(config)
        if not config.generator.top_k:
            raise RlplugError("loss=sampling_mask holds at most generator.top_k tokens at each place. Set that.")
        if config.trainer.minibatches > 1 or config.trainer.overlap:
            raise RlplugError("loss=sampling_mask needs the weights that sampled: use one mini-batch, and no overlap.")

    def setup(self, runtime: Runtime) -> None:
        super().setup(runtime)
        self._supports: WeakKeyDictionary[Turn, Support] = WeakKeyDictionary()
        self._step = -1

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        turns, prepared = Tokens(groups).turns, super().prepare(groups, runtime)
        if self._step != runtime.step:  # A checkpoint does not hold them.
            self._step, self._supports = runtime.step, WeakKeyDictionary()
        new = [turn for turn in turns if turn not in self._supports]
        if any(turn.version != runtime.policy(turn.policy).version for turn in new):
            raise RlplugError("loss=sampling_mask needs the weights that sampled, so it cannot train on older groups.")
        width = min(runtime.config.generator.top_k, runtime.policy(turns[0].policy).network.vocabulary_size or 2**31)
        scores = runtime.score(new, queries=dict.fromkeys(new, Query(top_k=width)))
        for turn in new:
            self._supports[turn] = _support(turn, *(scores[x][turn] for x in ("logprobs", "top_ids", "top_logprobs")))
        supports = {turn: self._supports[turn] for turn in turns}
        constants = {name: {turn: getattr(x, name) for turn, x in supports.items()} for name in ("kept", "log_mass")}
        return Prepared(
            {**prepared.constants, **constants}, prepared.weights, {t: x.query for t, x in supports.items()}
        )

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        mass = xp.sum(inputs.constants["kept"] * xp.exp(inputs.outputs["candidate_logprobs"]), axis=-1)
        then = inputs.constants["log_mass"]
        renormalised = replace(
            inputs,
            logprobs=inputs.logprobs - xp.log(xp.where(inputs.mask > 0, mass, 1.0)),
            old_logprobs=inputs.old_logprobs - then,
            sampler_logprobs=inputs.sampler_logprobs - then,
        )
        return self.base.compute(renormalised, xp)


def _support(turn: Turn, logprobs: Floats, top_ids: Floats, top_logprobs: Floats) -> Support:
    """Top-p applies after top-k. The sampled token is kept in any case, since the sampler rounds otherwise."""
    chances, own = np.exp(top_logprobs), np.array(turn.ids)[:, None]
    before = (np.cumsum(chances, axis=1) - chances) / chances.sum(axis=1, keepdims=True)
    others = (before < turn.sampling.top_p) & (top_ids != own)
    log_mass = np.log(np.exp(logprobs) + (chances * others).sum(axis=1))
    candidates = np.concatenate([own, top_ids], axis=1).astype(np.int64)
    return Support(Query(candidates=candidates), np.concatenate([np.ones(own.shape), others], axis=1), log_mass)
