"""Users' code in a process of its own, which can be killed when it hangs.

It is not a multiprocessing child, because that would run the user's main script a second time.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType
from typing import Any

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.interrupts import poll
from rlplug.toolkit.paths import existing_path


class WorkerError(RlplugError):
    """A call in a worker raised, ran out of time or ended the process. The text is a clause for a longer message."""

    def __init__(self, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class Worker:
    """Holds the object that `target` makes from `args`. Arguments and results are pickled."""

    def __init__(self, target: str, *args: Any, timeout: float = 300) -> None:
        self._connection, theirs = Pipe()
        start = f"from {__name__} import serve; serve({theirs.fileno()})"
        # Its own session: Ctrl-C is for the trainer to handle, and one signal ends all that the object started.
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {start}", *sys.path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            start_new_session=True,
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


def serve(descriptor: int) -> None:
    """The worker's side. The first message makes the object, and the others call it."""
    # Its input closes when the trainer ends, however that happens. A thread could not act on that while C code hangs.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    connection, held = Connection(descriptor), None
    while True:
        try:
            name, args = connection.recv()
        except (EOFError, ConnectionError):
            os.killpg(0, signal.SIGKILL)
        try:
            if held is None:
                held, value = load_target(name)(*args), None
            else:
                value = getattr(held, name)(*args)
            sys.stdout.flush()
            connection.send((value, None))
        except Exception as error:
            sys.stdout.flush()
            connection.send((None, explain(error)))


def check_target(target: str, option: str) -> None:
    """Refuses what `load_target` could not find, without running anything."""
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise RlplugError(f"{option} must be FILE.py:NAME or module:NAME, not '{target}'.")
    if source.endswith(".py"):
        existing_path(source, option)


def load_target(target: str, modules: dict[str, ModuleType] | None = None) -> Callable[..., Any]:
    """The function or class that `FILE.py:NAME` or `module:NAME` names. Calls that share `modules` run a file once."""
    source, _, name = target.rpartition(":")
    modules = {} if modules is None else modules
    if source not in modules:
        modules[source] = _run_file(Path(source)) if source.endswith(".py") else import_module(source)
    module = modules[source]
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise unknown(f"function in {source}:", name, (key for key, item in vars(module).items() if callable(item)))
    return function


def _run_file(file: Path) -> ModuleType:
    file = file.expanduser().resolve()
    sys.path.append(str(file.parent))  # For the modules beside it.
    spec = spec_from_file_location(f"rlplug_user_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def explain(error: BaseException) -> str:
    """The error, and the line of the user's code that it came from."""
    if isinstance(error, RlplugError):
        return str(error)
    ours = os.path.join(sys.modules["rlplug"].__path__[0], "")
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if "site-packages" not in f.filename and not f.filename.startswith(("<", ours))]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"
