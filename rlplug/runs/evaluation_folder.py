"""The folder that `rlplug eval --out` writes. It is a run's folder without training rollouts or checkpoints.

`metrics.jsonl` has a row for each evaluated step, and `config.yaml` the run's config as the evaluation changed it.
`run.json` is the run's, with a further key, `evaluation`. `training.jsonl` has what training measured, so that the
folder can be compared after the run is gone. `progress/` holds what a killed evaluation continues from.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.runs.component_state import read_state, write_state
from rlplug.runs.folder import RunFolder, write_atomically
from rlplug.runs.records import by_step

EVALUATION = "evaluation"
"""The key in `run.json` that marks such a folder."""
TRAINED_WITH = "trained_with"
"""The run's own value of each setting that the evaluation has replaced."""
TRAINING_METRICS = "training.jsonl"
PROGRESS = "progress"
Row = dict[str, float]


def is_evaluation(path: Path) -> bool:
    return (path / "run.json").is_file() and EVALUATION in RunFolder(path).info()


def refuse_evaluation(path: Path) -> None:
    """For commands that need a run's weights."""
    if is_evaluation(path):
        raise RlplugError(
            f"{path} is an evaluation, and has no weights. Name a run. "
            f"To grade its completions again, use rlplug eval {path} --regrade."
        )


def training_rows(folder: RunFolder) -> list[Row]:
    """What training measured, from a run's folder or from that of its evaluation."""
    if is_evaluation(folder.path):
        return folder.metrics(TRAINING_METRICS)
    rows = []
    for row in folder.metrics():
        trained = {name: value for name, value in row.items() if not name.startswith(("eval/", "time/eval"))}
        if trained.keys() != {"step"}:
            rows.append(trained)
    return rows


def write_rows(file: Path, rows: Sequence[Mapping[str, float]]) -> None:
    write_atomically(file, (json.dumps(row) + "\n" for row in sorted(rows, key=lambda row: row["step"])))


def as_a_run(folder: RunFolder) -> tuple[dict[str, Any], list[Row]]:
    """An evaluation's config and metrics, as those of the run that it measures.

    The seed is the one that trained, since evaluating a model under another seed makes no independent run.
    """
    config = folder.config() | {"seed": folder.info()[EVALUATION]["seed"]}
    scores = folder.metrics()
    if not scores:
        return config, []
    rows = {row["step"]: row for row in training_rows(folder) if row["step"] <= scores[-1]["step"]}
    for row in scores:
        rows[row["step"]] = rows.get(row["step"], {}) | row
    return config, [rows[step] for step in sorted(rows)]


def settings_of_the_weights(record: Mapping[str, Any], step: float | None) -> dict[str, Any]:
    """What tells the evaluated weights of two methods apart, beyond the config. `record` is that in `run.json`."""
    checkpoint: str | float | None = step
    if record["run"] is None:
        checkpoint = "none"
    elif step == record["final_step"]:  # Runs of one method may end at different steps, as under a token budget.
        checkpoint = "last"
    return {"checkpoint": checkpoint} | {f"{TRAINED_WITH}.{key}": was for key, was in record[TRAINED_WITH].items()}


def steps_in_progress(folder: Path) -> list[int]:
    """The steps of which something has been saved in `progress/`."""
    return [step for step, path in by_step(folder.glob(f"{PROGRESS}/step-*")).items() if any(path.glob("*/[!.]*"))]


@dataclass(frozen=True)
class Progress:
    """The finished parts of one step's evaluation, by set and by name. Each appears whole or not at all."""

    path: Path

    @classmethod
    def of(cls, folder: Path, step: int) -> "Progress":
        return cls(folder / PROGRESS / f"step-{step:06d}")

    def read(self, set_name: str, part: str) -> dict[str, Any] | None:
        folder = self.path / set_name / part
        if not folder.is_dir():
            return None
        try:
            return read_state(folder)
        except (OSError, ValueError, LookupError, SafetensorError) as error:
            raise RlplugError(f"{folder} is damaged ({first_line(error):.200}). Delete it to redo it.") from error

    def write(self, set_name: str, part: str, content: Mapping[str, Any]) -> None:
        draft = self.path / set_name / ".draft"
        if draft.exists():
            shutil.rmtree(draft)
        draft.mkdir(parents=True)
        try:
            write_state(draft, content, run_dir=self.path.parents[1])
        except SafetensorError as error:
            raise RlplugError(f"Cannot write in {self.path} ({error}). Free some space, and run this again.") from error
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        draft.rename(draft.with_name(part))

    def discard(self, part: str) -> None:
        """Deletes that part of every set."""
        for folder in list(self.path.glob(f"*/{part}")):
            draft = folder.with_name(".draft")
            if draft.exists():
                shutil.rmtree(draft)
            shutil.rmtree(folder.rename(draft))  # So that no half-deleted part can be found.

    def remove(self) -> None:
        """Call it once the step's row is recorded, after which nothing reads its parts."""
        if self.path.exists():
            shutil.rmtree(self.path)
        if self.path.parent.exists() and not any(self.path.parent.iterdir()):
            self.path.parent.rmdir()
