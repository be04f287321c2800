"""The run folder: rlplug's stored format."""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from rlplug.config.compose import read_yaml
from rlplug.config.values import flatten
from rlplug.errors import RlplugError
from rlplug.runs.records import rollout_file, rollout_lines
from rlplug.stored import FORMAT, read_info
from rlplug.types import Group

MAY_CHANGE = re.compile(
    r"run_dir|resume|task\.(eval_)?path|trainer\.(steps|max_tokens|eval_every|checkpoint_every|keep_checkpoints)"
    r"|backend\.(device|shard|gradient_checkpointing|head_chunk_mb|cache_limit_mb)|sampler\.(batch_size|url|retries|weights_dir|max_requests|wait|max_gap)|tracker\..*|.*\.(timeout|key_variable)"
)
"""The keys that a resumed run may change: how long it runs, on what resources, and how it is reported.

A data file may move, since its content is checked apart.
"""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def info(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return read_info(self.path)

    def config(self) -> dict[str, Any]:
        return read_yaml(self.path / "config.yaml")

    def metrics(self) -> list[dict[str, float]]:
        """The whole lines of `metrics.jsonl`. A killed run may have left part of one."""
        *lines, _ = (self.path / "metrics.jsonl").read_bytes().split(b"\n")
        return [json.loads(line) for line in lines]

    def check_unchanged(self, config: Mapping[str, Any]) -> None:
        was, now = flatten(self.config()), flatten(config)
        keys = [key for key in was if was[key] != now.get(key) and not MAY_CHANGE.fullmatch(key)]
        # An option added since the run began is no change, but a further section is, such as a reward.
        sections = {key.rpartition(".")[0] for key in was}
        keys += [key for key in now if key.rpartition(".")[0] not in sections and not MAY_CHANGE.fullmatch(key)]
        if keys:
            changes = "; ".join(f"{key}: {was.get(key)!r} -> {now.get(key)!r}" for key in keys[:6])
            raise RlplugError(f"The config differs from {self.path}'s ({changes}). Undo that, or use a new run_dir.")

    def begin(self, info: Mapping[str, Any], config: Mapping[str, Any], after_step: int) -> None:
        """Describes the run, and drops the records of steps that will be taken again."""
        kept = [row for row in self.metrics() if row["step"] <= after_step] if after_step > 0 else []
        write_atomically(self.path / "run.json", [json.dumps({"format": FORMAT, **info}, indent=2), "\n"])
        write_atomically(self.path / "config.yaml", [yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)])
        write_atomically(self.path / "metrics.jsonl", (json.dumps(row) + "\n" for row in kept))
        for file in [*self.path.glob("rollouts/step-*"), *self.path.glob("eval/*/step-*")]:
            if int(file.stem.removeprefix("step-")) > after_step:
                file.unlink()

    def update_info(self, **changes: Any) -> None:
        write_atomically(self.path / "run.json", [json.dumps(self.info() | changes, indent=2), "\n"])

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def write_rollouts(self, step: int, groups: Sequence[Group], evaluation: str | None = None) -> None:
        file = rollout_file(self.path, step)
        if evaluation is not None:
            file = self.path / "eval" / evaluation / file.name
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, rollout_lines(groups, step))


def write_atomically(file: Path, parts: Iterable[str]) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("w", encoding="utf-8") as out:
        out.writelines(parts)
        out.flush()
        os.fsync(out.fileno())
    draft.replace(file)


def is_used(path: Path) -> bool:
    return any(not entry.name.startswith(".") for entry in path.iterdir())


def error_file(job: Path) -> Path:
    """Where a sweep records why a job failed. It is not in the job's folder, which may not exist."""
    return job.with_name(f"{job.name}.error")


def sweep_errors(root: Path) -> dict[Path, str]:
    """Each such file, with the cause from its first line."""
    files = sorted(root.glob("*.error")) if (root / "multirun.yaml").is_file() else []
    return {file: file.read_text(encoding="utf-8").partition("\n")[0] for file in files if file.is_file()}


def fresh_path() -> Path:
    """Creates an unused folder under `runs/`."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for number in count(1):
        path = Path("runs", stamp if number == 1 else f"{stamp}_{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


@contextmanager
def claim(path: Path, resume: bool, wait: bool = False) -> Iterator[RunFolder]:
    """Holds the folder for this process. If nothing gets written, no folder is left."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise RlplugError(f"Cannot use {path} as run_dir ({error.strerror}). Choose another folder.") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise RlplugError(f"Another run is using {path}. Wait for it, or choose another run_dir.") from None
        if is_used(path) and not resume:
            raise RlplugError(f"{path} is not empty. Add resume=true to continue its run, or choose another run_dir.")
        try:
            yield RunFolder(path)
        finally:
            if not any(path.iterdir()):
                path.rmdir()
    finally:
        os.close(descriptor)
