"""Runs a Python program with limits, and without the network, the user's files or the environment's secrets.

`reward=code`, the tool `run_python` and reasoning-gym's reward use it.
"""

import math
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Literal, TypeAlias

from rlplug import RlplugError, option
from rlplug_sandbox import isolation as os_sandbox

Status: TypeAlias = Literal[
    "ok", "error", "timeout", "too_much_output", "too_much_memory", "too_much_scratch", "not_started"
]
Stream: TypeAlias = int | IO[bytes]
STARTED = b"\x01"
"""The launcher writes this byte to stderr just before the program runs. Without it, the sandbox itself failed."""
_LAUNCHER = """
import os, resource, site, sys
program, limits, packages = sys.argv[1], *map(eval, sys.argv[2:])
for name, limit in limits.items():
    hard = resource.getrlimit(getattr(resource, name))[1]
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(getattr(resource, name), (limit, limit))
sys.path += packages
sys.argv = [program]
sys.setrecursionlimit(200_000)
sys.set_int_max_str_digits(0)
site.setquit()
launcher = sys.modules["__main__"]
main = sys.modules["__main__"] = type(sys)("__main__")
main.__file__ = program
with open(program, "rb") as file:
    source = file.read()
os.write(2, b"\\x01")
exec(compile(source, program, "exec"), vars(main))
"""
"""The code that starts in the sandbox. It sets the resource limits, and then runs the program.
Only those limits bound recursion and long integers, as they do in a programming contest.
`site.setquit()` restores `exit` and `quit`, which Python lacks under -S.
"""

_PYTHON_FLAGS = ("-s", "-S", "-B", "-P")
"""No user site-packages, no `site` start-up code, no .pyc files, and no working directory on `sys.path`."""
_SECONDS_BETWEEN_POLLS = 0.1
_MB_FOR_PYTEST = 256
MOST_TIMEOUTS = 4
"""Tests that call the program very often get more time, up to this many times the timeout in all."""
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",  # Each thread's arena would reserve 64 MB of the address space.
}


class NotStarted(Exception):
    """The sandbox did not start, which says nothing about the program."""


@dataclass(frozen=True)
class Folders:
    """What a sandboxed process has of this machine's disk."""

    code: Path
    """It can read this."""
    scratch: Path
    """It can write here. On Linux it gets a folder in memory instead, unless it must share this one with another."""
    is_shared: bool = False


@dataclass(frozen=True)
class Execution:
    """How a program ended, and what it printed."""

    status: Status
    stdout: str
    stderr: str


@dataclass(kw_only=True)
class Sandbox:
    """The limits of a sandboxed program. It is one process, and may import any installed package."""

    may_change = ("isolation",)  # A resumed run may change this.

    isolation: Literal["auto", "none"] = "auto"
    """With none, a program has the limits but no sandbox, and can do all that the user can."""
    timeout: float = option(5.0, above=0)
    """Seconds of wall time for one run of a program.

    Each 1,000 calls from the tests add 0.5 seconds, up to four times this in all.
    """
    memory_mb: int = option(1024, at_least=32)
    """The limit on a program's address space."""
    scratch_mb: int = option(64, at_least=1)
    """The size of the only folder that it can write to."""
    max_output_bytes: int = option(2**22, at_least=1)
    """For stdout and stderr together."""

    def require(self, key: str = "sandbox") -> None:
        """Raises `RlplugError` unless a trivial program runs. `key` is the sandbox's key in the config."""
        opt_out = f"To run the model's programs unprotected, as in a container made for that, set {key}.isolation=none."
        tool = {"linux": "bwrap", "darwin": "sandbox-exec"}.get(sys.platform)
        if self.isolation == "auto" and not (tool and shutil.which(tool)):
            raise RlplugError(
                "There is no sandbox for the model's programs. On Linux, run `apt-get install bubblewrap`, or "
                f"`conda install -c conda-forge bubblewrap`. {opt_out}"
            )
        done = replace(self, timeout=60).run("print(6 * 7)")
        if done.stdout != "42\n":
            raise RlplugError(
                f"The sandbox does not start ({done.stderr.strip()[-300:] or done.status}). "
                f"{os_sandbox.cure(done.stderr)} {opt_out}"
            )

    def run(self, program: str, stdin: str = "") -> Execution:
        """Runs the source code `program` to its end, or until it breaks a limit."""
        with TemporaryDirectory(prefix="rlplug-sandbox-") as name, TemporaryFile() as stdin_file:
            folders = Folders(Path(name, "code").resolve(), Path(name, "scratch").resolve())
            folders.code.mkdir()
            (folders.scratch / os_sandbox.WORKING_FOLDER).mkdir(parents=True)
            (folders.code / "program.py").write_text(program, encoding="utf-8", errors="replace")
            stdin_file.write(stdin.encode(errors="replace"))
            stdin_file.seek(0)
            with self.start(folders, "program.py", stdin_file, subprocess.PIPE, subprocess.PIPE) as process:
                execution, _ = self.watch(process, folders)
                return execution

    @contextmanager
    def start(
        self, folders: Folders, file: str, stdin: Stream, stdout: Stream, stderr: Stream, is_server: bool = False
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Starts a file in `folders.code`, and kills it on exit. A server may fork, and has no limit on CPU time."""
        path = folders.code / file
        home = str(folders.scratch)
        prefix = []
        with TemporaryFile() as seccomp_file:
            if self.isolation == "auto" and sys.platform == "darwin":
                prefix = os_sandbox.sandbox_exec(folders.code, folders.scratch, is_server)
            elif self.isolation == "auto":
                seccomp_file.write(os_sandbox.one_process_filter())
                seccomp_file.seek(0)
                scratch = folders.scratch if folders.is_shared else self.scratch_mb
                prefix = os_sandbox.bubblewrap(folders.code, scratch, None if is_server else seccomp_file.fileno())
                home = "/tmp"
                path = Path("/sandbox", file)
            if prefix:  # The child's environment has no PATH to find the tool by.
                prefix[0] = shutil.which(prefix[0]) or prefix[0]
            settings = [ascii(self._limits(is_server)), ascii(os_sandbox.packages())]
            process = subprocess.Popen(
                [*prefix, os_sandbox.interpreter(), *_PYTHON_FLAGS, "-c", _LAUNCHER, path, *settings],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folders.scratch / os_sandbox.WORKING_FOLDER,
                env=ENVIRONMENT | {"HOME": home, "TMPDIR": home},
                pass_fds=[] if is_server else [seccomp_file.fileno()],
                start_new_session=True,
            )
        with process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError, PermissionError):  # It has ended.
                    os.killpg(process.pid, signal.SIGKILL)
                # The process inside the sandbox dies a moment later, and closes its pipes.
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=1)

    @property
    def cpu_seconds(self) -> int:
        """The limit that ends a loop even if the trainer is killed."""
        return math.ceil(MOST_TIMEOUTS * min(self.timeout, 1e6)) + 1  # `timeout` may be infinite.

    def _limits(self, is_server: bool) -> dict[str, int]:
        limits = {"RLIMIT_FSIZE": self.scratch_mb * 2**20, "RLIMIT_CORE": 0, "RLIMIT_NOFILE": 256}
        if not is_server:
            limits["RLIMIT_CPU"] = self.cpu_seconds
        if sys.platform != "darwin":  # macOS refuses these, so there `watch` polls the memory.
            limits["RLIMIT_AS"] = (self.memory_mb + is_server * _MB_FOR_PYTEST) * 2**20
            limits["RLIMIT_STACK"] = self.memory_mb * 2**20  # Recursion through `lru_cache` uses the C stack.
        return limits

    def watch(
        self,
        process: subprocess.Popen[bytes],
        folders: Folders,
        until: socket.socket | None = None,
        more_seconds: Callable[[bytes], float] = lambda answer: 0.0,
    ) -> tuple[Execution, bytes]:
        """Reads a process's output until it ends or breaks a limit.

        Given `until`, it waits instead for a line from that socket, or for its end, and returns that too.
        `more_seconds` gives the time that is added to the timeout, from as much of the line as has come.
        """
        output = _Output(process)
        answer = bytearray()
        deadline = time.monotonic() + self.timeout
        next_poll = time.monotonic() + _SECONDS_BETWEEN_POLLS
        breach: Status | None = None
        with selectors.DefaultSelector() as selector:
            for stream, buffer in output.streams.items():
                selector.register(stream, selectors.EVENT_READ, buffer)
            if until:
                selector.register(until, selectors.EVENT_READ, answer)
            while not breach:
                if until:
                    has_ended = answer.endswith(b"\n") or until not in selector.get_map()
                else:
                    has_ended = process.poll() is not None
                # Once the pipes have closed, nothing wakes the selector when the process ends.
                poll_seconds = _SECONDS_BETWEEN_POLLS if selector.get_map() else 0.001
                ready = selector.select(0 if has_ended else poll_seconds)
                for key, _ in ready:
                    chunk = _read(key.fd)
                    key.data.extend(chunk)
                    if not chunk:
                        selector.unregister(key.fileobj)
                if output.size > self.max_output_bytes:
                    breach = "too_much_output"
                elif has_ended and not ready:
                    breach = "too_much_scratch" if self._fills(folders) else None
                    break
                elif time.monotonic() > deadline + more_seconds(bytes(answer)) and not has_ended:
                    breach = "timeout"
                elif time.monotonic() >= next_poll:
                    if sys.platform == "darwin" and _resident_mb(process.pid) > self.memory_mb:
                        breach = "too_much_memory"
                    elif self._fills(folders):
                        breach = "too_much_scratch"
                    next_poll = time.monotonic() + _SECONDS_BETWEEN_POLLS
        return output.execution(breach, self.max_output_bytes), bytes(answer)

    def _fills(self, folders: Folders) -> bool:
        """Whether a shared folder holds more than `scratch_mb`. It is on the disk, where nothing else limits it."""
        if not folders.is_shared:
            return False
        with suppress(OSError):  # Usually it has only empty folders.
            if not any(os.listdir(entry) for entry in folders.scratch.iterdir()):
                return False
        usage = subprocess.run(["du", "-sk", folders.scratch], capture_output=True, env={"PATH": os.defpath}).stdout
        return int(usage.partition(b"\t")[0] or 0) > self.scratch_mb * 1024


def last_line(stderr: str) -> str:
    """The line of a traceback that names the error."""
    return stderr.strip().rpartition("\n")[2][:200] or "error"


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 2**16)
    except ConnectionResetError:  # A socket's other end has closed without reading everything.
        return b""


@dataclass
class _Output:
    """What a process has printed so far."""

    process: subprocess.Popen[bytes]
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)

    @property
    def streams(self) -> dict[IO[bytes], bytearray]:
        pairs = (self.process.stdout, self.stdout), (self.process.stderr, self.stderr)
        return {stream: content for stream, content in pairs if stream}

    @property
    def size(self) -> int:
        return len(self.stdout) + len(self.stderr)

    def execution(self, breach: Status | None, limit: int) -> Execution:
        sandbox_stderr, started, program_stderr = self.stderr.partition(STARTED)
        stdout = self.stdout[:limit].decode(errors="replace")
        if not started:
            return Execution("not_started", stdout, sandbox_stderr[:limit].decode(errors="replace"))
        stderr = program_stderr[:limit].decode(errors="replace")
        if breach:
            return Execution(breach, stdout, stderr)
        if not self.process.returncode:  # 0, or None for a program that is still serving when its tests end.
            return Execution("ok", stdout, stderr)
        if stderr.rstrip().endswith("MemoryError"):
            return Execution("too_much_memory", stdout, stderr)
        return Execution("error", stdout, stderr)


def _resident_mb(pid: int) -> float:
    listing = subprocess.run(["/bin/ps", "-o", "rss=", "-p", str(pid)], capture_output=True, text=True).stdout
    return int(listing.strip() or 0) / 1024  # `ps` gives kilobytes.
