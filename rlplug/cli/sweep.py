"""A sweep's folders and jobs, under any of Hydra's sweepers and launchers.

Each job runs in a process of its own. So its memory is freed for the next, and not even a crash ends the others.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rlplug.api.run import run
from rlplug.cli.devices import own_gpu
from rlplug.cli.job_server import can_fork, fork_jobs, run_forked
from rlplug.config.compose import rebuild
from rlplug.config.stored import aligned, canonical, origin_of
from rlplug.config.values import describe
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import flatten, within
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import RunFolder
from rlplug.runs.result import Result
from rlplug.runs.run_dirs import error_file, sweep_errors
from rlplug.toolkit import terminal


@dataclass(frozen=True)
class Sweep:
    root: Path
    earlier: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """The config of each job that the folder held when the sweep began."""
    old_errors: dict[Path, int] = field(default_factory=dict)
    """When each record of a failure that it held then was written."""

    def folder(self, swept: Mapping[str, str], config: Config) -> Path:
        """A job's folder, named from its swept values, unless a sweep over other keys has begun the same job."""
        name = ",".join(f"{key}={value}" for key, value in swept.items()) or "job"
        safe = re.sub(r"[^\w.,=+\[\]-]", "_", name)[:150]
        named = self.root / (name if safe == name else f"{safe}-{derive(name) % 16**6:06x}")
        described, free = canonical(describe(config), Path.cwd()), config.may_change()

        def same(folder: Path) -> bool:
            keys = {part.partition("=")[0] for part in f"{name},{folder.name}".split(",")}
            configs, gaps = aligned([self.earlier[folder], described])
            was, now = map(flatten, configs)
            differing = {key for key in now | was if now.get(key) != was.get(key)}
            # A swept value counts as it is, even if it is the default that an older job is otherwise taken to have.
            differing |= keys & {gap.key for gap in gaps}
            return all(within(key, free) and not {key, key.removesuffix(".type")} & keys for key in differing)

        return named if named in self.earlier else next(filter(same, self.earlier), named)

    def begin(self, resume: bool) -> None:
        if (self.root / "run.json").exists() or self.root.is_file():
            raise RlplugError(f"{self.root} is a single run or a file. Choose another run_dir for the sweep.")
        if not resume and any(self.root.glob("*/run.json")):
            raise RlplugError(f"{self.root} holds a sweep. Add resume=true to continue it, or choose another run_dir.")
        self.old_errors.update({file: file.stat().st_mtime_ns for file in sweep_errors(self.root)})
        for file in sorted(self.root.glob("*/config.yaml")):
            stored = RunFolder(file.parent).config()
            self.earlier[file.parent] = canonical(stored, origin_of(file.parent, stored))

    def tidy(self) -> None:
        """Leaves no folder of a sweep that never started."""
        if self.root.is_dir() and {entry.name for entry in self.root.iterdir()} <= {"multirun.yaml"}:
            (self.root / "multirun.yaml").unlink(missing_ok=True)
            self.root.rmdir()

    def report_failures(self) -> None:
        """Of this command's jobs. An earlier one's may no longer be asked for."""
        errors = sweep_errors(self.root).items()
        if failed := {file: why for file, why in errors if file.stat().st_mtime_ns != self.old_errors.get(file)}:
            causes = "".join(f"\n  {file.stem}: {cause}" for file, cause in failed.items())
            raise RlplugError(f"These jobs failed. With resume=true, the sweep tries them again.{causes}")


def run_job(
    described: Mapping[str, Any],
    in_parallel: bool,
    shares_gpus: bool = False,
    quiet: bool = False,
    environment: Mapping[str, str] = {},
) -> float | None:
    """Returns the final evaluation reward, or None after a failure, which it records beside the job's folder."""
    folder = Path(described["run_dir"])
    if not quiet:
        terminal.say(f"Job {folder.name}", "bold")
    error_file(folder).unlink(missing_ok=True)
    program = f"from {__name__} import serve; serve({in_parallel}, {quiet}, {can_fork(described)})"
    placed: AbstractContextManager[dict[str, str]] = (
        own_gpu(described, folder.parent) if shares_gpus else nullcontext({})
    )
    with placed as gpu:
        status = (run_forked if can_fork(described) else _run_anew)(
            program, described, {**os.environ, **environment, **gpu}
        )
    if status == 0:
        return next(reversed(Result(folder, RunFolder(folder).metrics()).series("eval/reward")), None)
    if not error_file(folder).exists():
        hint = " It may have run out of memory." * (status == -9)
        error_file(folder).write_text(f"Its process ended with status {status}.{hint}\n", encoding="utf-8")
    return None


def _run_anew(program: str, described: Mapping[str, Any], environment: Mapping[str, str]) -> int:
    with subprocess.Popen(
        [sys.executable, "-P", "-c", program], stdin=subprocess.PIPE, text=True, env=environment
    ) as process:
        with suppress(BrokenPipeError):  # Its status tells.
            print(json.dumps(described), file=process.stdin, flush=True)
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.communicate()  # Closes its input, and lets it finish its records.
            raise


def serve(in_parallel: bool, quiet: bool, forks: bool) -> None:
    """The job's own process, or the one that forks it."""
    job = partial(_take, in_parallel, quiet)
    if forks:
        fork_jobs(job)
    else:
        job(json.loads(sys.stdin.readline()))


def _take(in_parallel: bool, quiet: bool, described: dict[str, Any]) -> None:
    ending = threading.Event()
    threading.Thread(target=_end_with_sweep, args=(ending,), daemon=True).start()
    folder = Path(described["run_dir"])
    terminal.show_log()
    if in_parallel:
        terminal.share_with_others(folder.name)
    terminal.console.quiet = quiet
    try:
        # A sweeper may propose the same values twice, and a cluster may start a job again.
        run(rebuild(described | {"resume": True}), wait=True)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        known = isinstance(error, RlplugError)
        cause = " ".join(f"{error}".split()) if known else " ".join(f"{type(error).__name__}: {error}".split())
        report = "\n".join([cause, *(getattr(error, "__notes__", []) if known else [traceback.format_exc()])])
        error_file(folder).write_text(report + "\n", encoding="utf-8", errors="backslashreplace")
        terminal.say(f"error: {report}", "red")
        sys.exit(1)
    finally:
        ending.set()


def _end_with_sweep(ending: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    if not ending.wait(3):  # Ctrl-C has reached both processes, and the job is ending by itself.
        os.kill(os.getpid(), signal.SIGTERM)
