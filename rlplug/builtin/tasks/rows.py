from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlplug import Config, RlplugError
from rlplug.builtin.tasks.file import File


@dataclass
class Rows(File):
    """Rows given from Python: a `datasets.Dataset`, a pandas or polars data frame, or a list of dictionaries."""

    may_change = ("rows", "eval_rows")  # The same rows may come in another object. Their tasks are checked apart.

    # What says where a file's rows are is no option here.
    path: Path | None = field(default=None, init=False)
    dataset: str | None = field(default=None, init=False)
    subset: str | None = field(default=None, init=False)
    split: str = field(default="train", init=False)
    eval_split: str | None = field(default=None, init=False)

    rows: Any = field(default=None, kw_only=True, repr=False, compare=False)
    eval_rows: Any = field(default=None, kw_only=True, repr=False, compare=False)
    """Rows to evaluate on, in place of a held-out part."""

    def row_origins(self) -> tuple[Any, Any]:
        key = self.config_key or "task"
        # In a stored config, a label stands where the object was.
        if self.rows is None or isinstance(self.rows, str):
            call = "task=data" if key == "task" else f'**{{"{key}.rows": data}}'
            raise RlplugError(
                f"{key}=rows takes its rows from Python, and a run does not store them. Give them in each call, also "
                f"to resume or evaluate: rlplug.train({call}, ...). From the command line, use {key}=file."
            )
        if isinstance(self.eval_rows, str):
            raise RlplugError(f"A run does not store {key}.eval_rows. Give them again from Python.")
        return self.rows, self.eval_path if self.eval_rows is None else self.eval_rows

    def check(self, config: Config) -> None:
        super().check(config)
        if self.eval_rows is not None and self.eval_path is not None:
            raise RlplugError(f"Set {self.config_key}.eval_rows or {self.config_key}.eval_path, but not both.")
