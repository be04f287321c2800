"""Finds the runs in the viewed folder, and reloads them as they change. Every run file's path comes from here."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from rlplug.comparison.runs import Run, in_numeric_order, read_run, status_of
from rlplug.interfaces.errors import RlplugError
from rlplug.runs.evaluation_folder import TRAINING_METRICS
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import evaluation_sets, recorded_files
from rlplug.runs.run_dirs import sweep_errors
from rlplug.toolkit.standard_errors import STDERR
from rlplug.transcripts.tokens import Decoder, FoundDecoder, find_decoder

TRAINING = ""
"""The name of the training split. A split is a series of rollout files: training's, or a named evaluation set's."""
_LOADED_FILES = ("run.json", "config.yaml", "metrics.jsonl")
FileStamp = tuple[int, int, int]
LeftOut = dict[str, str]
"""By the name of a run or a file, why a page does not show it."""


def file_stamp(file: Path) -> FileStamp:
    """The inode, the modification time and the size, which tell whether a file has changed."""
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


@dataclass
class ViewedRun:
    """One run in the viewed folder."""

    name: str
    """The run's path relative to `root`. It is "." if the viewed folder is the run itself."""
    run: Run
    root: Path
    stamps: list[FileStamp]
    """Of its `run.json`, `config.yaml` and `metrics.jsonl`, when it was loaded."""
    given_tokenizer: str | None

    @property
    def title(self) -> str:
        return self.root.name if self.name == "." else self.name

    @property
    def status(self) -> str:
        recorded = self.run.info["status"]
        is_in_a_sweep = recorded != "finished" and self.name != "."
        causes = _failed_jobs(self.run.path.parent) if is_in_a_sweep else {}
        return status_of(self.run.path, recorded, causes.get(self.run.path.name))

    @property
    def progress(self) -> str:
        """Such as "step 3 of 100"."""
        if self.run.evaluation:
            return f"evaluation of step {', '.join(sorted(self.run.evaluation['checksums'], key=int))}"
        step = int(self.run.metrics[-1]["step"]) if self.run.metrics else 0
        return f"step {step} of {self.run.config['trainer.steps']}"

    @cached_property
    def found_decoder(self) -> FoundDecoder:
        files = chain.from_iterable(self.rollout_files(split).values() for split in self.splits)
        return find_decoder(self.run.path, self.run.info, self.run.sections, files, self.given_tokenizer)

    @property
    def decoder(self) -> Decoder | None:
        return self.found_decoder.decoder

    @property
    def sets(self) -> list[str]:
        """The names of its evaluation sets."""
        return evaluation_sets(self.run.path)

    @property
    def splits(self) -> list[str]:
        return [TRAINING, *self.sets]

    @property
    def first_page(self) -> dict[str, Any]:
        """The query of the step that the link "Steps" opens."""
        if self.run.evaluation and self.run.metrics and self.sets:
            return {"set": self.sets[0], "step": int(self.run.metrics[-1]["step"])}
        return {"step": 1}

    @property
    def scores(self) -> list[tuple[str, float, float | None]]:
        """Of an evaluation's folder: the last step's metrics, each with its standard error if it has one."""
        row = self.run.results[-1] if self.run.evaluation and self.run.metrics else {}
        names = [name for name in row if name != "step" and not name.endswith(STDERR)]
        names.sort(key=lambda name: name + STDERR not in row)
        return [(name, row[name], row.get(name + STDERR)) for name in names]

    def rollout_files(self, split: str) -> dict[int, Path]:
        """A split's files by step, without the `linked_files`."""
        files = self._recorded_files(split)
        outside = self._outside(files)
        return {step: file for step, file in files.items() if file not in outside}

    def linked_files(self, split: str) -> LeftOut:
        outside = self._outside(self._recorded_files(split))
        return {self.name_of(file): "It is a link to outside this folder." for file in outside}

    def name_of(self, file: Path) -> str:
        return os.path.relpath(file, self.root)

    def split_of(self, metric: str) -> str:
        """The split whose rollouts a metric was computed from. A mean over evaluation sets gives the first."""
        if not metric.startswith("eval/"):
            return TRAINING
        sets = self.sets
        for name in sets:
            if metric.startswith(f"eval/{name}/"):
                return name
        return sets[0] if sets else TRAINING

    def _recorded_files(self, split: str) -> dict[int, Path]:
        return recorded_files(self.run.path, None if split == TRAINING else split)

    def _outside(self, files: dict[int, Path]) -> set[Path]:
        """Resolving a path is slow, so only those with a link in them are resolved."""
        folder = next((file.parent for file in files.values()), self.root)
        is_in_a_link = folder.resolve() != folder
        linked = (file for file in files.values() if is_in_a_link or file.is_symlink())
        return {file for file in linked if not file.resolve().is_relative_to(self.root)}


@dataclass
class ViewedFolder:
    """All runs in the viewed folder."""

    root: Path
    """The folder, with symbolic links resolved."""
    tokenizer: str | None = None
    """The value of `--tokenizer`."""
    _loaded: dict[str, ViewedRun] = field(default_factory=dict)

    def names(self) -> list[str]:
        return self._find()[0]

    def get(self, name: str) -> ViewedRun:
        if name not in self._loaded and name not in self.names():
            raise RlplugError(f"There is no run '{name}' in this folder.")
        return self._load(name)

    def all(self) -> tuple[list[ViewedRun], LeftOut]:
        names, left_out = self._find()
        runs = []
        for name in names:
            try:
                runs.append(self._load(name))
            except (RlplugError, OSError) as error:
                left_out[name] = str(error)
        return runs, left_out

    def _find(self) -> tuple[list[str], LeftOut]:
        """The runs' names, and what is or may be a run but has no records here."""
        names = []
        left_out = {}

        def leave_out(path: str, why: str) -> None:
            left_out[os.path.relpath(path, self.root)] = why

        def unlisted(error: OSError) -> None:
            leave_out(error.filename, f"It cannot be listed ({error.strerror}).")

        for folder, subfolders, files in os.walk(self.root, onerror=unlisted):
            # os.walk goes on into whatever `subfolders` holds afterwards.
            if "run.json" in files:
                names.append(os.path.relpath(folder, self.root))
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for name in subfolders:
                if Path(folder, name).is_symlink():
                    leave_out(f"{folder}/{name}", "It is a link, which the viewer does not follow. View it by itself.")
            for name, cause in _failed_jobs(Path(folder)).items():
                if not Path(folder, name, "run.json").is_file():
                    leave_out(f"{folder}/{name}", f"It failed at its start: {cause}")
        return sorted(names, key=in_numeric_order), left_out

    def _load(self, name: str) -> ViewedRun:
        """`name` must be one of `names()`. The run's files are read again only if they have changed."""
        folder = RunFolder(self.root / name)
        for file_name in (*_LOADED_FILES, "tasks.jsonl", TRAINING_METRICS):
            if not (folder.path / file_name).resolve().is_relative_to(self.root):
                raise RlplugError(f"{name}/{file_name} is a link to outside this folder. Copy it here.")
        files = [folder.path / file_name for file_name in _LOADED_FILES]
        stamps = [file_stamp(file) for file in files if file.exists()]  # `read_run` names a missing one.
        if name in self._loaded and self._loaded[name].stamps == stamps:
            return self._loaded[name]
        run = read_run(folder)
        if run.evaluation:  # Training's curves are left out, since their rollouts are not in this folder.
            run = replace(run, metrics=folder.metrics())
        self._loaded[name] = ViewedRun(name, run, self.root, stamps, self.tokenizer)
        return self._loaded[name]


def _failed_jobs(sweep: Path) -> dict[str, str]:
    """The cause of each, by the name of its folder."""
    return {file.stem: cause for file, cause in sweep_errors(sweep).items() if not file.is_symlink()}
