"""Finds runs, and groups them by what differs between their configs."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property
from math import isclose
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import TYPE, flatten, within
from rlplug.runs.changes import Change, Stage, first_seed
from rlplug.runs.evaluation_folder import EVALUATION, as_a_run, settings_of_the_weights
from rlplug.runs.folder import RunFolder
from rlplug.runs.run_dirs import find_runs, is_running
from rlplug.toolkit.paths import existing_path

Settings = dict[str, str]
"""Config values as text, by dotted key."""
ABSENT = "-"
"""Stands for a key that a run's config does not have."""
EARLIER = "until_step_"
"""Starts the name of a setting such as `until_step_200.trainer.lr`: the value before a fork or a change."""
_NUMBER = re.compile(r"((?:(?<==)-)?[0-9]+\.?[0-9]*(?:e[+-]?[0-9]+)?)")


@dataclass(frozen=True)
class Run:
    path: Path
    info: dict[str, Any]
    """The content of `run.json`."""
    sections: dict[str, Any]
    """The config, as nested sections."""
    metrics: list[dict[str, float]]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config, by dotted key."""
        config = flatten(self.sections)
        if self.evaluation:
            config |= settings_of_the_weights(self.evaluation, self.metrics[-1]["step"] if self.metrics else None)
        return config

    @property
    def seed(self) -> int:
        """The seed that the whole run began with. A fork's is its parent's, whichever it went on with."""
        return first_seed(self.stage) if self.changes else self.last_seed

    @property
    def last_seed(self) -> int:
        return int(self.config["seed"])

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """For the folder of `rlplug eval --out`, its record of the run (see `runs/evaluation_folder.py`)."""
        return self.info.get(EVALUATION)

    @property
    def changes(self) -> list[Change]:
        """Where it was forked, or resumed with other options (see `runs/changes.py`)."""
        return list(self.info.get("changes", []))

    @property
    def change_steps(self) -> list[int]:
        return sorted({change["after_step"] for change in self.changes})

    @property
    def stage(self) -> Stage:
        return Stage(self.info, self.sections)

    def stages(self) -> list["Run"]:
        """The run under each config that it has had, up to the present one."""
        return [*(self._under(self.stage.after(count)) for count in range(len(self.changes))), self]

    def in_training(self, step: float) -> "Run":
        """The run under the config with which it took a step."""
        return self._under(self.stage.in_training(step)) if self.changes else self

    def in_evaluation(self, step: float) -> "Run":
        """The run under the config with which it evaluated a step."""
        if self.evaluation and not self.evaluation["sampled_in_training"]:
            return self
        return self._under(self.stage.in_evaluation(step)) if self.changes else self

    def _under(self, stage: Stage) -> "Run":
        return replace(self, info=stage.info, sections=stage.config)

    @property
    def data(self) -> str:
        """A fingerprint that is equal for runs with the same tasks."""
        return json.dumps(self.info["data"]["hashes"])

    @cached_property
    def results(self) -> list[dict[str, float]]:
        """The metrics without those of time and memory, which differ even between two repeats of a run."""
        return [{name: value for name, value in row.items() if not is_resource(name)} for row in self.metrics]

    @cached_property
    def trajectory(self) -> list[dict[str, float]]:
        """What training measured at each step, or all results if the run made no update.

        Evaluation is left out, since it samples by the seed even from a model that the seed has not changed.
        """
        if not self.series("grad_norm"):
            return self.results
        return [{name: value for name, value in row.items() if not name.startswith("eval/")} for row in self.results]

    def repeats(self, other: "Run") -> bool:
        """Whether both trained the same model, as when the seed decides nothing in SFT."""
        if len(self.trajectory) != len(other.trajectory):
            return False
        if not any(name.endswith(("loss", "length/mean")) for row in self.trajectory for name in row):
            return False  # Rewards alone are coarse enough to be equal by chance.
        return all(map(are_close, self.trajectory, other.trajectory))

    def series(self, metric: str) -> list[dict[str, float]]:
        return [row for row in self.metrics if metric in row]

    def ends_with(self, metric: str) -> bool:
        """Whether its last step has the metric. If not, the run is no part of its method's result."""
        return bool(self.metrics) and metric in self.metrics[-1]

    def total(self, metric: str) -> float:
        return sum(row[metric] for row in self.series(metric))


@cache
def is_resource(metric: str) -> bool:
    """Whether a metric is one of time or memory, such as `time/step` or `eval/time/sample`."""
    return not {"time", "memory"}.isdisjoint(metric.split("/")[:-1])


def are_close(ours: Mapping[str, float], theirs: Mapping[str, float]) -> bool:
    """Whether the metrics that two rows share are equal up to rounding, which on a GPU varies from run to run."""
    shared = ours.keys() & theirs.keys()
    return all(isclose(ours[name], theirs[name], rel_tol=1e-3, abs_tol=1e-6) for name in shared)


def load_runs(folders: Sequence[str | Path]) -> tuple[list[Run], dict[Path, str]]:
    """The finished runs, and why each other one is left out."""
    runs = []
    left_out = {}
    seen = set()
    for folder in folders:
        found = list(find_runs(existing_path(folder, "FOLDER")))
        if not found:
            raise RlplugError(f"{folder} holds no runs. Give the folders of runs or sweeps.")
        for path, cause in found:
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            loaded = _load(path, cause)
            if isinstance(loaded, Run):
                runs.append(loaded)
            else:
                left_out[path] = loaded
    return runs, left_out


def read_run(folder: RunFolder) -> Run:
    """A run, or the folder of `rlplug eval --out` as the run that it measures."""
    info = folder.info()
    if EVALUATION in info:
        return Run(folder.path, info, *as_a_run(folder))
    return Run(folder.path, info, folder.config(), folder.metrics())


def _load(path: Path, cause: str | None) -> Run | str:
    """The run if it has finished, and else why it is left out."""
    folder = RunFolder(path)
    try:
        info = folder.info() if (path / "run.json").is_file() else {"status": "failed"}
        if info["status"] == "finished":
            return read_run(folder)
    except (RlplugError, OSError, ValueError, KeyError) as error:
        return f"unreadable: {error}"
    return status_of(path, info["status"], cause)


def status_of(path: Path, recorded: str, cause: str | None) -> str:
    """What has become of a run. `recorded` is its status in `run.json`, and `cause` its sweep's record of a failure."""
    if recorded == "finished" or (recorded == "running" and is_running(path)):
        return recorded
    if cause:
        return f"failed: {cause}"
    if recorded != "running":
        return recorded
    last_write = max(file.stat().st_mtime for file in (path / "run.json", path / "metrics.jsonl") if file.is_file())
    return f"stopped after {datetime.fromtimestamp(last_write).astimezone():%Y-%m-%d %H:%M %Z}"


def settings_of(runs: Sequence[Run]) -> list[Settings]:
    """For each run, the keys that can change a result and that differ among the runs, now or before a change."""
    task_seed_follows_seed = all(run.config["task.seed"] == run.seed for run in runs)
    data_by_path = {run.config.get("task.path"): run.data for whole in runs for run in whole.stages()}
    paths_differ_in_data = len(set(data_by_path.values())) > 1
    # The keys that a resumed run may set differently. Most decide resources, and not results.
    may_change = {key for run in runs for key in run.info["may_change"]}

    def counts(key: str) -> bool:
        if key in ("seed", "fork"):
            return False
        if key == "task.seed":
            return not task_seed_follows_seed
        # A resumed run may change these, and yet they change its result.
        if key in ("trainer.steps", "trainer.token_budget") or (key == "task.path" and paths_differ_in_data):
            return True
        return not within(key, may_change)

    keys = dict.fromkeys(key for run in runs for key in run.config if counts(key))
    rows = [{key: written(run.config[key]) if key in run.config else ABSENT for key in keys} for run in runs]
    for step in sorted({step for run in runs for step in run.change_steps}):
        earlier = [_training_settings(run.in_training(step)) for run in runs]
        changed: dict[str, None] = {}
        for run, then in zip(runs, earlier, strict=True):
            now = _training_settings(run)
            changed |= {key: None for key in then | now if counts(key) and then.get(key) != now.get(key)}
        for row, then in zip(rows, earlier, strict=True):
            row |= {f"{EARLIER}{step}.{key}": then.get(key, ABSENT) for key in changed}
    differing = [key for key in rows[0] if len({row[key] for row in rows}) > 1]
    return [{key: row[key] for key in differing} for row in rows]


def _training_settings(run: Run) -> Settings:
    """The keys that decide what a step does to the weights. The number of steps does so only through a decay."""
    ignored = ["eval", "trainer.token_budget"]
    if run.config["trainer.schedule"] == "constant":
        ignored.append("trainer.steps")
    return {key: written(value) for key, value in run.config.items() if not within(key, ignored)}


def grouped(runs: Sequence[Run]) -> dict[str, tuple[Settings, list[Run]]]:
    """Runs that differ only in their seed, under labels of as few keys as tell the groups apart."""
    groups = defaultdict(list)
    for run, settings in zip(runs, settings_of(runs), strict=True):
        groups[tuple(settings.items())].append(run)
    rows = [dict(items) for items in groups]

    def distinct(keys: list[str]) -> int:
        """How many of the groups these keys tell apart."""
        return len({tuple(row[key] for key in keys) for row in rows})

    # A sweep names each run's folder from the values that it varies, as in `loss=sapo,seed=1`.
    swept = {part.partition("=")[0] for run in runs for part in run.path.name.split(",") if "=" in part}

    def priority(key: str) -> tuple[bool, bool, bool, bool]:
        """What was swept comes first, then presets, then components, since each explains the keys after it."""
        is_preset = key.rpartition(".")[2] in ("experiment", "algorithm")
        return key.startswith(EARLIER), typed(key) not in swept, not is_preset, key == typed(key)

    chosen: list[str] = []
    for key in sorted(rows[0], key=priority):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    labelled = {}
    for row, members in zip(rows, groups.values(), strict=True):
        label = " ".join(f"{typed(key)}={row[key]}" for key in chosen if row[key] != ABSENT)
        labelled[label or "all"] = row, members
    return {label: labelled[label] for label in sorted(labelled, key=in_numeric_order)}


def in_numeric_order(label: str) -> list[str | float]:
    """A key that sorts `lr=1e-05` before `lr=0.0001`, and `steps=8` before `steps=16`."""
    parts = _NUMBER.split(label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def typed(key: str) -> str:
    """A key as users type it: `loss` for `loss.type`."""
    return key.removesuffix(f".{TYPE}")


def written(value: Any) -> str:
    """A value as an override would have it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
