"""Runs a Python program with limits, and without the network, the user's files or the environment's secrets."""

import json
import math
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Literal, TypeAlias

from rlplug import RlplugError, option
from rlplug_sandbox import isolation

Status: TypeAlias = Literal["ok", "error", "timeout", "too_much_output", "too_much_memory", "not_started"]
Stream: TypeAlias = int | IO[bytes]
STARTED = b"\x01"
_START = """
import json, os, resource, runpy, site, sys
program, limits, packages = sys.argv[1], *map(json.loads, sys.argv[2:])
for name, limit in limits.items():
    hard = resource.getrlimit(getattr(resource, name))[1]
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(getattr(resource, name), (limit, limit))
sys.path += packages
sys.argv = [program]
site.setquit()
os.write(2, b"\\x01")
runpy.run_path(program, run_name="__main__")
"""
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT |= {"MALLOC_ARENA_MAX": "2"}  # Each thread's arena would reserve 64 MB of the address space.


@dataclass(frozen=True)
class Execution:
    status: Status
    stdout: str
    stderr: str


@dataclass(kw_only=True)
class Sandbox:
    """A program is one process, which may import the standard library and the installed packages."""

    may_change = ("isolation",)

    isolation: Literal["auto", "none"] = "auto"
    """With none, a program has the limits but no sandbox, and can do all that the user can."""
    timeout: float = option(5.0, above=0)
    memory_mb: int = option(1024, at_least=32)
    scratch_mb: int = option(64, at_least=1)
    max_output_bytes: int = option(2**22, at_least=1)

    def require(self, key: str = "sandbox") -> None:
        """Raises unless a program runs in it. `key` is its place in the config."""
        opt_out = f"To run the model's programs unprotected, as in a container made for that, set {key}.isolation=none."
        tool = {"linux": "bwrap", "darwin": "sandbox-exec"}.get(sys.platform)
        if self.isolation == "auto" and not (tool and shutil.which(tool)):
            raise RlplugError(
                "There is no sandbox for the model's programs. On Linux, run `apt-get install bubblewrap`, or "
                f"`conda install -c conda-forge bubblewrap`. {opt_out}"
            )
        if (done := replace(self, timeout=60).run("print(6 * 7)")).stdout != "42\n":
            raise RlplugError(
                f"The sandbox does not start ({done.stderr.strip()[-300:] or done.status}). It needs bubblewrap 0.8 "
                f"or newer, and user namespaces, which a container may forbid. {opt_out}"
            )

    def run(self, program: str, stdin: str = "") -> Execution:
        with TemporaryFile() as given:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            with self._started(program, given, subprocess.PIPE) as process:
                return self._watch([process])[0]

    def run_pair(self, program: str, examiner: str) -> tuple[Execution, Execution]:
        """Each in a sandbox of its own, reading what the other writes. It ends when the examiner does."""
        with ExitStack() as stack:
            with ExitStack() as ends:  # Closed here, so that each notices the other's end.
                (hears, asks), (listens, answers) = os.pipe(), os.pipe()
                for end in (hears, asks, listens, answers):
                    ends.callback(os.close, end)
                both = ((program, hears, answers), (examiner, listens, asks))
                processes = [stack.enter_context(self._started(*each)) for each in both]
            first, second = self._watch(processes)
            return first, second

    @contextmanager
    def _started(self, program: str, stdin: Stream, stdout: Stream) -> Iterator[subprocess.Popen[bytes]]:
        with TemporaryDirectory(prefix="rlplug-sandbox-") as name, TemporaryFile() as rules:
            folder, scratch = Path(name, "program").resolve(), Path(name, "scratch").resolve()
            for each in (folder, scratch):
                each.mkdir()
            (path := folder / isolation.PROGRAM).write_text(program, encoding="utf-8", errors="replace")
            around, home = [], str(scratch)
            if self.isolation == "auto" and sys.platform == "darwin":
                around = isolation.sandbox_exec(folder, scratch)
            elif self.isolation == "auto":
                rules.write(isolation.one_process_filter())
                rules.seek(0)
                around, home = isolation.bubblewrap(folder, self.scratch_mb, rules.fileno()), "/tmp"
                path = Path("/sandbox", isolation.PROGRAM)
            around[:1] = [shutil.which(tool) or tool for tool in around[:1]]
            settings = map(json.dumps, (self._limits(), isolation.packages()))
            with subprocess.Popen(
                [*around, isolation.interpreter(), "-s", "-S", "-B", "-P", "-c", _START, path, *settings],
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                cwd=scratch,
                env=ENVIRONMENT | {"HOME": home, "TMPDIR": home},
                pass_fds=[rules.fileno()],
                start_new_session=True,
            ) as process:
                try:
                    yield process
                finally:
                    with suppress(ProcessLookupError, PermissionError):  # It has ended.
                        os.killpg(process.pid, signal.SIGKILL)
                    # What is inside dies a moment later, and closes its pipes.
                    with suppress(subprocess.TimeoutExpired):
                        process.communicate(timeout=1)

    def _limits(self) -> dict[str, int]:
        """The limit on CPU time ends a loop even if the trainer is killed. macOS refuses one on the address space."""
        limits = {"RLIMIT_CPU": math.ceil(min(self.timeout, 1e6)) + 1, "RLIMIT_FSIZE": self.scratch_mb * 2**20}
        memory = {} if sys.platform == "darwin" else {"RLIMIT_AS": self.memory_mb * 2**20}
        return limits | memory | {"RLIMIT_CORE": 0, "RLIMIT_NOFILE": 256}

    def _watch(self, processes: list[subprocess.Popen[bytes]]) -> list[Execution]:
        """Until the last of them ends, or one breaks a limit."""
        outputs, deadline = [_Output(process) for process in processes], time.monotonic() + self.timeout
        breach: Status | None = None
        with selectors.DefaultSelector() as selector:
            for output in outputs:
                for stream, content in output.streams.items():
                    selector.register(stream, selectors.EVENT_READ, content)
            while not breach:
                has_ended = processes[-1].poll() is not None
                ready = selector.select(0 if has_ended else 0.1 if selector.get_map() else 0.001)
                for key, _ in ready:
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        selector.unregister(key.fileobj)
                if has_ended and not ready:
                    break
                if any(output.size > self.max_output_bytes for output in outputs):
                    breach = "too_much_output"
                elif time.monotonic() > deadline and not has_ended:
                    breach = "timeout"
                elif sys.platform == "darwin" and not ready and _resident_mb(processes[0].pid) > self.memory_mb:
                    breach = "too_much_memory"
        return [output.execution(breach, self.max_output_bytes) for output in outputs]


@dataclass
class _Output:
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
        before, started, after = self.stderr.partition(STARTED)
        stdout, stderr = (text[:limit].decode(errors="replace") for text in (self.stdout, after if started else before))
        if not started:
            return Execution("not_started", stdout, stderr)
        if breach or not self.process.returncode:
            return Execution(breach or "ok", stdout, stderr)
        return Execution("too_much_memory" if stderr.rstrip().endswith("MemoryError") else "error", stdout, stderr)


def _resident_mb(pid: int) -> float:
    said = subprocess.run(["/bin/ps", "-o", "rss=", "-p", str(pid)], capture_output=True, text=True).stdout
    return int(said.strip() or 0) / 1024
