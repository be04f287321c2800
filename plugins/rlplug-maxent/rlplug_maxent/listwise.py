"""The listwise loss couples a group's episodes, which a micro-batch may split.

So `prepare` finds the loss and its slope in each episode's score from a pass without gradients, and `compute` carries
that slope back one turn at a time. The weights are the same in both passes, so the gradient is exact.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import (
    Aggregation,
    ArrayNamespace,
    Config,
    Floats,
    Group,
    Loss,
    LossInputs,
    LossOutput,
    Needs,
    Prepared,
    RlplugError,
    Runtime,
    Turn,
    option,
)
from rlplug_maxent.controllers import BetaControl, TauControl, mean_kl
from rlplug_maxent.distributions import entropy, episode_scores, log_softmax, softmax

MAX_LOG_RATIO = 5.0


@dataclass(frozen=True)
class Ranking:
    """A group's episodes that are scored and not masked, with their targets."""

    episodes: list[list[Turn]]
    targets: Floats


@dataclass
class Listwise(Loss):
    """MaxEnt-GRPO: the cross-entropy from a group's reward-based targets to the softmax of its log-probs.

    It reads rewards, and no advantages.
    """

    aggregation: Aggregation = "sequence_mean"
    """Only of KL and entropy terms. The loss itself is a mean over groups."""
    tau: float = option(0.5, above=0)
    beta: float = option(0.0, at_least=0)
    """The weight of the reference's log-probs in the targets."""
    q_temperature: float = option(1.0, at_least=0)
    q_epsilon: float = option(1e-6, at_least=0)
    normalize_reference: bool = True
    normalize_policy: bool = False
    """Whether an episode's log-prob is a mean over its tokens, not a sum."""
    clip_coef: float = option(0.0, at_least=0)
    clip_low: float = option(0.2, at_least=0)
    clip_high: float = option(0.2, at_least=0)
    skip_ties: bool = False
    tau_control: TauControl = field(default_factory=TauControl)
    beta_control: BetaControl = field(default_factory=BetaControl)

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.beta > 0, group_size=2)

    def check(self, config: Config) -> None:
        if self.q_epsilon * config.generator.group_size >= 1:
            raise RlplugError(f"Set {self.config_key}.q_epsilon below 1 / generator.group_size.")
        if self.beta_control.rule == "multiplicative" and not self.beta:
            raise RlplugError(f"The multiplicative rule never moves beta from 0. Set {self.config_key}.beta above 0.")

    def setup(self, runtime: Runtime) -> None:
        self.tau_control.value, self.beta_control.value = self.tau, self.beta

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        kept = [turn for group in groups for turn in group.turns if turn.weight]
        rankings = [ranking for group in groups if (ranking := self._ranking(group))]
        ranked = {turn: None for ranking in rankings for episode in ranking.episodes for turn in episode}
        watches_kl = self.beta_control.rule != "none"
        logprobs = runtime.score(kept if watches_kl else list(ranked))["logprobs"]

        values, slopes = dict.fromkeys(kept, 0.0), dict.fromkeys(kept, 0.0)
        for ranking in rankings:
            for episode, value, slope in zip(ranking.episodes, *self._terms(ranking, logprobs), strict=True):
                tokens = sum(len(turn.ids) for turn in episode)
                for turn in episode:
                    values[turn] += value / tokens
                    slopes[turn] += slope / (tokens if self.normalize_policy else 1)

        self._kl = mean_kl(logprobs) if watches_kl else math.nan
        self._entropy = float(np.mean([entropy(ranking.targets) for ranking in rankings] or math.nan))
        measured = {"tau": self.tau_control.value, "beta": self.beta_control.value, "kl": self._kl}
        measured |= {"target_entropy": self._entropy, "skipped": 1 - len(rankings) / len(groups)}
        for name, value in measured.items():
            if not math.isnan(value):
                runtime.log(f"maxent/{name}", value)
        weights = {turn: 1 / len(rankings) if turn in ranked else 0.0 for turn in kept}
        return Prepared({"value": values, "slope": slopes}, weights)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        change = inputs.logprobs - xp.stop_gradient(inputs.logprobs)
        return LossOutput(inputs.constants["value"] + inputs.constants["slope"] * change)

    def after_update(self, metrics: Mapping[str, float]) -> None:
        self.tau_control.update(self._entropy)
        self.beta_control.update(self._kl)

    def reward_targets(self, returns: Floats) -> Floats:
        """q"""
        floor = min(self.q_epsilon, 1 / len(returns))  # A generator may give more episodes than its group size.
        return (1 - len(returns) * floor) * softmax(returns / max(self.q_temperature, 1e-8)) + floor

    def _ranking(self, group: Group) -> Ranking | None:
        episodes, returns = group.episodes(), group.returns()
        usable = ~np.isnan(returns) & [all(turn.weight for turn in episode) for episode in episodes]
        if not usable.any():
            return None
        q = self.reward_targets(returns[usable])
        if self.skip_ties and np.ptp(q) <= 1e-8:
            return None
        episodes = [episode for episode, use in zip(episodes, usable, strict=True) if use]
        logits = np.log(np.maximum(q, 1e-12))
        if beta := self.beta_control.value:
            reference = {turn: np.asarray(turn.ref_logprobs) for turn in group.turns}
            logits += beta * episode_scores(episodes, reference, self.normalize_reference)
        return Ranking(episodes, softmax(logits / self.tau_control.value))

    def _terms(self, ranking: Ranking, logprobs: Mapping[Turn, Floats]) -> tuple[Floats, Floats]:
        """Each episode's share of the group's loss, and that loss's derivative in its score."""
        episodes, w = ranking.episodes, ranking.targets
        scores = episode_scores(episodes, logprobs, self.normalize_policy)
        old = {t: logprobs[t] if t.old_logprobs is None else t.old_logprobs for path in episodes for t in path}
        gap, advantages = scores - episode_scores(episodes, old, self.normalize_policy), w - 1 / len(w)
        ratio = np.exp(np.clip(gap, -MAX_LOG_RATIO, MAX_LOG_RATIO))
        bounded = np.where(advantages < 0, np.maximum(ratio, 1 - self.clip_low), np.minimum(ratio, 1 + self.clip_high))
        clip_term = -self.clip_coef * bounded * advantages
        free = (bounded == ratio) & (np.abs(gap) <= MAX_LOG_RATIO)
        return clip_term - w * log_softmax(scores), softmax(scores) - w + clip_term * free
