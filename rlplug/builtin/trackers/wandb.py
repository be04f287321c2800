import logging
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlplug import Config, Image, RlplugError, Runtime, hookimpl, option
from rlplug.builtin.trackers.base import (
    COLUMNS,
    BuiltInTracker,
    Metrics,
    Sample,
    recorded_steps,
    reported_config,
    sweep_name,
)

logger = logging.getLogger(__name__)
EXIT_CODES = {"finished": 0, "interrupted": 130, "failed": 1}
LONGEST_SIDE = 768
"""Of an image in the table of completions, in pixels."""


@dataclass
class WandB(BuiltInTracker):
    """Weights & Biases. Without a key or a connection, the run is recorded offline and training goes on.

    A resumed run keeps its W&B run. Charts use the metric `step` as their x axis, so steps that a resumed run repeats
    are logged a second time.
    """

    project: str = "rlplug"
    entity: str | None = None
    name: str | None = None
    """By default the run folder's name, which in a sweep is made of the job's overrides."""
    group: str | None = None
    """By default the name of the sweep's folder."""
    tags: list[str] = field(default_factory=list)
    mode: Literal["online", "offline"] | None = None
    """By default, W&B's own setting, such as `WANDB_MODE`."""
    upload_checkpoint: bool = False
    """Whether the final checkpoint becomes an artifact. Its upload is waited for, however long it takes."""
    timeout: float = option(30.0, above=0)
    """Seconds to wait for the server, at the start and at the end."""
    _run: Any = field(default=None, init=False, repr=False)
    _row_file: Path = field(default=Path(), init=False, repr=False)

    def check(self, config: Config) -> None:
        super().check(config)
        if self.upload_checkpoint and not config.trainer.checkpoint_every:
            raise RlplugError("tracker.upload_checkpoint needs a checkpoint. Set trainer.checkpoint_every above 0.")

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        excepthook = sys.excepthook
        self._row_file = runtime.run_dir / "wandb" / "next-row"
        is_new = not self._row_file.exists()
        with _warn_on_error("start", "so it records offline. Upload the run later with `wandb sync`"):
            self._run = self._start(runtime.run_dir, self.mode)
        if self._run is None:
            with _warn_on_error("start offline", "so only the run folder is written"):
                import wandb

                wandb.teardown()  # Stops W&B's service, which still holds the online start that hangs.
                self._run = self._start(runtime.run_dir, "offline")
        sys.excepthook = excepthook  # W&B has installed its own, which prints tracebacks with their secrets.
        if is_new:  # The run may have begun without W&B.
            for metrics in recorded_steps(runtime.run_dir).values():
                self.report(metrics, samples=[])

    def report(self, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if self._run is None:
            return
        with _warn_on_error("log a step"):
            row: dict[str, Any] = dict(metrics)
            if samples:
                row["completions"] = _table(samples)
            self._run.log(row, step=self._next_row(int(metrics["step"])), commit=True)

    @hookimpl(trylast=True)  # The other trackers need not wait for an upload, nor lose their end to Ctrl-C during it.
    def rlplug_run_end(self, runtime: Runtime, status: str) -> None:
        if self._run is None:
            return
        if self.upload_checkpoint and status == "finished":
            self._upload(max(runtime.run_dir.glob("checkpoints/step-*")))
        with _warn_on_error("finish", "so upload the rest with `wandb sync`"):
            self._run.finish(exit_code=EXIT_CODES[status])
        self._run = None

    def _upload(self, checkpoint: Path) -> None:
        with _warn_on_error("take the checkpoint", f"so it is only in {checkpoint}"):
            artifact = self._run.log_artifact(str(checkpoint), name=f"checkpoint-{self._run.id}", type="model")
            if not self._run.offline and not self._run.disabled:
                logger.info("Uploading the checkpoint to W&B.")
                artifact.wait()  # `finish` would give up on it after `timeout`.

    def _start(self, folder: Path, mode: Literal["online", "offline"] | None) -> Any:
        import wandb

        folder = folder.resolve()
        id_file = folder / "wandb" / "run-id"  # A resumed run continues the same W&B run.
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(8), encoding="utf-8")
        mode_in_force = mode or wandb.setup().settings.mode
        online = mode_in_force in ("online", "shared", "run")
        if online and not wandb.login(prompt=False, verify=False):
            raise PermissionError("there is no API key; get one with `wandb login`")
        run = wandb.init(
            project=self.project,
            entity=self.entity,
            name=self.name or folder.name,
            group=self.group or sweep_name(folder),
            tags=self.tags,
            config=reported_config(folder),
            dir=folder,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow" if online else None,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                quiet=True,
                x_disable_meta=True,  # W&B's metadata has the command line, where a user's script may take a key.
                init_timeout=self.timeout,
                finish_timeout=self.timeout,
                finish_timeout_raises=True,
            ),
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    def _next_row(self, step: int) -> int:
        """The value for W&B's own `_step`.

        W&B drops a row unless `_step` rises, but a resumed run repeats the steps after its checkpoint. So `_step` only
        counts the rows, in a file that outlasts the process, and charts are drawn against the metric `step`.
        """
        stored = self._row_file.read_text(encoding="utf-8") if self._row_file.exists() else ""
        row = max(step, int(stored or 0))
        self._row_file.write_text(str(row + 1), encoding="utf-8")
        return row


def _table(samples: Sequence[Sample]) -> Any:
    import wandb

    if not any(sample.images for sample in samples):
        return wandb.Table(columns=[*COLUMNS], data=[sample.cells() for sample in samples])
    distinct = dict.fromkeys(image for sample in samples for image in sample.images)
    shown = {image: _thumbnail(image) for image in distinct}
    data = [[*sample.cells(), [shown[image] for image in sample.images]] for sample in samples]
    return wandb.Table(columns=[*COLUMNS, "images"], data=data)


def _thumbnail(image: Image) -> Any:
    """It is encoded anew, so it has none of the file's metadata, such as where a photo was taken."""
    import wandb

    picture = image.open()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file_type = "jpg" if image.extension == "jpg" else "png"
    return wandb.Image(picture, caption=f"{image}, {image.width}x{image.height}", file_type=file_type)


@contextmanager
def _warn_on_error(what: str, consequence: str = "and training goes on") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The run folder has everything, so a fault in W&B must not end the run.
        logger.warning("W&B could not %s (%.160s), %s.", what, " ".join(str(error).split()), consequence)
