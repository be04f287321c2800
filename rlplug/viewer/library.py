"""The runs in a folder, as they are now. Every path that the viewer reads comes from here."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rlplug.comparison.alignment import comparable
from rlplug.comparison.runs import Run, grouped
from rlplug.interfaces.errors import RlplugError
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import evaluation_sets, recorded_files
from rlplug.runs.task_file import TaskFile

TRAINING = ""
"""In place of an evaluation set's name."""
DESCRIPTION = ("run.json", "config.yaml", "metrics.jsonl")
Stamp = tuple[int, int]


def stamp(file: Path) -> Stamp:
    """It changes whenever the file does."""
    status = file.stat()
    return status.st_mtime_ns, status.st_size


@dataclass
class Shown:
    """One run."""

    name: str
    """Its path within the folder."""
    run: Run
    root: Path

    @cached_property
    def tasks(self) -> TaskFile:
        return TaskFile(self.run.path)

    @property
    def title(self) -> str:
        return self.root.name if self.name == "." else self.name

    @property
    def sets(self) -> list[str]:
        return evaluation_sets(self.run.path)

    def files(self, evaluation: str) -> dict[int, Path]:
        found = recorded_files(self.run.path, evaluation or None)
        return {step: file for step, file in found.items() if file.resolve().is_relative_to(self.root)}

    def set_of(self, metric: str) -> str:
        """Whose rollouts a metric is about."""
        if not metric.startswith("eval/") or not (sets := self.sets):
            return TRAINING
        return next((name for name in sets if metric.startswith(f"eval/{name}/")), sets[0])


@dataclass
class Library:
    root: Path
    """Without links in it."""
    _read: dict[str, tuple[list[Stamp], Shown]] = field(default_factory=dict)
    _methods: dict[tuple[str, ...], dict[str, list[str]]] = field(default_factory=dict)

    def names(self) -> list[str]:
        found = []
        for folder, inner, files in os.walk(self.root):
            inner[:] = [] if "run.json" in files else sorted(name for name in inner if not name.startswith("."))
            if "run.json" in files:
                found.append(os.path.relpath(folder, self.root))
        return found

    def get(self, name: str) -> Shown:
        if name not in self._read and name not in self.names():
            raise RlplugError(f"There is no run '{name}' in this folder.")
        return self._current(name)

    def _current(self, name: str) -> Shown:
        """`name` is one of `names()`. Its files are read again only if they have changed."""
        folder = RunFolder(self.root / name)
        for file in (folder.path / file for file in (*DESCRIPTION, "tasks.jsonl")):
            if not file.resolve().is_relative_to(self.root):
                raise RlplugError(f"{name}/{file.name} is a link to outside this folder. Copy it here.")
        stamps = [stamp(folder.path / file) for file in DESCRIPTION]
        if name not in self._read or self._read[name][0] != stamps:
            run = Run(folder.path, folder.info(), folder.config(), folder.metrics())
            self._read[name] = stamps, Shown(name, run, self.root)
        return self._read[name][1]

    def all(self) -> tuple[list[Shown], dict[str, str]]:
        """Those that can be read, and why each other one cannot."""
        runs, unreadable = [], {}
        for name in self.names():
            try:
                runs.append(self._current(name))
            except (RlplugError, OSError) as error:
                unreadable[name] = str(error)
        return runs, unreadable

    def methods(self, runs: list[Shown]) -> dict[str, list[Shown]]:
        """Runs that differ only in their seed, as `rlplug compare` labels them."""
        if len(runs) < 2:
            return {run.title: [run] for run in runs}
        by_name, by_path = {x.name: x for x in runs}, {x.run.path: x.name for x in runs}
        if (key := tuple(by_name)) not in self._methods:
            groups = grouped(comparable([x.run for x in runs])[0])
            self._methods = {key: {label: [by_path[x.path] for x in own] for label, (_, own) in groups.items()}}
        return {label: [by_name[name] for name in names] for label, names in self._methods[key].items()}
