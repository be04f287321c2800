from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import Config, Group, RlplugError, Runtime, Turn, option
from rlplug.builtin.selectors.filter import Filter
from rlplug.builtin.selectors.recent import Recent
from rlplug.toolkit import unknown


@dataclass
class Informative(Filter):
    """Drops groups that score alike, and samples more to fill the batch (Yu et al. 2025, arXiv:2503.14476)."""

    score: str | None = None
    """A reward's name, or a key that a reward function returned. By default, the total before shaping."""
    min_variance: float = option(0.0, at_least=0)
    mean_above: float | None = None
    mean_below: float | None = None
    max_refills: int = option(3, at_least=0)

    def check(self, config: Config) -> None:
        if any(isinstance(x, Recent) and key.startswith(f"{self.config_key}.") for key, x in config.parts().items()):
            raise RlplugError("Old groups would fill the batch. Use selector=recent selector.source=informative.")

    def select(self, runtime: Runtime) -> list[Group]:
        if runtime.config.needs().tied_groups:
            return self.source.select(runtime)
        wanted = runtime.config.trainer.prompts_per_step
        kept: dict[Group, None] = {}
        for _ in range(1 + self.max_refills):
            groups = self.source.select(runtime)
            self._check_score_exists(groups)
            informative = [group for group in groups if self._informs(group, runtime)]
            runtime.count("groups/uninformative", len(groups) - len(informative))
            kept |= dict.fromkeys(informative)
            if len(kept) >= wanted:
                break
        return list(kept)[:wanted]

    def _informs(self, group: Group, runtime: Runtime) -> bool:
        if not any(turn.sampled for turn in group.turns):  # A given pair is ranked by the data, and has no scores.
            return True
        found = [[value for turn in episode for value in self._values(turn, runtime)] for episode in group.episodes()]
        scored = ~np.isnan(group.returns())
        scores = np.array([sum(values) for values, counts in zip(found, scored, strict=True) if values and counts])
        if not len(scores):
            return False
        high_enough = self.mean_above is None or scores.mean() > self.mean_above + 1e-6
        low_enough = self.mean_below is None or scores.mean() < self.mean_below - 1e-6
        # A group of one has no spread to judge.
        varied = len(found) == 1 or (scores - scores[0]).var() > self.min_variance
        return bool(varied and high_enough and low_enough)

    def _values(self, turn: Turn, runtime: Runtime) -> list[float]:
        named, rewards = _named(turn), runtime.rewards_of(turn.task)
        if self.score is None:
            weights = {
                name: rewards[name].weight if name in rewards else 1.0 for name in turn.rewards if name != "overlong"
            }
        else:
            weights = {self.score: 1.0}
        return [weight * float(np.sum(named[name])) for name, weight in weights.items() if named.get(name) is not None]

    def _check_score_exists(self, groups: list[Group]) -> None:
        names = {name for group in groups for turn in group.turns for name in _named(turn)}
        if groups and self.score is not None and self.score not in names:
            raise unknown(f"score in {self.config_key}.score:", self.score, names)


def _named(turn: Turn) -> dict[str, Any]:
    """A reward's separate filtering score, as OpenRLHF's functions give, takes its place."""
    return turn.info | {name: turn.info.get(f"{name}/score", value) for name, value in turn.rewards.items()}
