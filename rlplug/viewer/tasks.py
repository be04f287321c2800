"""Finds where runs have sampled a task. It goes by content, since an id names other rows under another seed or set."""

import hashlib
import json
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.episodes import Episode, episodes_of
from rlplug.viewer.index import TURNS, Index
from rlplug.viewer.library import ViewedRun
from rlplug.viewer.rollouts import records_at

TaskRecord = dict[str, Any]


@dataclass(frozen=True)
class Sampled:
    """One group of a task."""

    split: str
    step: int
    group: int
    episodes: list[Episode]

    @property
    def mean(self) -> float | None:
        return mean_reward(self.episodes)


def mean_reward(episodes: list[Episode]) -> float | None:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return fmean(rewards) if rewards else None


@dataclass
class TaskFinder:
    index: Index
    _questions: dict[int, bytes] = field(default_factory=dict)
    """By a task's number in the index, its `_question`."""

    def sampled(self, viewed: ViewedRun, task: TaskRecord) -> list[Sampled]:
        """The task's groups in all splits of a run, which must have been indexed."""
        tasks = TaskFile(viewed.run.path)
        question = _question(task)
        same = []
        for (number,) in self.index.query(f"select distinct task from {TURNS} where run = ?", viewed.name):
            named = self.index.tasks[number]
            if number not in self._questions:
                self._questions[number] = _question(tasks.whole(named))
            if self._questions[number] == question and _rows_agree(tasks.whole(named), task):
                same.append(number)

        turns = self.index.query(
            f"select step, split, grp, path, start from {TURNS} "
            "where run = ? and task in (select value from json_each(?)) order by step, split, start",
            viewed.name,
            json.dumps(same),
        )
        groups = []
        for (step, split, group, path), rows in groupby(turns, key=lambda row: row[:4]):
            records = records_at(Path(path), [row[4] for row in rows], tasks)
            groups.append(Sampled(split, step, group, episodes_of(records, viewed.decoder)))
        return groups


def _question(task: TaskRecord) -> bytes:
    """A hash of what the row asks and of its answer, whatever template or system prompt a run has added."""
    prompt = task.get("question") or task["prompt"]
    texts = [prompt] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    if not any(texts) and not task.get("data"):  # An environment draws such a task from its id.
        texts = [task["id"]]
    return hashlib.sha256(json.dumps([texts, task.get("answer")]).encode()).digest()


def _rows_agree(one: TaskRecord, other: TaskRecord) -> bool:
    """Rows with one prompt may differ in their given completions, or in a column such as an environment's seed.

    Only what both have is compared, since a run may ignore either.
    """
    if one.get("completions") and other.get("completions") and one["completions"] != other["completions"]:
        return False
    ours = one.get("data") or {}
    theirs = other.get("data") or {}
    return all(json.dumps(ours[name]) == json.dumps(theirs[name]) for name in ours.keys() & theirs.keys())
