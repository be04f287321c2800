"""A process that has imported torch, and forks a sweep's jobs. Otherwise each would spend seconds on imports.

Only for jobs on Linux that name the CPU: neither a GPU's driver nor macOS's frameworks survive a fork.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

IMPORTED = (
    "rlplug.backends.torch.engine",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "torch._dynamo",  # torch's optimisers import it.
    "matplotlib.figure",
)
_own = threading.local()


def can_fork(described: Mapping[str, Any]) -> bool:
    backend = described["backend"]
    return sys.platform == "linux" and (backend["type"], backend.get("device")) == ("torch", "cpu")


class JobServer:
    def __init__(self, program: str, environment: Mapping[str, str]) -> None:
        self.made_for = program, dict(environment), os.getcwd()
        statuses, theirs = os.pipe()
        command = [sys.executable, "-P", "-c", program, str(theirs)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment, pass_fds=[theirs])
        os.close(theirs)
        self._statuses = os.fdopen(statuses)

    def run(self, described: Mapping[str, Any]) -> int:
        """The job's exit status."""
        with suppress(BrokenPipeError):  # Its status tells.
            print(json.dumps(described), file=self._process.stdin, flush=True)
        return int(self._statuses.readline() or self._process.wait() or 1)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """A job that is under way ends too, after it has finished its records."""
        self._process.communicate()
        self._statuses.close()


def run_forked(program: str, described: Mapping[str, Any], environment: Mapping[str, str]) -> int:
    """In this thread's server, which runs `program`."""
    server: JobServer | None = getattr(_own, "server", None)
    if server is None or not server.alive or server.made_for != (program, dict(environment), os.getcwd()):
        close_server()
        server = _own.server = JobServer(program, environment)
    try:
        return server.run(described)
    except KeyboardInterrupt:
        close_server()
        raise


def close_server() -> None:
    if server := vars(_own).pop("server", None):
        server.close()


def fork_jobs(job: Callable[[dict[str, Any]], None]) -> None:
    """The server's side. In a child, this returns once `job` has."""
    statuses, on_interrupt = int(sys.argv[1]), signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in IMPORTED:
        with suppress(ImportError):  # A job that needs it says so.
            import_module(name)
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            os.close(statuses)
            signal.signal(signal.SIGINT, on_interrupt)
            job(json.loads(line))
            return
        with suppress(BrokenPipeError):  # The sweep has ended.
            os.write(statuses, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
