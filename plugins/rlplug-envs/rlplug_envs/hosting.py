"""Environments and tools live in a worker process, so that a crash or a hang can be ended and named."""

import logging
import random
from typing import Any

import numpy as np

from rlplug import RlplugError, Task
from rlplug.toolkit import Worker, WorkerError

logger = logging.getLogger("rlplug.envs")
LEAST_SECONDS_TO_LOAD = 60
SECONDS_TO_CLOSE = 5


class Hosted:
    """The object that `host` makes from `args`. `title` names the user's code in messages."""

    def __init__(self, title: str, timeout: float, host: str, *args: Any) -> None:
        self.title, self.timeout, self._recipe = title, timeout, (host, *args)
        self.restart()

    def restart(self) -> None:
        try:
            self.worker = Worker(*self._recipe, timeout=max(self.timeout, LEAST_SECONDS_TO_LOAD))
        except WorkerError as error:
            raise _failure(f"Cannot load the {self.title}", error) from error

    def call(self, method: str, *args: Any, task: Task | None = None) -> Any:
        """Any failure ends the run."""
        try:
            return self.worker.call(method, *args, timeout=self.timeout)
        except WorkerError as error:
            where = f" on task {task.id}" if task else ""
            raise _failure(f"The {self.title} failed in {method}{where}", error) from error

    def close(self) -> None:
        try:
            if self.worker.alive:
                self.worker.call("close", timeout=min(self.timeout, SECONDS_TO_CLOSE))
        except WorkerError as error:  # Raising would hide why the run is ending.
            logger.warning("The %s did not close (%s), so its process is killed.", self.title, error)
        finally:
            self.worker.close()


def seed_globals(seed: int) -> None:
    """In the worker, so that users' code which draws from the global generators also repeats and resumes."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _failure(what: str, error: WorkerError) -> RlplugError:
    return RlplugError(f"{what}: {error}" + ". Mend it, or raise generator.timeout." * error.timed_out)
