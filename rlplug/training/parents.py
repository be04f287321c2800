"""The run that a fork starts from, its *parent*: finds it, and copies it as it was at one step.

The parent may go on training and prune that checkpoint, or be deleted. So a fork reads only its own copy, and a sweep
keeps one for the jobs that have yet to start. Files that are never written to again are hard links, which take no room.
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.seeding import derive
from rlplug.runs.changes import Stage
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import by_step, evaluation_sets, recorded_files
from rlplug.runs.stored_images import IMAGES
from rlplug.toolkit.paths import existing_path
from rlplug.training.checkpoints import CHECKSUMS, checkpoints, reading

SWEEP_PARENTS = ".parents"
"""In a sweep's folder: a copy of each parent, in RUN/step-N, where RUN is a hash of the parent's path."""


@dataclass(frozen=True)
class Parent:
    run: Path
    """The parent's own folder, which may be gone."""
    step: int
    folder: RunFolder
    """Where its files are read: that folder, or a copy."""

    @property
    def name(self) -> Path:
        """The value of `fork`."""
        return self.run / "checkpoints" / f"step-{self.step:06d}"

    @property
    def checkpoint(self) -> Path:
        return self.folder.path / "checkpoints" / self.name.name

    def next_stage(self) -> Stage:
        """The config and the `run.json` under which the parent took, or would take, its next step."""
        return self.folder.stage().in_training(self.step + 1)


def find_parent(named: Path, sweep: Path | None) -> Parent:
    """The parent that `fork` names: by a checkpoint, or by the run for its last one. A `sweep`'s copy goes first."""
    path = named.expanduser().resolve()
    run, step = path, None
    if path.parent.name == "checkpoints" and by_step([path]):
        run = path.parents[1]
        (step,) = by_step([path])
    copies = by_step(_copies_of(run, sweep).glob("step-*")) if sweep else {}
    if step is None and copies:
        step = max(copies)
    if step is not None and step in copies:
        return Parent(run, step, RunFolder(copies[step]))

    if not run.exists():
        existing_path(named, "fork")
    if not (run / "run.json").is_file():
        raise RlplugError(
            f"fork: {named} is neither a run nor a checkpoint in one. Name RUN/checkpoints/step-N, or start a new run "
            "from a model with model.name."
        )
    saved = checkpoints(run)
    if not saved:
        raise RlplugError(f"fork: {run} has no checkpoint. Train it with trainer.checkpoint_every above 0.")
    if step is not None and step not in saved:
        raise RlplugError(
            f"fork: {run} has no checkpoint of step {step}, only of {', '.join(map(str, saved))}. "
            "trainer.keep_checkpoints sets how many a run keeps."
        )
    return Parent(run, max(saved) if step is None else step, RunFolder(run))


def refuse_inside(folder: Path, parent: Parent) -> None:
    if folder.expanduser().resolve().is_relative_to(parent.run):
        raise RlplugError(f"A fork leaves its parent as it is, so choose a run_dir outside {parent.run}.")


def keep_for_sweep(parent: Parent, sweep: Path, run_files: list[str]) -> None:
    """Gives the sweep its own copy of a parent, unless it has one."""
    refuse_inside(sweep, parent)
    target = _copies_of(parent.run, sweep) / parent.name.name
    if not target.is_dir():
        copy_parent(parent, target.with_name(".draft"), run_files).folder.path.rename(target)


def copy_parent(parent: Parent, target: Path, run_files: list[str]) -> Parent:
    """Makes `target` a run that has just written the parent's checkpoint. `run_files` are components' own."""
    remove_copy(target)
    try:
        with reading(parent.checkpoint, moments=True) as checkpoint:
            for file in _files_in(checkpoint):
                place = _copy if file.name == CHECKSUMS else _link  # Two links to that file would share its lock.
                place(file, target / "checkpoints" / checkpoint.name / file.relative_to(checkpoint))
        _copy_records(parent, target)
        for name in run_files:
            for file in _files_in(parent.folder.path / name):
                _copy(file, target / file.relative_to(parent.folder.path))
    except BaseException as error:
        remove_copy(target)
        if isinstance(error, OSError):
            raise RlplugError(f"Cannot copy {parent.name} into {target.parent} ({error}).") from error
        raise
    return Parent(parent.run, parent.step, RunFolder(target))


def link_folder(source: Path, target: Path) -> None:
    """Copies a folder whose files never change. `target` appears whole or not at all."""
    draft = target.with_name(".draft")
    remove_copy(draft)
    draft.mkdir(parents=True)
    for file in _files_in(source):
        _link(file, draft / file.relative_to(source))
    draft.rename(target)


def remove_copy(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _copy_records(parent: Parent, target: Path) -> None:
    source = parent.folder.path
    for evaluation in [None, *evaluation_sets(source)]:
        for step, file in recorded_files(source, evaluation).items():
            if step <= parent.step:
                _link(file, target / file.relative_to(source))
    for file in source.glob(f"{IMAGES}/[!.]*"):  # Without a draft that the parent is writing.
        _link(file, target / IMAGES / file.name)
    if (source / "tasks.jsonl").is_file():
        shutil.copyfile(source / "tasks.jsonl", target / "tasks.jsonl")
    rows = [row for row in parent.folder.metrics() if row["step"] <= parent.step]
    (target / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    stage = parent.next_stage()
    (target / "config.yaml").write_text(yaml.safe_dump(stage.config, sort_keys=False), encoding="utf-8")
    (target / "run.json").write_text(json.dumps(stage.info), encoding="utf-8")


def _files_in(path: Path) -> list[Path]:
    return [file for file in [path, *sorted(path.rglob("*"))] if file.is_file()]


def _copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def _link(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), target)
    except OSError:  # Another disk, another owner, or a file system without links.
        _copy(file, target)


def _copies_of(run: Path, sweep: Path) -> Path:
    return sweep.expanduser() / SWEEP_PARENTS / f"{derive(str(run)) % 16**8:08x}"
