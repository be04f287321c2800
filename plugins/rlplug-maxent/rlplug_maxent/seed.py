"""`advantage=seed`, as the MaxEnt-GRPO project has it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import Advantage, Floats, Group, Runtime, Turn, component, option
from rlplug_maxent.answers import answering_turn, marked_answer
from rlplug_maxent.distributions import entropy, episode_scores, softmax


@dataclass
class Seed(Advantage):
    """SEED-GRPO: any estimator's advantages, shrunk in groups whose answers disagree.

    They are multiplied by 1 / (1 + alpha * H / log G), where H is the entropy over the answers of the G episodes.
    An answer's probability is not its frequency, but its episodes' share of softmax(the episodes' log-probs).

    Episodes are clustered by their boxed or tagged answer, and one without an answer is a cluster of its own. If
    `seed/answerless` is near 1, the completions mark no answers, and H is meaningless.
    """

    base: Advantage = field(default_factory=lambda: component("advantage", "grpo"))
    alpha: float = option(0.0417, at_least=0, finite=True)
    """The strength of the shrinking. With the defaults, advantages shrink by 4% at most."""
    normalize_alpha: bool = True
    """Divides alpha by log G, which is the largest entropy that a group can have."""
    length_normalize: bool = True
    """Whether an episode's log-prob is a mean over its tokens, not a sum."""

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        advantages = self.base.estimate(groups, runtime)
        scaled: dict[Turn, float | Floats] = {}
        for group in groups:
            episodes = group.episodes()
            answers = [marked_answer(answering_turn(episode).text) for episode in episodes]
            uncertainty = self._semantic_entropy(episodes, answers)
            max_entropy = np.log(len(episodes)) if self.normalize_alpha and len(episodes) > 1 else 1.0
            scale = 1 / (1 + self.alpha / max_entropy * uncertainty)
            scaled |= {turn: advantages[turn] * scale for turn in group.turns}
            runtime.log("seed/entropy", uncertainty)
            runtime.log("seed/scale", scale)
            runtime.log("seed/answerless", answers.count(None) / len(answers))
        return scaled

    def _semantic_entropy(self, episodes: list[list[Turn]], answers: list[str | None]) -> float:
        """The entropy over clusters of equal answers. An episode without an answer is a cluster of its own."""
        logprobs = {turn: turn.sampler_logprobs for episode in episodes for turn in episode}
        shares = softmax(episode_scores(episodes, logprobs, self.length_normalize))
        clusters: dict[str | int, float] = defaultdict(float)
        for index, (answer, share) in enumerate(zip(answers, shares, strict=True)):
            clusters[answer or index] += share  # The index is a key that no other episode has.
        return entropy(np.array(list(clusters.values())))
