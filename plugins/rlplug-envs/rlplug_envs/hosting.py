"""The generators' handles on the worker processes that run users' environments and tools.

In a worker, a crash or a hang can be ended and named. The object that a worker holds is called its host.

Within the context manager `episode.clock_stopped`, time does not count towards the episode's timeout.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from rlplug import Episode, RlplugError
from rlplug.toolkit import AsyncWorker, ProcessLost, SharedWorkerLost, Worker, WorkerError, with_its_images

logger = logging.getLogger("rlplug.envs")
LEAST_SECONDS_TO_LOAD = 60
SECONDS_TO_CLOSE = 5


class ControlWorker:
    """Makes one call at a time on the object that `host` makes from `args`. `title` names it in messages."""

    def __init__(self, title: str, timeout: float, host: str, *args: Any) -> None:
        self._title = title
        self._timeout = timeout
        try:
            self._worker = Worker(host, *args, timeout=max(timeout, LEAST_SECONDS_TO_LOAD))
        except WorkerError as error:
            raise _failure(f"Cannot load the {title}", error) from error

    def call(self, method: str, *args: Any) -> Any:
        """Any failure ends the run."""
        try:
            return self._worker.call(method, *args, timeout=self._timeout)
        except WorkerError as error:
            raise _failure(f"The {self._title} failed in {method}", error) from error

    def close(self) -> None:
        _close(self._worker, self._worker.call, self._title, self._timeout)


class EpisodeWorker:
    """As `ControlWorker`, for the calls of many episodes at a time.

    `stateless` says that the host keeps nothing for an episode, so that its process can simply be replaced. `env` has
    further environment variables for the process.
    """

    def __init__(
        self,
        title: str,
        timeout: float,
        host: str,
        *args: Any,
        threads: bool,
        stateless: bool,
        env: Mapping[str, str] = {},
    ) -> None:
        self._title = title
        self._timeout = timeout
        self._seconds_to_load = max(timeout, LEAST_SECONDS_TO_LOAD)
        self._host = (host, *args)
        self._threads = threads
        self._stateless = stateless
        self._env = env
        self._start_lock = threading.Lock()
        self._worker = self._start()

    def call_now(self, method: str) -> Any:
        """For what the generator asks the host before any episode."""
        return self._worker.call_now(method, timeout=self._seconds_to_load)

    async def try_call(self, episode: Episode, method: str, *args: Any) -> Any:
        """Calls the host's `method` with the episode's number and `args`. A failure raises `WorkerError`."""
        return await self._call_in(self._worker, episode, method, args)

    async def call(self, episode: Episode, method: str, *args: Any) -> Any:
        """As `try_call`, but a failure ends the run."""
        try:
            return await self.try_call(episode, method, *args)
        except SharedWorkerLost:
            raise  # The episode is played again with no others running, to see if it caused the crash.
        except WorkerError as error:
            raise _failure(f"The {self._title} failed in {method} on task {episode.task.id}", error) from error

    @asynccontextmanager
    async def for_a_rollout(self) -> AsyncIterator[None]:
        self._live_worker()
        try:
            yield
        finally:
            self._worker.tidy()  # Kills the worker if an abandoned call may still be running there.

    def close(self) -> None:
        _close(self._worker, self._worker.call_now, self._title, self._timeout)

    async def _call_in(self, worker: AsyncWorker, episode: Episode, method: str, args: tuple[Any, ...]) -> Any:
        sent = [with_its_images(arg) for arg in args]
        return await worker.call(
            method, episode.number, *sent, timeout=self._timeout, while_queued=episode.clock_stopped
        )

    def _live_worker(self) -> AsyncWorker:
        with self._start_lock:
            if not self._worker.alive:
                self._worker = self._start()
            return self._worker

    def _start(self) -> AsyncWorker:
        try:
            return AsyncWorker(
                *self._host,
                threads=self._threads,
                restarts=self._stateless,
                timeout=self._seconds_to_load,
                env=self._env,
            )
        except WorkerError as error:
            raise _failure(f"Cannot load the {self._title}", error) from error


@dataclass
class _CallLog:
    """An episode's completed calls, and the worker in which they have built its state."""

    worker: AsyncWorker
    calls: list[tuple[str, tuple[Any, ...], Any]] = field(default_factory=list)
    """The method, the arguments and the result of each."""


class RebuildingEpisodeWorker(EpisodeWorker):
    """For a host with state whose episodes go on after a timeout, even if that has killed the process.

    In the next process, each episode's completed calls are made again with the same seeds, which rebuilds its state.
    """

    def __init__(self, title: str, timeout: float, host: str, *args: Any, threads: bool) -> None:
        super().__init__(title, timeout, host, *args, threads=threads, stateless=False)
        self._logs: dict[Episode, _CallLog] = {}

    async def try_call(self, episode: Episode, method: str, *args: Any) -> Any:
        log = self._logs.setdefault(episode, _CallLog(self._worker))
        must_rebuild = False
        while True:
            try:
                if must_rebuild:
                    await self._rebuild(episode, log)
                result = await self._call_in(log.worker, episode, method, args)
            except ProcessLost as error:
                if not error.timed_out:  # It crashed.
                    raise
                must_rebuild = True
            else:
                log.calls.append((method, args, result))
                return result

    @asynccontextmanager
    async def for_a_rollout(self) -> AsyncIterator[None]:
        self._logs.clear()
        async with super().for_a_rollout():
            yield

    async def _rebuild(self, episode: Episode, log: _CallLog) -> None:
        """Replays the episode's calls in a live worker.

        If a result differs from the first time, this raises `SharedWorkerLost`, and the generator plays the episode
        anew.
        """
        cause = f"its process was killed after a timeout, and the {self._title} did not repeat its earlier results"
        with episode.clock_stopped():
            log.worker = await asyncio.to_thread(self._live_worker)
            for method, args, first_result in log.calls:
                try:
                    result = await self._call_in(log.worker, episode, method, args)
                except ProcessLost:
                    raise
                except WorkerError as error:
                    raise SharedWorkerLost(f"{cause} ({error})") from error
                if result != first_result:
                    raise SharedWorkerLost(cause)


def _close(worker: Worker | AsyncWorker, call: Callable[..., Any], title: str, timeout: float) -> None:
    """Lets the host release what it holds, and then kills its process."""
    try:
        if worker.alive:
            call("close", timeout=min(timeout, SECONDS_TO_CLOSE))
    except WorkerError as error:  # Only a warning, so as not to hide why the run is ending.
        logger.warning("The %s did not close (%s), so its process is killed.", title, error)
    finally:
        worker.close()


def _failure(what: str, error: WorkerError) -> RlplugError:
    message = f"{what}: {error}"
    if error.timed_out:
        message += ". Mend it, or raise generator.timeout."
    return RlplugError(message)
