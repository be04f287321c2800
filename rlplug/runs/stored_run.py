"""`rlplug.load`: a run for notebooks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlplug.runs.curves import curves_png
from rlplug.runs.evaluation_folder import is_evaluation
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import evaluation_sets, read_records, recorded_files
from rlplug.runs.stored_images import stored_image
from rlplug.runs.task_file import TaskFile

if TYPE_CHECKING:
    from pandas import DataFrame

PER_TOKEN = ("prompt_ids", "ids", "sampler_logprobs")


@dataclass(frozen=True)
class StoredRun:
    """A run's folder, or that of `rlplug eval --out`, finished or not. Each attribute is read afresh."""

    run_dir: Path

    @property
    def config(self) -> dict[str, Any]:
        """The content of `config.yaml`."""
        return RunFolder(self.run_dir).config()

    @property
    def info(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return RunFolder(self.run_dir).info()

    @property
    def metrics(self) -> DataFrame:
        """A row for each step."""
        return _frame(RunFolder(self.run_dir).metrics())

    @property
    def rollouts(self) -> DataFrame:
        """A row for each turn (completion) that training generated.

        In the folder of an evaluation, these are the turns of all its sets, with the set's name in the column `set`.
        """
        if not is_evaluation(self.run_dir):
            return self.turns()
        rows = []
        for name in evaluation_sets(self.run_dir):
            rows += [{"set": name} | row for row in self._rows(None, name, tokens=False)]
        return _frame(rows)

    def turns(
        self, steps: Iterable[int] | None = None, evaluation: str | None = None, tokens: bool = False
    ) -> DataFrame:
        """`rollouts` of some steps, or those of an evaluation set, such as "held_out".

        Each named reward is a column `reward/NAME`. `tokens` adds the ids and the log-probs, which take most memory.
        A turn with images in its context has their files in `images`.
        """
        return _frame(self._rows(steps, evaluation, tokens))

    def _rows(self, steps: Iterable[int] | None, evaluation: str | None, tokens: bool) -> list[dict[str, Any]]:
        files = recorded_files(self.run_dir, evaluation)
        chosen = files.keys() if steps is None else files.keys() & set(steps)
        tasks = TaskFile(self.run_dir)
        rows = []
        for step in sorted(chosen):
            rows += [_row(record, tokens, self.run_dir) for record in read_records(files[step], tasks)]
        return rows

    def _repr_png_(self) -> bytes | None:
        """The learning curves, which Jupyter shows."""
        return curves_png(RunFolder(self.run_dir).metrics())


def load(run: str | Path) -> StoredRun:
    """A run's config, and its metrics and rollouts as data frames."""
    path = Path(run).expanduser()
    RunFolder(path).info()  # Raises unless the folder is a run.
    return StoredRun(path.absolute())


def _row(record: dict[str, Any], tokens: bool, run_dir: Path) -> dict[str, Any]:
    task = record.pop("task")
    rewards = record.pop("rewards")
    record.pop("before_rewards", None)
    row = {name: value for name, value in record.items() if tokens or name not in PER_TOKEN}
    for name, value in rewards.items():
        row[f"reward/{name}"] = value
    row["task_id"] = task["id"]
    for name in ("prompt", "answer", "data", "source"):
        row[name] = task.get(name)
    if "images" in record:
        row["images"] = [stored_image(run_dir, digest) for digest in record["images"]]
    row["length"] = len(record["ids"])
    return row


def _frame(rows: list[dict[str, Any]]) -> DataFrame:
    from pandas import DataFrame

    return DataFrame(rows)
