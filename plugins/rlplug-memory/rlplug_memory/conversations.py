from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlplug import Config, RlplugError, Split, Task, TaskSource, existing_path, file_rows, hub_rows, option
from rlplug_memory.rows import Conversation


@dataclass
class Conversations(TaskSource):
    """Your own `{query, answer, interactions}` rows, from a file or the hub."""

    suggests = {"generator": {"max_new_tokens": 128}}

    path: Path | None = None
    eval_path: Path | None = None
    dataset: str | None = None
    """A hub name, used when there is no `path`."""
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    eval_fraction: float = option(0.1, at_least=0, below=1)
    """The share of conversations held out when there is no evaluation file or split."""

    def check(self, config: Config) -> None:
        key = self.config_key
        if self.path is None and self.dataset is None:
            raise RlplugError(f"Name the conversations: a file as {key}.path, or a hub data set as {key}.dataset.")
        if self.eval_split and self.dataset is None:
            raise RlplugError(f"{key}.eval_split is a split of {key}.dataset. For a file, set {key}.eval_path.")

    def load(self) -> Split:
        tasks = self._read("row", "path", self.split)
        if self.eval_path or self.eval_split:
            return Split(tasks, self.load_for_evaluation())
        # Rows that ask the same things stay on one side.
        alike: dict[str, list[Task]] = {}
        for task in tasks:
            alike.setdefault(str(task.prompt), []).append(task)
        sets = list(alike.values())
        if self.shuffle:
            sets = [sets[index] for index in np.random.default_rng(self.seed).permutation(len(sets))]
        cut = max(len(sets) - int(np.ceil(len(sets) * self.eval_fraction)), 1)
        return Split([task for rows in sets[:cut] for task in rows], [task for rows in sets[cut:] for task in rows])

    def load_for_evaluation(self) -> Sequence[Task]:
        """The evaluation file or split if there is one, and otherwise all rows, since none of them trains."""
        source = "eval_path" if self.eval_path or self.eval_split else "path"
        return self._read("eval", source, self.eval_split or self.split)

    def _read(self, stem: str, path_option: str, split: str) -> list[Task]:
        if path := getattr(self, path_option):
            rows = file_rows(existing_path(path, f"{self.config_key}.{path_option}"))
        else:
            rows = hub_rows(str(self.dataset), self.subset, split)
        return [
            Conversation.read(row.columns, row.place).task(f"{stem}-{number}", row.columns)
            for number, row in enumerate(rows, 1)
        ]
