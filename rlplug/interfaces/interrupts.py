"""Defers Ctrl-C, SIGTERM and SIGHUP to a point where the weights are consistent and a checkpoint can be saved.

The handler only notes a signal. Long loops call `poll`, which raises if the run may stop there. The thread helpers at
the end of this file poll while they wait.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TypeVar

logger = logging.getLogger(__name__)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
T = TypeVar("T")
Item = TypeVar("Item")


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run. `status` is the exit status that a shell would report for it."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


@dataclass
class Watch:
    """The signal handler of one run."""

    can_stop: Callable[[], bool]
    received: int | None = None
    """The number of the first signal that came."""
    terminals: list[int] = field(default_factory=lambda: [stream for stream in (1, 2) if os.isatty(stream)])
    """The descriptors of stdout and stderr, if they were terminals at the start."""

    def handle(self, number: int, _: object) -> None:
        """Notes the signal for `poll`. Ctrl-C after an earlier signal raises at once."""
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        if number == signal.SIGHUP:
            # Output goes to /dev/null from now on, since a write to a closed terminal raises before the step is saved.
            for stream in self.terminals:
                if not os.isatty(stream):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            return
        logger.info("Saving a checkpoint once the weights are at the end of a step. Ctrl-C again stops without one.")


_watches: list[Watch] = []


@contextmanager
def watching(can_stop: Callable[[], bool]) -> Iterator[None]:
    """Defers signals within the block. Python delivers them to the main thread alone, so elsewhere it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watch = Watch(can_stop)
    _watches.append(watch)
    with handling(watch.handle):
        try:
            yield
        finally:
            _watches.pop()


@contextmanager
def handling(handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """Installs `handler` for the three signals within the block. Under nohup, SIGHUP stays ignored."""
    numbers = list(SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def pending() -> bool:
    """Whether a signal has come. Unlike `poll`, it works in any thread."""
    return any(watch.received for watch in _watches)


def poll() -> None:
    """For loops that take long: raises `Interrupted` if a signal has come and the run can stop here."""
    if threading.current_thread() is not threading.main_thread():
        return
    for watch in _watches:
        if watch.received and watch.can_stop():
            raise Interrupted(watch.received)


def polling(items: Iterable[Item]) -> Iterator[Item]:
    """Yields the items, with a `poll` before each."""
    for item in items:
        poll()
        yield item


def in_threads(function: Callable[[Item], T], items: Iterable[Item], threads: int | None = None) -> list[T]:
    """`function` of each item, in order, computed on at most `threads` threads, or else on one for each item.

    Once a call raises, no further one begins, and the exception is raised when the calls under way have ended. Ctrl-C
    does not wait for them.
    """
    return list(iter_in_threads(function, items, threads))


def iter_in_threads(
    function: Callable[[Item], T], items: Iterable[Item], threads: int | None = None
) -> Generator[T, None, None]:
    """As `in_threads`, yielding each result when it is ready. Closing the generator drops the calls not yet begun."""
    jobs: SimpleQueue[tuple[Item, Future[T]]] = SimpleQueue()
    results: list[Future[T]] = []
    for item in items:
        results.append(Future())
        jobs.put((item, results[-1]))
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            try:
                item, result = jobs.get_nowait()
            except Empty:
                return
            try:
                result.set_result(function(item))
            except BaseException as error:
                stop.set()
                result.set_exception(error)

    thread_count = min(threads or len(results), len(results))
    try:
        workers = [in_background(work) for _ in range(thread_count)]
        for result in results:
            _wait_for([result])
            if result.exception() is not None:
                _wait_for(workers)
            yield result.result()
    finally:
        stop.set()


def result_of(future: Future[T]) -> T:
    """`future.result()`, but a signal that stops the run need not wait for it."""
    if threading.current_thread() is threading.main_thread():
        _wait_for([future])
    return future.result()


def _wait_for(futures: list[Future[T]]) -> None:
    while wait(futures, timeout=0.1).not_done:
        poll()
    poll()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a daemon thread. Unlike an executor's thread, that cannot keep Python from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
