"""Users' code in a process of its own, which can be killed when it hangs.

It is not a multiprocessing child, because that would run the user's main script a second time.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import poll
from rlplug.toolkit.paths import existing_path

TOOLKIT_IN_WORKER = "rlplug_worker"
"""The package that this folder is in a worker. `worker_main.py` says why."""
_START = f"""
import sys, types
folder, descriptor, *sys.path[:] = sys.argv[1:]
sys.modules["{TOOLKIT_IN_WORKER}"] = package = types.ModuleType("{TOOLKIT_IN_WORKER}")
package.__path__ = [folder]
from {TOOLKIT_IN_WORKER}.worker_main import serve
serve(int(descriptor))
"""


class WorkerError(RlplugError):
    """A call in a worker raised, ran out of time or ended the process. The text is a clause for a longer message."""

    def __init__(self, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class Worker:
    """Holds the object that `target` makes from `args`. Arguments and results are pickled."""

    def __init__(self, target: str, *args: Any, timeout: float = 300, env: Mapping[str, str] = {}) -> None:
        """`env` is added to the process's environment."""
        self._connection, theirs = Pipe()
        self._closing = threading.Lock()  # A pool closes a worker while one of its threads waits for it.
        # Its own session: Ctrl-C is for the trainer to handle, and one signal ends all that the object started.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, os.path.dirname(__file__), str(theirs.fileno()), *sys.path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            start_new_session=True,
            env={**os.environ, **env},
        )
        theirs.close()
        try:
            self.call(target, *args, timeout=timeout)
        except WorkerError:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        """The result of one of the object's methods. The worker outlives an exception, but not a timeout."""
        try:
            self._connection.send((method, args))
            self._wait(timeout)
            value, error = self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.close()
            if self._process.returncode == -signal.SIGTERM:  # Slurm and systemd signal each process of a job in turn.
                time.sleep(0.5)
            poll()
            raise WorkerError(f"its process ended with status {self._process.returncode}") from None
        except BaseException:
            self.close()  # A late answer would be taken for the next call's.
            raise
        if error is not None:
            raise WorkerError(error)
        return value

    def close(self) -> None:
        with self._closing:
            if self.alive:
                with suppress(ProcessLookupError, PermissionError):  # It has already ended.
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._connection.close()
                self._process.communicate()

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self._connection.poll(min(max(deadline - time.monotonic(), 0), 0.5)):
            poll()
            if self._process.poll() is not None:  # A child that it forked holds the pipe open.
                raise EOFError
            if time.monotonic() >= deadline:
                raise WorkerError(f"it did not answer within {timeout:g} s", timed_out=True)


def check_target(target: str, option: str) -> None:
    """Refuses what `load_target` could not find, without running anything."""
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise RlplugError(f"{option} must be FILE.py:NAME or module:NAME, not '{target}'.")
    if source.endswith(".py"):
        existing_path(source, option)
