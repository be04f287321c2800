from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import Advantage, Floats, Group, Runtime, Turn, component, option
from rlplug_maxent.answers import extracted
from rlplug_maxent.distributions import entropy, episode_scores, softmax
from rlplug_maxent.diversity import answering_turn


@dataclass
class Seed(Advantage):
    """SEED-GRPO: any estimator's advantages, shrunk in groups whose answers disagree."""

    base: Advantage = field(default_factory=lambda: component("advantage", "grpo"))
    alpha: float = option(0.0417, at_least=0)
    normalize_alpha: bool = True
    """Divides it by the log of the group's size, which is the largest entropy."""
    length_normalize: bool = True

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        advantages = self.base.estimate(groups, runtime)
        scaled: dict[Turn, float | Floats] = {}
        for group in groups:
            episodes = group.episodes()
            answers = [extracted(answering_turn(episode).text) for episode in episodes]
            uncertainty = self._semantic_entropy(episodes, answers)
            largest = np.log(len(episodes)) if self.normalize_alpha and len(episodes) > 1 else 1.0
            scale = 1 / (1 + self.alpha / largest * uncertainty)
            scaled |= {turn: advantages[turn] * scale for turn in group.turns}
            runtime.log("seed/entropy", uncertainty)
            runtime.log("seed/scale", scale)
            runtime.log("seed/answerless", answers.count(None) / len(answers))
        return scaled

    def _semantic_entropy(self, episodes: list[list[Turn]], answers: list[str | None]) -> float:
        """Of the sampler's probability over answers. An episode without one is a cluster of its own."""
        logprobs = {turn: turn.sampler_logprobs for episode in episodes for turn in episode}
        shares = softmax(episode_scores(episodes, logprobs, self.length_normalize))
        clusters: dict[str | int, float] = defaultdict(float)
        for place, (answer, share) in enumerate(zip(answers, shares, strict=True)):
            clusters[answer or place] += share
        return entropy(np.array(list(clusters.values())))
