"""Notices from a run's metrics that it cannot learn, and says once what to change."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rlplug.interfaces.errors import RlplugError

logger = logging.getLogger(__name__)
NEARLY_ALL = 0.9
WINDOW = 3
"""The steps over which a share is measured. One small batch proves little."""
PATIENCE = 10
"""The steps without any score after which a run is stopped."""
FIX_REWARDS = "Look at a few completions with `rlplug train --dry-run`, and check the rewards and the tasks' answers."


@dataclass
class Diagnosis:
    rewards: Sequence[str]
    """The labels of the training rewards."""
    compares_episodes: bool
    """Whether the advantage is relative to the group, so that a tied group teaches nothing."""
    reads_text: bool
    """In control, an episode that lasts to the limit may be a success."""
    max_logprob_gap: float
    _recent: deque[Mapping[str, float]] = field(default_factory=lambda: deque(maxlen=PATIENCE), init=False)
    _scoring: set[str] = field(default_factory=set, init=False)
    """The `reward/` metrics that any step has had."""
    _said: set[str] = field(default_factory=set, init=False)

    def recall(self, rows: Iterable[Mapping[str, float]]) -> None:
        """Takes in rows of metrics without judging them, such as those from before the run resumed."""
        for row in rows:
            if row["step"] > 0:
                self._recent.append(row)
                self._scoring.update(name for name in row if name.startswith("reward/"))

    def observe(self, row: Mapping[str, float]) -> None:
        self.recall([row])
        if (gap := row.get("logprob_gap", 0)) > self.max_logprob_gap:
            self._warn(
                "gap",
                f"The sampler's log-probs differ from the trainer's by {gap:.2g} a token, so the samples are not "
                "this policy's. Give both the same model and precision, or correct for it with "
                "loss.mismatch.mode=token_truncate. trainer.max_logprob_gap sets this limit.",
            )
        if self._is_unscored(row):
            self._warn("unscored", f"Nothing in step {row['step']} was scored, so it teaches nothing. {FIX_REWARDS}")
        if len(self._recent) >= WINDOW:
            self._judge_shares()
        if len(self._recent) == PATIENCE:
            self._judge_rewards()

    def conclude(self) -> None:
        """For the end of a run, which may have been too short for a verdict."""
        if self._recent:
            self._judge_shares()
            self._judge_rewards()

    def _judge_shares(self) -> None:
        if self.compares_episodes and (tied := self._mean("groups/tied")) >= NEARLY_ALL:
            self._warn(
                "tied",
                f"In {tied:.0%} of groups all completions get the same reward (mean {self._mean('reward/mean'):.3g}), "
                "and such a group teaches nothing. If all fail, check the extracted answer with `rlplug train "
                "--dry-run`, or use easier tasks or partial credit. If all pass, use harder tasks. A larger "
                "generator.group_size or generator.temperature helps with both.",
            )
        if self.reads_text and (truncated := self._mean("length/truncated")) >= NEARLY_ALL:
            self._warn(
                "truncated",
                f"{truncated:.0%} of completions are truncated at the token limit, so few can reach an answer. Raise "
                "generator.max_new_tokens, ask for shorter answers, or end them with generator.stop.",
            )

    def _judge_rewards(self) -> None:
        if all(map(self._is_unscored, self._recent)):
            # A stretch of tasks to which no reward applies may pass. A reward that has turned to NaN will not.
            nan = all(any(f"reward/{name}/nan" in row for name in self.rewards) for row in self._recent)
            if nan or "reward/mean" not in self._scoring:
                steps = f"{len(self._recent)} steps" if len(self._recent) > 1 else "step"
                raise RlplugError(
                    f"Nothing was scored in the last {steps}, so the run cannot learn: the rewards "
                    f"({', '.join(self.rewards) or 'none'}) gave only None or NaN, or failed. {FIX_REWARDS}"
                )
        if "reward/mean" in self._scoring:
            for name in (name for name in self.rewards if f"reward/{name}/mean" not in self._scoring):
                self._warn(f"reward/{name}", f"The reward '{name}' has scored no completion so far. {FIX_REWARDS}")

    def _is_unscored(self, row: Mapping[str, float]) -> bool:
        """A method may go without rewards, as distillation does."""
        return row.get("reward/unscored") == 1 and bool(self.rewards or not row.get("grad_norm"))

    def _mean(self, name: str) -> float:
        return fmean([row[name] for row in list(self._recent)[-WINDOW:] if name in row] or [0.0])

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", message)
