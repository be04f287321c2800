import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from rlplug import Config, Group, RlplugError, Runtime, Tracker, hookimpl, option

logger = logging.getLogger(__name__)
COLUMNS = ["step", "set", "task", "role", "prompt", "completion", "reward"]


@dataclass
class WandB(Tracker):
    """Weights & Biases. Without a key or a connection, the run is recorded offline and training goes on."""

    project: str = "rlplug"
    entity: str | None = None
    name: str | None = None
    """By default the run folder's, which in a sweep is the job's overrides."""
    group: str | None = None
    """By default the name of the sweep's folder."""
    tags: list[str] = field(default_factory=list)
    mode: Literal["online", "offline"] | None = None
    """By default, as W&B itself is set."""
    completions: int = option(8, at_least=0)
    """How many episodes of each set a table shows."""
    upload_checkpoint: bool = False
    """Whether the final checkpoint becomes an artifact."""
    timeout: float = option(30.0, above=0)
    """Seconds to wait for the server, at the start and at the end."""
    _run: Any = field(default=None, init=False, repr=False)
    _rows: list[list[Any]] = field(default_factory=list, init=False, repr=False)

    def check(self, config: Config) -> None:
        if self.upload_checkpoint and not config.trainer.checkpoint_every:
            raise RlplugError("tracker.upload_checkpoint needs a checkpoint. Set trainer.checkpoint_every above 0.")

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with _surviving("start", "so it records offline. Upload the run later with `wandb sync`"):
            self._run = self._start(runtime.run_dir, self.mode)
        if self._run is None:
            with _surviving("start offline", "so only the run folder is written"):
                import wandb

                wandb.teardown()  # Its service would hand a run of the same id to the start that is stuck.
                self._run = self._start(runtime.run_dir, "offline")

    @hookimpl
    def rlplug_evaluation(self, runtime: Runtime, name: str, groups: Sequence[Group]) -> None:
        self._rows += self._table_rows(runtime, name, groups)

    @hookimpl
    def rlplug_step_end(self, runtime: Runtime, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        rows, self._rows = self._rows, []
        if rows or runtime.step % 10 == 0 or runtime.step == runtime.config.trainer.steps:
            rows += self._table_rows(runtime, "train", groups)
        if self._run is not None:
            with _surviving("log a step"):
                import wandb

                table = {"completions": wandb.Table(columns=list(COLUMNS), data=rows)} if rows else {}
                self._run.log({**metrics, **table}, step=self._next_row(runtime), commit=True)

    @hookimpl
    def rlplug_run_end(self, runtime: Runtime, status: str) -> None:
        if self._run is None:
            return
        if self.upload_checkpoint and status == "finished":
            with _surviving("take the checkpoint"):
                last = max(runtime.run_dir.glob("checkpoints/step-*"))
                self._run.log_artifact(str(last), name=f"checkpoint-{self._run.id}", type="model")
        with _surviving("finish"):
            self._run.finish(exit_code={"finished": 0, "interrupted": 130}.get(status, 1))
        self._run = None

    def _start(self, folder: Path, mode: Literal["online", "offline"] | None) -> Any:
        import wandb

        folder = folder.resolve()
        if not (id_file := folder / "wandb" / "run-id").exists():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(8), encoding="utf-8")
        mode_in_force = mode or wandb.setup().settings.mode
        online = mode_in_force in ("online", "shared", "run")
        if online and not wandb.login(prompt=False, verify=False):
            raise PermissionError("there is no API key; get one with `wandb login`")
        info = json.loads((folder / "run.json").read_bytes())
        versions = {key: info[key] for key in ("packages", "plugins", "hardware")}
        in_sweep = (folder.parent / "multirun.yaml").is_file()
        run = wandb.init(
            project=self.project,
            entity=self.entity,
            name=self.name or folder.name,
            group=self.group or (folder.parent.name if in_sweep else None),
            tags=self.tags,
            config=yaml.safe_load((folder / "config.yaml").read_bytes()) | versions,
            dir=folder,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow" if online else None,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, init_timeout=self.timeout, finish_timeout=self.timeout),
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    def _next_row(self, runtime: Runtime) -> int:
        """W&B drops a row whose own `_step` does not rise, and a resumed run repeats the steps after its checkpoint.

        So that number only counts rows, across all starts, and charts are drawn against the metric `step`.
        """
        file = runtime.run_dir / "wandb" / "next-row"
        counted = file.read_text(encoding="utf-8") if file.exists() else ""
        # Without a count, as for a run that an older version began, only the server knows.
        row = max(runtime.step, int(counted or (self._run.resumed and self._run.step)))
        file.write_text(str(row + 1), encoding="utf-8")
        return row

    def _table_rows(self, runtime: Runtime, name: str, groups: Sequence[Group]) -> list[list[Any]]:
        turns = [turn for group in groups[: self.completions] for turn in group.episodes()[0]]
        prompts = [runtime.decode(turn.prompt_ids) if runtime.tokenizer else "" for turn in turns]
        pairs = zip(turns, prompts, strict=True)
        return [[runtime.step, name, t.task.id, t.role, prompt, t.text, t.reward] for t, prompt in pairs]


@contextmanager
def _surviving(what: str, consequence: str = "and training goes on") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The run folder has everything, so no fault of the tracker's is worth a run.
        logger.warning("W&B could not %s (%.160s), %s.", what, " ".join(str(error).split()), consequence)
