from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import Config, Group, RlplugError, Runtime, Turn, option
from rlplug.builtin.selectors.filter import Filter
from rlplug.builtin.selectors.recent import Recent
from rlplug.toolkit import unknown


@dataclass
class Informative(Filter):
    """DAPO's dynamic sampling: drops tied groups, and samples more to fill the batch (arXiv:2503.14476).

    A group is tied if all its episodes have the same score, so that their advantages are 0.

    Nothing is dropped
    in SFT or DPO, or under a method that learns from tied groups, such as distillation.
    """

    score: str | None = None
    """A reward's name, or a key that a reward function returned. By default, the total reward before `shaping`."""
    min_variance: float = option(0.0, at_least=0)
    """A group is kept only if the variance of its episodes' scores is above this."""
    mean_above: float | None = option(None, at_most="mean_below")
    mean_below: float | None = None
    """A group is kept only if its mean score is strictly between `mean_above` and `mean_below`."""
    max_refills: int = option(3, at_least=0)
    """The most further rollouts in a step. After those, the step trains on the groups that it has."""

    def check(self, config: Config) -> None:
        for key, part in config.parts().items():
            if key.startswith(f"{self.config_key}.") and isinstance(part, Recent):
                raise RlplugError("Old groups would fill the batch. Use selector=recent selector.source=informative.")

    def select(self, runtime: Runtime) -> list[Group]:
        if runtime.config.needs().tied_groups:  # Some component learns from tied groups too, as distillation does.
            return self.source.select(runtime)
        wanted = runtime.config.trainer.prompts_per_step
        kept: list[Group] = []
        for _ in range(1 + self.max_refills):
            groups = self.source.select(runtime)
            self._check_score_exists(groups)
            informative = [group for group in groups if self._is_informative(group, runtime)]
            runtime.count("groups/uninformative", len(groups) - len(informative))
            for group in informative:
                if group not in kept:  # A source with a buffer may supply a group again.
                    kept.append(group)
            if len(kept) >= wanted:
                break
        return kept[:wanted]

    def _is_informative(self, group: Group, runtime: Runtime) -> bool:
        if not any(turn.sampled for turn in group.turns):  # A data set's preference pair has no scores.
            return True
        episodes = group.episodes()
        episode_scores = []
        for episode, episode_return in zip(episodes, group.returns(), strict=True):
            terms = []
            for turn in episode:
                terms += self._score_terms(turn, runtime)
            if terms and not np.isnan(episode_return):
                episode_scores.append(sum(terms))
        if not episode_scores:
            return False

        scores = np.array(episode_scores)
        # The 1e-6 keeps rounding from moving a mean that equals a bound inside it.
        if self.mean_above is not None and scores.mean() <= self.mean_above + 1e-6:
            return False
        if self.mean_below is not None and scores.mean() >= self.mean_below - 1e-6:
            return False
        if len(episodes) == 1:  # A group of one has no variance to judge.
            return True
        return bool((scores - scores[0]).var() > self.min_variance)  # The shift makes a tie's variance exactly 0.

    def _score_terms(self, turn: Turn, runtime: Runtime) -> list[float]:
        """The numbers that add up to the turn's score. Empty if it has none."""
        if self.score is None:
            rewards = runtime.rewards_of(turn.task)
            weights = {name: rewards[name].weight if name in rewards else 1.0 for name in turn.rewards}
            weights.pop("overlong", None)  # The length penalty from `shaping`.
        else:
            weights = {self.score: 1.0}
        scores = _scores_by_name(turn)
        terms = []
        for name, weight in weights.items():
            if scores.get(name) is not None:
                terms.append(weight * float(np.sum(scores[name])))
        return terms

    def _check_score_exists(self, groups: list[Group]) -> None:
        if self.score is None or not groups:
            return
        names: set[str] = set()
        for group in groups:
            for turn in group.turns:
                names.update(_scores_by_name(turn))
        if self.score not in names:
            raise unknown(f"score in {self.config_key}.score:", self.score, names)


def _scores_by_name(turn: Turn) -> dict[str, Any]:
    """All that `score` can name: the turn's notes and its rewards."""
    scores = dict(turn.info)
    for name, reward in turn.rewards.items():
        # An OpenRLHF reward function returns a separate score to filter by, which then replaces the reward.
        scores[name] = turn.info.get(f"{name}/score", reward)
    return scores
