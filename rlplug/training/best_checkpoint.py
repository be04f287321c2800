"""Decides which checkpoint is the best: it is never pruned, and `rlplug export --best` takes it.

A score that has chosen a checkpoint overstates it. So by default only *validation sets* choose: the held-out parts of
what the run trains on. A test split or any other set is a benchmark, and chooses only by `trainer.best_metric`.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.settings import HELD_OUT, Config, Trainer
from rlplug.runs.changes import last_evaluated, measures_alike
from rlplug.runs.folder import RunFolder
from rlplug.runs.metric_names import is_falling
from rlplug.toolkit.standard_errors import STDERR
from rlplug.training.checkpoints import checkpoints
from rlplug.training.data import Data

Row = Mapping[str, float]


@dataclass(frozen=True)
class Best:
    """A step with the best score."""

    step: int
    score: float
    metrics: Sequence[str]
    """The metrics whose mean the score is."""

    def __str__(self) -> str:
        name = self.metrics[0] if len(self.metrics) == 1 else f"the mean of {' and '.join(self.metrics)} at"
        return f"step {self.step}, with {name} {self.score:.3f}"


@dataclass(frozen=True)
class BestCheckpoint:
    trainer: Trainer
    prefixes: Sequence[str]
    """Where the validation sets' metrics are, such as `eval/NAME/`."""

    @classmethod
    def of(cls, config: Config, data: Data) -> "BestCheckpoint":
        if config.trainer.best_metric and not (data.evaluation and config.trainer.eval_every):
            raise RlplugError(
                "trainer.best_metric is set, but the run never evaluates. "
                "Give it an evaluation set and trainer.eval_every, or set trainer.best_metric=null."
            )
        # A mixture's source of weight 0 has no training task.
        trained = {task.source for task in data.train} | {HELD_OUT}
        names = []
        for name, tasks in data.evaluation.items():
            is_test_split = any(config.task.origin_of(task).holds_out_test_split() for task in tasks[:1])
            if name in trained and name not in config.eval.tasks and not is_test_split:
                names.append(name)
        if names and len(names) == len(data.evaluation):
            return cls(config.trainer, ["eval/"])
        return cls(config.trainer, [f"eval/{name}/" for name in names])

    @property
    def is_kept(self) -> bool:
        """Whether anything chooses one."""
        return bool(self.trainer.eval_every and (self.trainer.best_metric or self.prefixes))

    def of_stretches(self, rows: Sequence[Row], saved: Collection[int], info: Mapping[str, Any]) -> list[Best]:
        """The best of each stretch of steps that was evaluated alike, oldest first. `info` is from `run.json`."""
        metric = self.trainer.best_metric
        by_reward = bool(re.search(r"/(reward|pass@)", metric)) if metric else self._has_rewards(rows)
        ends = [last_evaluated(change) for change in info["changes"] if not measures_alike(change, not by_reward)]
        ends += [change["after_step"] for change in info["accepted_changes"]]  # As of a reward's code.
        ends.sort()
        stretches = groupby(rows, key=lambda row: bisect_left(ends, row["step"]))
        found = (self._of_stretch(list(stretch), saved) for _, stretch in stretches)
        return [best for best in found if best is not None]

    def _has_rewards(self, rows: Sequence[Row]) -> bool:
        """Whether each evaluation that has a loss also has a reward, which then chooses."""
        return all(f"{prefix}reward" in row for row in rows for prefix in self.prefixes if f"{prefix}loss" in row)

    def _of_stretch(self, rows: Sequence[Row], saved: Collection[int]) -> Best | None:
        """The best of the `saved` steps by these rows of metrics, and the latest of equals."""
        if self.trainer.best_metric:
            metrics, minimises = [self.trainer.best_metric], is_lowest_best(self.trainer)
        else:
            metrics, minimises = [f"{prefix}reward" for prefix in self.prefixes], False
            if not _scores(rows, metrics):
                metrics, minimises = [f"{prefix}loss" for prefix in self.prefixes], True
        sign = -1 if minimises else 1
        candidates = [Best(step, score, metrics) for step, score in _scores(rows, metrics).items() if step in saved]
        return max(candidates, key=lambda best: (sign * best.score, best.step), default=None)


def find_best(folder: RunFolder) -> tuple[Path, Best] | None:
    """A stored run's best checkpoint, if it has one. After a change to the evaluation, the later steps have it."""
    info = folder.info()
    stored = folder.config()["trainer"]
    trainer = Trainer(best_metric=stored.get("best_metric"), best_mode=stored.get("best_mode"))
    saved = checkpoints(folder.path)
    found = BestCheckpoint(trainer, info["validation_prefixes"]).of_stretches(folder.metrics(), saved, info)
    return (saved[found[-1].step], found[-1]) if found else None


def is_lowest_best(trainer: Trainer) -> bool:
    """Whether `trainer.best_metric` is set, and lower is better in it."""
    if not trainer.best_metric:
        return False
    if trainer.best_mode:
        return trainer.best_mode == "min"
    return is_falling(trainer.best_metric)


def check_best_metric(trainer: Trainer, rows: Sequence[Row]) -> None:
    """Refuses a `trainer.best_metric` that none of the run's evaluations so far has logged."""
    logged = {name for row in rows for name in row if name.startswith("eval/") and not name.endswith(STDERR)}
    if trainer.best_metric and trainer.best_metric not in logged:
        raise unknown("metric in trainer.best_metric:", trainer.best_metric, logged)


def _scores(rows: Sequence[Row], metrics: Sequence[str]) -> dict[int, float]:
    """By step, the mean of those of the `metrics` that it has."""
    scores = {}
    for row in rows:
        values = [row[metric] for metric in metrics if metric in row]
        if values:
            scores[int(row["step"])] = fmean(values)
    return scores
