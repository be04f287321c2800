"""Many calls of a slow function at once, each within a time limit."""

import os
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import chdir, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import in_background, poll
from rlplug.toolkit.calls import Call, Caller, Outcome
from rlplug.toolkit.retries import Unavailable, with_retries
from rlplug.toolkit.targets import explain
from rlplug.toolkit.time_limit import LONGEST_SECONDS, Expired, interruptibly
from rlplug.toolkit.worker import TOOLKIT_IN_WORKER, Worker, WorkerError

T = TypeVar("T")
Item = TypeVar("Item")
_SECONDS_TO_LOAD = 300
_SECONDS_TO_REPORT = 5
"""An async function's calls time out one by one, where they run. It gets this much longer to report that."""


class WorkerPool:
    """Calls `function`, up to `workers` calls at a time, and gives each `timeout` seconds.

    A function given as `FILE.py:NAME` or `module:NAME` runs in worker processes, and one that hangs is killed and
    replaced. A function object runs in this process, and so does any function if `timeout` is 0, for no limit. A call
    that raises or times out is made again up to `retries` times, after `wait` seconds that double.

    Every call also gets the keywords in `options`. With `inputs`, the keywords that carry a call's subject, `function`
    may be a factory: one that names none of them, needs only `options`, and returns the function to call. `warm_up` is
    a call that each worker makes before its clock starts.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        *,
        workers: int = 1,
        timeout: float = 120.0,
        retries: int = 0,
        wait: float = 1.0,
        options: Mapping[str, Any] | None = None,
        inputs: Collection[str] = (),
        warm_up: Call | None = None,
    ) -> None:
        self._workers, self._timeout = workers, min(timeout, LONGEST_SECONDS)
        self._retries, self._wait = retries, wait
        recipe = function, dict(options or {}), tuple(inputs)
        in_processes = isinstance(function, str) and timeout
        self._host = _Processes(recipe, workers, warm_up) if in_processes else _ThisProcess(recipe, workers)
        self._is_async, self.parameters, self.stray_options = self._host.description

    def run(self, calls: Sequence[Call]) -> Generator[Outcome, None, None]:
        """The outcome of each call, in order. Closing the generator drops the calls that have not begun."""
        if not self._retries:
            yield from self._once(calls)
            return
        outcomes: dict[int, Outcome] = {}
        pending = list(range(len(calls)))

        def attempt(failures: int) -> None:
            for place, outcome in zip(pending, self._once([calls[place] for place in pending]), strict=True):
                outcomes[place] = replace(outcome, retries=failures)
            pending[:] = [place for place in pending if outcomes[place].timed_out or outcomes[place].error is not None]
            if pending:
                raise Unavailable(f"{len(pending)} calls failed")

        with suppress(Unavailable):  # The outcomes say which calls still fail, and why.
            with_retries(attempt, self._retries, self._wait)
        yield from outcomes.values()

    def close(self) -> None:
        self._host.close()

    def _once(self, calls: Sequence[Call]) -> Iterator[Outcome]:
        shares = equal_parts(calls, self._host.loops if self._is_async else len(calls))
        limit = self._timeout and self._timeout + _SECONDS_TO_REPORT * self._is_async
        for share, outcomes in zip(shares, self._host.run(shares, self._timeout, limit), strict=True):
            if outcomes is not None:
                yield from outcomes
            elif len(share) == 1:
                yield Outcome(timed_out=True)
            else:  # One async call has blocked the event loop, and with it the others.
                for alone in self._host.run([[call] for call in share], self._timeout, limit):
                    yield alone[0] if alone else Outcome(timed_out=True)


def equal_parts(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """At most `count` contiguous parts, of which only the last may be shorter."""
    size = -(-len(items) // count) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def in_pool(function: Callable[[Item], T], items: Sequence[Item], threads: int) -> Iterator[T]:
    """`function` of each item, in order, on so many threads. As with `in_threads`, a signal does not wait for them."""
    futures: list[Future[T]] = [Future() for _ in items]
    queue, dealing = zip(items, futures, strict=True), threading.Lock()

    def work() -> None:
        while True:
            with dealing:
                if (job := next(queue, None)) is None:
                    return
            item, future = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(min(threads, len(items))):
        in_background(work)
    try:
        for future in futures:
            while wait([future], 0.1).not_done:
                poll()
            poll()
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


class _Processes:
    def __init__(self, recipe: tuple[Any, ...], workers: int, warm_up: Call | None) -> None:
        self.loops = self._size = workers
        self._recipe, self._warm_up = recipe, warm_up
        self._lock, self._closed = threading.Lock(), False
        self._all: set[Worker] = set()
        try:
            self._idle = list(in_pool(lambda _: self._start(), range(workers), workers))
            self.description: tuple[bool, list[str], list[str]] = self._idle[0].call(
                "describe", timeout=_SECONDS_TO_LOAD
            )
        except BaseException:
            self.close()
            raise

    def run(self, shares: Sequence[Sequence[Call]], timeout: float, limit: float) -> Iterator[list[Outcome] | None]:
        """The outcomes of each share's calls, or None where the share took over `limit` seconds."""
        return in_pool(partial(self._run, timeout, limit), shares, self._size)

    def close(self) -> None:
        with self._lock:
            self._closed, workers, self._all = True, self._all, set()
        for worker in workers:
            worker.close()

    def _run(self, timeout: float, limit: float, calls: Sequence[Call]) -> list[Outcome] | None:
        with self._lock:
            if self._closed:
                raise WorkerError("its pool is closed")
            idle = self._idle.pop() if self._idle else None
        try:
            worker = idle or self._start()
        except WorkerError as error:
            return [Outcome(error=f"it cannot be loaded again: {error}") for _ in calls]
        try:
            return [Outcome(**x) for x in worker.call("run_plain", list(map(vars, calls)), timeout, timeout=limit)]
        except WorkerError as error:
            return None if error.timed_out else [Outcome(error=str(error)) for _ in calls]
        finally:
            with self._lock:
                if worker.alive:
                    self._idle.append(worker)
                else:
                    self._all.discard(worker)

    def _start(self) -> Worker:
        worker = Worker(f"{TOOLKIT_IN_WORKER}.calls:{Caller.__name__}", *self._recipe, timeout=_SECONDS_TO_LOAD)
        with self._lock:
            if self._closed:
                worker.close()
                raise WorkerError("its pool is closed")
            self._all.add(worker)
        if self._warm_up is not None:
            (outcome,) = worker.call("run_plain", [vars(self._warm_up)], 0, timeout=_SECONDS_TO_LOAD)
            if outcome["error"] is not None:
                worker.close()
                raise WorkerError(outcome["error"])
        return worker


class _ThisProcess:
    """Nothing here can be killed. A signal interrupts a call on the main thread, and any other is left behind."""

    loops = 1

    def __init__(self, recipe: tuple[Any, ...], workers: int) -> None:
        self._size = workers
        # The function may change the working folder, on which the run's own paths depend. So it has one of its own.
        with chdir(os.getcwd()):
            try:
                self._caller = Caller(*recipe)
            except (Exception, SystemExit) as error:
                raise RlplugError(explain(error)) from error
            self._folder = os.getcwd()
        self.description = self._caller.describe()

    def run(self, shares: Sequence[Sequence[Call]], timeout: float, limit: float) -> Iterator[list[Outcome] | None]:
        is_async, *_ = self.description
        # The main thread is preferred, since only there can a function use signals itself, as math-verify does.
        if self._size == 1 and not is_async and threading.current_thread() is threading.main_thread():
            return map(partial(self._run_here, timeout, limit), shares)
        with chdir(self._folder):
            threads = 1 if is_async else self._size
            return iter(list(in_pool(partial(self._run_in_thread, timeout, limit), shares, threads)))

    def close(self) -> None:
        self._caller.close()

    def _run_here(self, timeout: float, limit: float, calls: Sequence[Call]) -> list[Outcome] | None:
        try:
            with chdir(self._folder):
                return interruptibly(partial(self._caller.run, deepcopy(calls), timeout), limit)
        except Expired:
            return None

    def _run_in_thread(self, timeout: float, limit: float, calls: Sequence[Call]) -> list[Outcome] | None:
        future = in_background(partial(self._caller.run, deepcopy(calls), timeout))
        return None if wait([future], limit or None).not_done else future.result()
