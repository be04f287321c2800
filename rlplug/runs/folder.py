"""Reads and writes the files of one run's folder, apart from its checkpoints."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import find_images_in
from rlplug.interfaces.secrets import mask_json
from rlplug.interfaces.types import Group, Turn
from rlplug.runs.changes import Stage
from rlplug.runs.format import read_config, read_info
from rlplug.runs.migrations import FORMAT
from rlplug.runs.records import evaluation_sets, recorded_files, rollout_file, rollout_lines
from rlplug.runs.stored_images import IMAGES, storing_images
from rlplug.runs.task_file import TaskFile


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        find_images_in(self.path / IMAGES)

    @cached_property
    def tasks(self) -> TaskFile:
        return TaskFile(self.path)

    def info(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return read_info(self.path)

    def config(self) -> dict[str, Any]:
        return read_config(self.path)

    def stage(self) -> Stage:
        """Both of those, from which the stages before a fork or a change follow."""
        return Stage(self.info(), self.config())

    def metrics(self, name: str = "metrics.jsonl") -> list[dict[str, float]]:
        """The whole lines of `metrics.jsonl`. A killed run may have left part of one."""
        file = self.path / name
        if not file.is_file():
            raise RlplugError(f"{file} is missing. Restore it, or put an empty file in its place.")
        lines = file.read_bytes().split(b"\n")[:-1]
        return [_metrics_row(line, file, number) for number, line in enumerate(lines, 1) if line.strip()]

    def begin(self, info: Mapping[str, Any], config: Mapping[str, Any], after_step: int, reported: bool = True) -> None:
        """Writes `run.json` and `config.yaml`, and drops the records of the steps after `after_step`.

        A new run passes -1, which keeps nothing. `reported` is False if that step's checkpoint came before its
        evaluation. The step's evaluation and row of metrics are then dropped too, since they will be written again.
        """
        last_row = after_step if reported else after_step - 1
        kept = []
        if after_step > 0:
            kept = [row for row in self.metrics() if row["step"] <= last_row]
        self.write_settings(info, config)
        write_atomically(self.path / "metrics.jsonl", (json.dumps(row) + "\n" for row in kept))
        _delete_after(recorded_files(self.path), after_step)
        for name in evaluation_sets(self.path):
            _delete_after(recorded_files(self.path, name), last_row)

    def write_settings(self, info: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        write_atomically(self.path / "run.json", [json.dumps({"format": FORMAT, **info}, indent=2), "\n"])
        write_atomically(self.path / "config.yaml", [yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)])

    def update_info(self, **changes: Any) -> None:
        write_atomically(self.path / "run.json", [json.dumps(self.info() | changes, indent=2), "\n"])

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(mask_json([json.dumps(row) + "\n"]))
            file.flush()
            os.fsync(file.fileno())

    def write_rollouts(
        self, step: int, groups: Sequence[Group], evaluation: str | None = None, generated: Mapping[Turn, Any] = {}
    ) -> None:
        """For an `evaluation` set, `generated` has what each turn held before the rewards ran."""
        file = rollout_file(self.path, step)
        if evaluation is not None:
            file = self.path / "eval" / evaluation / file.name
        file.parent.mkdir(parents=True, exist_ok=True)
        lines = rollout_lines(groups, step, self.tasks, generated)
        write_atomically(file, storing_images(self.path, mask_json(lines)))


def _delete_after(files: Mapping[int, Path], last_step: int) -> None:
    for step, file in files.items():
        if step > last_step:
            file.unlink()


def _metrics_row(line: bytes, file: Path, number: int) -> dict[str, float]:
    damaged = RlplugError(f"{file}, line {number} is not a step's metrics. Mend that line, or delete it.")
    try:
        row = json.loads(line)
    except ValueError as error:
        raise damaged from error
    if not isinstance(row, dict) or not isinstance(row.get("step"), int | float):
        raise damaged
    return row


def write_atomically(file: Path, parts: Iterable[str]) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("w", encoding="utf-8") as out:
        out.writelines(parts)
        out.flush()
        os.fsync(out.fileno())
    draft.replace(file)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise RlplugError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise RlplugError(f"{path} must hold KEY: VALUE settings.")
    return content
