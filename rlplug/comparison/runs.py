"""Finds runs, and groups them by what differs between their configs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import TYPE, flatten, within
from rlplug.runs.folder import RunFolder
from rlplug.runs.run_dirs import sweep_errors
from rlplug.toolkit.paths import existing_path

Settings = dict[str, str]
ABSENT = "-"


@dataclass(frozen=True)
class Run:
    path: Path
    info: dict[str, Any]
    sections: dict[str, Any]
    """Its config."""
    metrics: list[dict[str, float]]

    @cached_property
    def config(self) -> dict[str, Any]:
        """By dotted key."""
        return flatten(self.sections)

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def data(self) -> str:
        """Equal for runs with the same tasks."""
        return json.dumps(self.info["data"]["hashes"])

    def series(self, metric: str) -> list[dict[str, float]]:
        return [row for row in self.metrics if metric in row]

    def total(self, metric: str) -> float:
        return sum(row[metric] for row in self.series(metric))


def load_runs(folders: Sequence[str | Path]) -> tuple[list[Run], dict[Path, str]]:
    """The finished runs, and why each other one is left out."""
    runs, left_out, seen = [], {}, set()
    for folder in folders:
        if not (found := list(_search(existing_path(folder, "FOLDER")))):
            raise RlplugError(f"{folder} holds no runs. Give the folders of runs or sweeps.")
        for path, cause in found:
            if path.resolve() not in seen:
                seen.add(path.resolve())
                if isinstance(run := _load(path, cause), Run):
                    runs.append(run)
                else:
                    left_out[path] = run
    return runs, left_out


def _search(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each run's folder, with its sweep's record of its failure."""
    if (folder / "run.json").is_file():
        yield folder, None
    elif folder.is_dir():
        errors = {file.with_suffix(""): cause for file, cause in sweep_errors(folder).items()}
        yield from errors.items()
        for inner in sorted(folder.iterdir()):
            if not inner.name.startswith(".") and inner not in errors:
                yield from _search(inner)


def _load(path: Path, cause: str | None) -> Run | str:
    folder = RunFolder(path)
    try:
        info = folder.info() if (path / "run.json").is_file() else {"status": "failed"}
        if info["status"] == "finished":
            return Run(path, info, folder.config(), folder.metrics())
    except (RlplugError, OSError, ValueError, KeyError) as error:
        return f"unreadable: {error}"
    return f"failed: {cause}" if cause else {"running": "running, or killed"}.get(info["status"], str(info["status"]))


def settings_of(runs: Sequence[Run]) -> list[Settings]:
    """For each run, the keys that can change a result and that differ among the runs."""
    tied_seeds = all(run.config["task.seed"] == run.seed for run in runs)
    hashes = {run.config.get("task.path"): run.data for run in runs}
    may_change = {key for run in runs for key in run.info["may_change"]}
    own_data = len(set(hashes.values())) > 1

    def counts(key: str) -> bool:
        if key in ("seed", "task.seed"):
            return key == "task.seed" and not tied_seeds
        is_length = key in ("trainer.steps", "trainer.token_budget")
        return is_length or (own_data and key == "task.path") or not within(key, may_change)

    keys = dict.fromkeys(key for run in runs for key in run.config if counts(key))
    rows = [{key: written(run.config[key]) if key in run.config else ABSENT for key in keys} for run in runs]
    differing = [key for key in keys if len({row[key] for row in rows}) > 1]
    return [{key: row[key] for key in differing} for row in rows]


def grouped(runs: Sequence[Run]) -> dict[str, tuple[Settings, list[Run]]]:
    """Runs that differ only in their seed, under labels of as few keys as tell the groups apart."""
    groups = defaultdict(list)
    for run, settings in zip(runs, settings_of(runs), strict=True):
        groups[tuple(settings.items())].append(run)
    rows = [dict(items) for items in groups]

    def kinds(keys: list[str]) -> int:
        return len({tuple(row[key] for key in keys) for row in rows})

    # What was swept comes first, then presets, then components, since each of those explains the keys after it.
    swept = {part.partition("=")[0] for run in runs for part in run.path.name.split(",") if "=" in part}
    chosen: list[str] = []
    for key in sorted(
        rows[0], key=lambda k: (typed(k) not in swept, k not in ("experiment", "algorithm"), k == typed(k))
    ):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    labels = [" ".join(f"{typed(key)}={row[key]}" for key in chosen if row[key] != ABSENT) or "all" for row in rows]
    return dict(sorted(zip(labels, zip(rows, groups.values(), strict=True), strict=True), key=lambda item: item[0]))


def typed(key: str) -> str:
    """A key as an override has it."""
    return key.removesuffix(f".{TYPE}")


def written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
