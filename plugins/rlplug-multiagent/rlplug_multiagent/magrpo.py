"""`advantage=magrpo`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rlplug import Config, Group, Needs, RlplugError, Runtime, Turn
from rlplug_multiagent.comparing import (
    IndependentEpisodes,
    centred,
    group_by,
    standardised,
    std,
    subtree_rewards,
    task_returns,
    zero_advantages,
)


@dataclass
class MAGRPO(IndependentEpisodes):
    """MAGRPO: GRPO for several roles, over whole episodes or over each role's turns (as in arXiv:2603.06859).

    The advantage is (S - baseline) / std(S), where a turn's S is the return of its episode, shaped by the turn's
    length, minus the turn's KL penalty.

    The original standardises over tokens within each micro-batch, which makes its gradient depend on their size. The
    preset puts its KL term in the loss, because in the reward, dividing by std(S) would blow it up in a tied group.
    """

    mode: Literal["joint_action", "per_role"] = "joint_action"
    """With joint_action, every turn of an episode gets the advantage of its last turn."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    normalize: bool = True
    """Divides by std(S)."""
    token_normalize: bool = False
    """Standardises the advantages once more, over the whole step, with each turn weighted by its number of tokens."""

    def needs(self) -> Needs:
        return replace(super().needs(), group_size=2)

    def check(self, config: Config) -> None:
        super().check(config)
        if self.token_normalize and self.mode != "per_role":
            raise RlplugError(f"{self.config_key}.token_normalize needs {self.config_key}.mode=per_role.")

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float]:
        penalties = self.penalties(groups, runtime)
        advantages: dict[Turn, float] = {}
        for group in groups:
            scores = {turn: reward - penalties[turn] for turn, reward in subtree_rewards(group, runtime).items()}
            if self.mode == "joint_action":
                leaves = list(task_returns(group).keys())  # The last turn of each scored episode.
                for leaf, advantage in self._compare(leaves, scores).items():
                    advantages |= dict.fromkeys(leaf.path(), advantage)
            else:
                for turns in group_by(scores, lambda turn: turn.role):
                    advantages |= self._compare(turns, scores)

        if self.token_normalize and advantages:
            # Each advantage is repeated for its turn's tokens and standardised. A turn's copies are equal, so any one
            # of them can be read back.
            lengths = np.array([len(turn.ids) for turn in advantages])
            per_token = standardised(np.repeat(list(advantages.values()), lengths))
            last_tokens = lengths.cumsum() - 1
            advantages = dict(zip(advantages, per_token[last_tokens], strict=True))
        return zero_advantages(groups) | advantages

    def _compare(self, turns: Sequence[Turn], scores: Mapping[Turn, float]) -> dict[Turn, float]:
        """GRPO's advantage among `turns`."""
        if not turns:
            return {}
        values = np.array([scores[turn] for turn in turns])
        advantages = centred(values, self.baseline == "leave_one_out")
        if self.normalize:
            advantages = advantages / std(values)
        return dict(zip(turns, advantages, strict=True))
