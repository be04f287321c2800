"""The processes of one server that the run has started, under `inside/rlplug_guard.py`."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rlplug_vllm.inside import rlplug_guard
from rlplug_vllm.inside.rlplug_gateway import KEY_VARIABLE

LOOPBACK = "127.0.0.1"
ERROR_LINE = re.compile(r"(\b[A-Z]\w*(Error|Exception)|\berror|Error while finding module .*?): .*")
ECHOES = re.compile(r"root cause|see stack trace|check the logs|EngineDeadError", re.IGNORECASE)
"""Errors with which one of vLLM's processes only reports that another has failed."""
DECORATION = re.compile(r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\)|\b(ERROR|WARNING) \d.*?\]")
"""Colours, and the process and the source that vLLM puts before a line."""
LONGEST_CAUSE = 500


class ServerProcess:
    """It can be started again. Each start has a new port and a new key."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log = log
        self.url = ""
        self.key = ""
        self._command = command
        self._environment = environment
        self._guard: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_running(self) -> bool:
        if self._guard and self._guard.poll() is not None:
            self.kill()  # If only the guard was killed, the server lives on.
        return self._guard is not None

    def start(self) -> None:
        self.kill()
        port = free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        self.key = secrets.token_urlsafe(32)
        guard = [sys.executable, "-I", "-S", rlplug_guard.__file__, str(os.getpid())]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            # In a session of its own, Ctrl-C does not reach it, so that the run can finish its step.
            self._guard = subprocess.Popen(
                [*guard, *self._command, "--host", LOOPBACK, "--port", str(port)],
                env={**self._environment, KEY_VARIABLE: self.key},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def terminate(self) -> None:
        """Asks the server to end. `wait` waits for that."""
        if self._guard:
            self._guard.terminate()

    def wait(self) -> None:
        guard = self._guard
        try:
            if guard:
                with suppress(subprocess.TimeoutExpired):
                    guard.wait(2 * rlplug_guard.GRACE_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
                os.killpg(guard.pid, signal.SIGKILL)
            guard.wait()

    def output(self) -> str:
        """What it has written since its last start."""
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


def free_port() -> int:
    """Another program may take it before the server does, which is then started again."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def cause_of_failure(output: str) -> str:
    """The last error in a server's output that is not an echo of another, or else its last lines."""
    lines = [DECORATION.sub("", line).strip() for line in output.splitlines()]
    cause = " ".join(lines[-2:])
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if "validation error" in line:  # pydantic gives the reason on the next line.
            line += f": {following}"
        error = ERROR_LINE.search(line)
        if error and not ECHOES.search(line):
            cause = error[0]
    printable = "".join(filter(str.isprintable, cause))
    return printable if len(printable) <= LONGEST_CAUSE else printable[:LONGEST_CAUSE] + "…"
