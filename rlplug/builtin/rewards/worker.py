"""A function in a process of its own, which can be killed when it hangs.

It is not a multiprocessing child, because that would run the user's main script a second time.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rlplug.builtin.rewards.calls import Call, Caller, Outcome, explain, load

STARTUP_SECONDS = 300


class Worker:
    def __init__(self, target: str, warm_up: Call | None) -> None:
        self._connection, theirs = Pipe()
        program = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
        # Its own session: Ctrl-C is for the trainer to handle, and one signal ends all that the function started.
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), *sys.path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        (started,) = self._ask((target, warm_up), STARTUP_SECONDS, 1)
        self.failure = f"it did not load within {STARTUP_SECONDS} s" if started.timed_out else started.error
        self.is_async = bool(started.value)

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        # An async function's calls time out one by one in the worker, so it gets longer to report that.
        return self._ask((calls, timeout), timeout + 5 * self.is_async, len(calls))

    def close(self) -> None:
        if self.alive:
            self._connection.close()
            with suppress(ProcessLookupError, PermissionError):  # It has already ended.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _ask(self, message: Any, timeout: float, count: int) -> list[Outcome]:
        try:
            self._connection.send(message)
            if self._connection.poll(timeout):
                return list(self._connection.recv())
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.close()
            return [Outcome(error=f"its process ended with status {self._process.returncode}")] * count
        self.close()
        return [Outcome(timed_out=True)] * count


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    connection = Connection(descriptor)
    target, warm_up = connection.recv()
    try:
        caller = Caller(load(target))
    except Exception as error:
        connection.send([Outcome(error=explain(error))])
        return
    if warm_up is not None:
        caller.run([warm_up], 0)
    connection.send([Outcome(caller.is_async)])
    with suppress(EOFError):
        while True:
            outcomes = caller.run(*connection.recv())
            sys.stdout.flush()
            connection.send(outcomes)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
