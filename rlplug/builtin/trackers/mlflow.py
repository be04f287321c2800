"""MLflow's tracker. A thread sends the steps, since MLflow's client waits minutes for a server that is down."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module

from rlplug import Config, Runtime, hookimpl, option
from rlplug.builtin.trackers.base import (
    COLUMNS,
    BuiltInTracker,
    Metrics,
    Sample,
    recorded_steps,
    reported_config,
    require_package,
    sweep_name,
)
from rlplug.builtin.trackers.mlflow_run import MLflowRun, Step
from rlplug.toolkit import explain, mask_secrets

logger = logging.getLogger(__name__)
STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
RETRY_SECONDS = 5.0


@dataclass
class MLflow(BuiltInTracker):
    """MLflow, in a local file or on a server. While the server is down, training goes on and the steps wait.

    MLflow allows no `@` in a name, so `eval/pass@1` becomes `eval/pass_at_1`. The artifacts are `config.yaml` and
    tables of completions.

    A resumed run keeps its MLflow run. Parameters cannot change there, so a new value goes in the tag `resumed.KEY`.
    Nor can metrics be deleted. If the old run has steps from after the checkpoint, a new run takes its place, name and
    tags, and its tag `replaces` names the old one.
    """

    uri: str | None = None
    """By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`, which is a file in the working folder."""
    experiment: str = "rlplug"
    name: str | None = None
    """By default the run folder's name, which in a sweep is made of the job's overrides."""
    group: str | None = None
    """The tag `group`. By default the name of the sweep's folder."""
    timeout: float = option(30.0, above=0)
    """At the run's end, the seconds without progress after which it stops waiting for the server."""
    _sender: "_Sender | None" = field(default=None, init=False, repr=False)

    def check(self, config: Config) -> None:
        super().check(config)
        require_package("mlflow", extra="mlflow")
        if self._uri().startswith("sqlite"):
            require_package("sqlalchemy", extra="mlflow")
            require_package("alembic", extra="mlflow")

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import_module("mlflow")  # Here, since imports in two threads at once can deadlock.
        run_dir = runtime.run_dir.resolve()
        group = self.group or sweep_name(run_dir)
        run = MLflowRun(
            uri=self._uri(),
            experiment=self.experiment,
            name=self.name or run_dir.name,
            tags={"group": group} if group else {},
            config=reported_config(run_dir),
            earlier=recorded_steps(run_dir),
            folder=run_dir / "mlflow",
        )
        run.drop_stale_tables()
        if run.is_local:  # Not in the thread, which a short run could leave with the store's tables half made.
            run.connect()
        self._sender = _Sender(run)

    def report(self, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if self._sender is None:
            return
        step = Step(metrics, time.time())
        if samples:
            table = self._sender.run.table_file(step.number)
            cells = [sample.cells() for sample in samples]
            table.write_text(json.dumps({"columns": COLUMNS, "data": cells}), encoding="utf-8")
        self._sender.send(step)

    @hookimpl
    def rlplug_run_end(self, status: str) -> None:
        if self._sender is not None:
            sender, self._sender = self._sender, None
            sender.finish(STATUSES[status], self.timeout)

    def _uri(self) -> str:
        return self.uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


class _Sender:
    """Sends steps in their order, and tries again after any error."""

    def __init__(self, run: MLflowRun) -> None:
        self.run = run
        self._waiting: deque[Step] = deque()
        self._status: str | None = None
        self._has_failed = False
        self._has_given_up = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def send(self, step: Step) -> None:
        self._waiting.append(step)
        self._wake.set()

    def finish(self, status: str, timeout: float) -> None:
        """Waits for as long as the store takes something new in each `timeout`."""
        self._status = status
        self._wake.set()
        progress = None
        while self._thread.is_alive() and progress != self.run.progress:
            progress = self.run.progress
            self._thread.join(timeout)
        if self._thread.is_alive():
            self._has_given_up = True
            logger.warning(
                "MLflow took nothing for %g seconds, so it lacks the run's end and %d steps. "
                "They are in the run's folder, and are sent if the run resumes.",
                timeout,
                len(self._waiting),
            )

    def _work(self) -> None:
        while not self._has_given_up:
            self._wake.clear()
            status = self._status  # Read first: once it is set, no more steps come.
            try:
                self.run.open(self._waiting)
                self.run.send(self._waiting)
                if status:
                    self.run.end(status)
                    return
            except Exception as error:  # MLflow passes on the errors of each kind of store.
                if not self._has_failed:
                    cause = " ".join(mask_secrets(explain(error)).split())
                    logger.warning("MLflow failed (%.200s). Training goes on, and its steps are sent later.", cause)
                self._has_failed = True
                self._wake.wait(RETRY_SECONDS)
            else:
                self._has_failed = False
                self._wake.wait()
