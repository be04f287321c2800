"""Environments and tools live in a worker process, so that a crash or a hang can be ended and named."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from rlplug import RlplugError, Task
from rlplug.toolkit import AsyncWorker, Worker, WorkerError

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


class HostedConcurrently:
    """As `Hosted`, for the calls of many episodes at a time."""

    def __init__(self, title: str, timeout: float, host: str, *args: Any, **options: Any) -> None:
        self.title, self.timeout = title, timeout
        try:
            self.worker = AsyncWorker(host, *args, timeout=max(timeout, LEAST_SECONDS_TO_LOAD), **options)
        except WorkerError as error:
            raise _failure(f"Cannot load the {title}", error) from error

    async def call(self, method: str, *args: Any, task: Task) -> Any:
        """Any failure ends the run."""
        try:
            return await self.worker.call(method, *args, timeout=self.timeout)
        except WorkerError as error:
            raise _failure(f"The {self.title} failed in {method} on task {task.id}", error) from error

    @asynccontextmanager
    async def for_a_rollout(self) -> AsyncIterator[None]:
        self.worker.renew()
        try:
            yield
        finally:
            self.worker.tidy()

    def close(self) -> None:
        try:
            if self.worker.alive:
                self.worker.call_now("close", timeout=min(self.timeout, SECONDS_TO_CLOSE))
        except WorkerError as error:  # Raising would hide why the run is ending.
            logger.warning("The %s did not close (%s), so its process is killed.", self.title, error)
        finally:
            self.worker.close()


def then(result: Any, finish: Callable[[Any], Any]) -> Any:
    """In the worker: `finish` of what users' code returned, which may have to be awaited first."""

    async def later() -> Any:
        return finish(await result)

    return later() if inspect.isawaitable(result) else finish(result)


def _failure(what: str, error: WorkerError) -> RlplugError:
    return RlplugError(f"{what}: {error}" + ". Mend it, or raise generator.timeout." * error.timed_out)
