"""`RowSource`, the base class of `task=file` and of plugins' task sources that read a data set."""

from __future__ import annotations

import gc
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import components
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Split, TaskSource
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Task
from rlplug.runs.migrations import Splitter
from rlplug.toolkit.paths import existing_data
from rlplug.toolkit.progress import tracked
from rlplug.toolkit.questions import hold_out
from rlplug.toolkit.rows import Row, collect, stream_file, stream_hub, stream_object

MANY_OBJECTS = 50_000
"""A rough number of new objects from which a pass of the garbage collector is worth avoiding."""


@dataclass(frozen=True)
class _HubSplit:
    """A split of the source's `dataset`, such as "train"."""

    name: str


@dataclass
class RowSource(TaskSource):
    """Reads rows from a file or the hub, and holds part of them out for evaluation. A subclass defines `tasks`."""

    # A resumed run may move its files: it compares the tasks that it loads with a fingerprint of the original ones.
    may_change = ("path", "eval_path")
    # A subclass's options of these names hold rows. The run's config.yaml has only "<100 rows from Python>" for them.
    in_memory = ("rows", "eval_rows")

    path: Path | None = None
    """A file, a folder of shards, a glob, or a folder from `save_to_disk`."""
    eval_path: Path | None = None
    """A file of rows to evaluate on, in place of a held-out part."""
    dataset: str | None = None
    """A hub name, used when there is no `path`."""
    subset: str | None = None
    """The name of the hub data set's configuration."""
    split: str = "train"
    """The split to train on, or a workbook's sheet."""
    eval_split: str | None = None
    """The split to evaluate on, in place of a held-out part."""
    eval_fraction: float = option(0.1, at_least=0, below=1)
    """Each question's chance of being held out, when there is no evaluation file or split."""

    _splitter: Splitter | None = field(default=None, init=False, repr=False, compare=False)

    @abstractmethod
    def tasks(self, rows: Sequence[Row], stem: str) -> list[Task]:
        """Makes a task of each row. The ids must begin with `stem`, which is "row" or "eval"."""

    def as_read(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Gets the rows one by one as they are read, before any is kept. Yield them without what is large."""
        return rows

    def header_names(self) -> Collection[str]:
        """The columns to expect. They tell the header of a CSV or TSV file from a title above it."""
        return ()

    def column_notes(self, rows: Sequence[Row]) -> list[str]:
        """Lines that say how the columns are used. A run prints them when it starts."""
        return []

    def row_origins(self) -> tuple[Any, Any]:
        """Where the training rows are, and where the evaluation rows are (None to hold some out).

        A subclass may give a path, a `datasets.Dataset`, a data frame or a list of dictionaries for each.
        """
        training = self.path or _HubSplit(self.split)
        if self.eval_path is None and self.path is None and self.eval_split:
            return training, _HubSplit(self.eval_split)
        if self.eval_path is None and self._chosen_eval_split:
            return training, self.path
        return training, self.eval_path

    def holds_out_test_split(self) -> bool:
        _, evaluation = self.row_origins()
        split = evaluation.name if isinstance(evaluation, _HubSplit) else self._chosen_eval_split
        return evaluation is not None and split is not None and split.startswith("test")

    def with_progress(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Yields the rows, with a progress bar if there are many. Loop over this in `tasks`."""
        return tracked(rows, "Making tasks", len(rows))

    def check(self, config: Config) -> None:
        key = self.config_key
        if self.dataset is None and isinstance(self.row_origins()[0], _HubSplit):
            raise RlplugError(f"Set {key}.path to a file, or {key}.dataset to a hub name.")
        if self.path is not None:
            existing_data(self.path, f"{key}.path")
        if self.eval_path is not None:
            existing_data(self.eval_path, f"{key}.eval_path")

    def load(self) -> Split:
        training, evaluation = self.row_origins()
        with _garbage_collection_paused():
            tasks, notes = self._read_tasks(training, "row", self.split)
            if evaluation is not None:
                return Split(tasks, self.load_for_evaluation(), notes)
            if not self.eval_fraction:
                return Split(tasks, [], notes)
            if self._splitter:
                split = self._splitter(tasks, self.eval_fraction, self.seed, self.shuffle)
            else:
                split = Split(*hold_out(tasks, self.eval_fraction, self.seed), shuffled=True)
        if split.held_out:
            notes.append(f"Held out: {len(split.held_out):,} of the {len(tasks):,} rows.")
        else:
            option = f"{self.config_key or 'task'}.eval_fraction"
            notes.append(f"No row is held out, since there are too few questions for {option}={self.eval_fraction}.")
        return replace(split, notes=notes)

    def load_for_evaluation(self) -> Sequence[Task]:
        """The tasks of a source that is only evaluated on: its evaluation rows if it has any, or else all its rows."""
        training, evaluation = self.row_origins()
        split = self._chosen_eval_split  # With None, a path that has several splits is refused.
        if evaluation is None and self.split != type(self).split:
            split = self.split
        with _garbage_collection_paused():
            tasks, _notes = self._read_tasks(training if evaluation is None else evaluation, "eval", split)
        return tasks

    @property
    def _chosen_eval_split(self) -> str | None:
        """A class's default does not count, since `task=gsm8k task.path=FILE` is meant to read only a local copy."""
        return None if self.eval_split == type(self).eval_split else self.eval_split

    def _read_tasks(self, origin: Any, stem: str, split: str | None) -> tuple[list[Task], list[str]]:
        """The tasks and the column notes of one of the `row_origins`. `split` chooses among those of a path."""
        if isinstance(origin, _HubSplit):
            stream = stream_hub(str(self.dataset), self.subset, origin.name)
        elif isinstance(origin, Path):
            stream = stream_file(origin.expanduser(), self.header_names(), split)
        else:
            stream = stream_object(origin, "The data" if stem == "row" else "The evaluation data")
        rows = collect(self.as_read(stream))
        return self.tasks(rows, stem), self.column_notes(rows)


@contextmanager
def splitting_by(splitter: Splitter | None, source: TaskSource) -> Iterator[None]:
    """Makes the source, and those that it mixes, hold rows out as a stored run did. With None, the hash decides."""
    row_sources = [part for part in components({"task": source}).values() if isinstance(part, RowSource)]
    for row_source in row_sources:
        row_source._splitter = splitter
    try:
        yield
    finally:
        for row_source in row_sources:
            row_source._splitter = None


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Turns the collector off, since rows hold no cycles, and its passes over millions double the loading time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        new_objects = gc.get_count()[0]
        # This pair of calls moves the new objects to the oldest generation, without a pass over them. It is left out if
        # the user's program has frozen objects, which `unfreeze` would release too.
        if new_objects > MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
