"""The base of task sources that read a file or a data set on the hub, and hold part of it out."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlplug.interfaces.bounds import option
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Split, TaskSource
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Task
from rlplug.toolkit.paths import existing_path
from rlplug.toolkit.rows import Row, file_rows, hub_rows


@dataclass
class RowSource(TaskSource):
    may_change = ("path", "eval_path")  # A file may move. Its tasks are checked apart.

    path: Path | None = None
    eval_path: Path | None = None
    dataset: str | None = None
    """A hub name, used when there is no `path`."""
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    eval_fraction: float = option(0.1, at_least=0, below=1)
    """The share of prompts held out when there is no evaluation file or split."""

    @abstractmethod
    def tasks(self, rows: Sequence[Row], stem: str) -> list[Task]:
        """A task for each row, with ids that begin with `stem`."""

    def check(self, config: Config) -> None:
        key = self.config_key
        if self.path is None and self.dataset is None:
            raise RlplugError(f"Set {key}.path to a file, or {key}.dataset to a hub name.")
        if self.eval_split and self.dataset is None:
            raise RlplugError(f"{key}.eval_split is a split of {key}.dataset. For a file, set {key}.eval_path.")
        for name, path in {"path": self.path, "eval_path": self.eval_path}.items():
            if path is not None:
                existing_path(path, f"{key}.{name}")

    def load(self) -> Split:
        tasks = self._read(self.path, self.split, "row")
        if self.eval_path or (self.eval_split and self.path is None):
            return Split(tasks, self.load_for_evaluation())
        # By prompt, so that a repeated one cannot be on both sides. Unshuffled, the last ones are held out.
        keys = [json.dumps(task.prompt) for task in tasks]
        prompts = list(dict.fromkeys(keys))
        order = np.random.default_rng(self.seed).permutation(len(prompts)) if self.shuffle else range(len(prompts))
        count = min(max(round(len(prompts) * self.eval_fraction), self.eval_fraction > 0), len(prompts) - 1)
        ranks = {prompts[index]: rank for rank, index in enumerate(order[len(prompts) - count :])}
        held_out = sorted((ranks[key], place) for place, key in enumerate(keys) if key in ranks)
        train = [task for task, key in zip(tasks, keys, strict=True) if key not in ranks]
        return Split(train, [tasks[place] for _, place in held_out])

    def load_for_evaluation(self) -> Sequence[Task]:
        """The whole file or split, since nothing of it trains."""
        return self._read(self.eval_path or self.path, self.eval_split or self.split, "eval")

    def _read(self, path: Path | None, split: str, stem: str) -> list[Task]:
        return self.tasks(
            file_rows(path.expanduser()) if path else hub_rows(str(self.dataset), self.subset, split), stem
        )
