"""Where runs go: new folders, the lock on one, earlier attempts, and a sweep's records of failed jobs.

A sweep is a folder of runs over several settings, and each of those runs is a job. Hydra marks it with `multirun.yaml`.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from rlplug.interfaces.errors import RlplugError
from rlplug.runs.folder import RunFolder
from rlplug.runs.stored_images import IMAGES

logger = logging.getLogger(__name__)
RUNNING = ".running"
"""The file that a run's process keeps locked. Unlike a lock on the folder, other machines see this one over NFS."""


def is_used(path: Path) -> bool:
    """Whether a folder holds anything but hidden files."""
    return any(not entry.name.startswith(".") for entry in path.iterdir())


def error_file(job: Path) -> Path:
    """Where a sweep records why a job failed. It is not in the job's folder, which may not exist."""
    return job.with_name(f"{job.name}.error")


def sweep_errors(root: Path) -> dict[Path, str]:
    """A sweep's error files, each with the cause from its first line."""
    if not (root / "multirun.yaml").is_file():
        return {}
    files = sorted(root.glob("*.error"))
    return {file: file.read_text(encoding="utf-8").partition("\n")[0] for file in files if file.is_file()}


def find_runs(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each run's folder at or below `folder`, with its sweep's record of its failure."""
    if (folder / "run.json").is_file():
        yield folder, None
    elif folder.is_dir():
        errors = {file.with_suffix(""): cause for file, cause in sweep_errors(folder).items()}
        yield from errors.items()
        for inner in sorted(folder.iterdir()):
            if not inner.name.startswith(".") and inner not in errors:
                yield from find_runs(inner)


def fresh_path() -> Path:
    """Creates an unused folder under `runs/`."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for number in count(1):
        path = Path("runs", stamp if number == 1 else f"{stamp}_{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def set_records_aside(run_dir: Path) -> Path | None:
    """Before a run starts again from step 0, keeps its records as a run of their own in `attempts/N`.

    Returns that folder, or None if nothing was recorded.
    """
    recorded = [run_dir / name for name in ("rollouts", "eval", IMAGES, "curves.png") if (run_dir / name).exists()]
    metrics = run_dir / "metrics.jsonl"
    has_metrics = metrics.is_file() and metrics.stat().st_size > 0
    if not (run_dir / "run.json").is_file() or not (recorded or has_metrics):
        return None
    numbered = (run_dir / "attempts" / str(number) for number in count(1))
    aside = next(path for path in numbered if not path.exists())
    aside.mkdir(parents=True)
    # These are copied, so that `run_dir` is still a run if the process is killed here.
    for name in ("run.json", "config.yaml", "metrics.jsonl", "tasks.jsonl"):
        if (run_dir / name).is_file():
            shutil.copyfile(run_dir / name, aside / name)
    for path in recorded:
        path.rename(aside / path.name)
    return aside


@contextmanager
def claim(path: Path, resume: bool, wait: bool = False, option: str = "run_dir") -> Iterator[RunFolder]:
    """Locks the folder that `option` names for this process. If nothing gets written, it is removed at the end."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise RlplugError(f"Cannot use {path} as {option} ({error.strerror}). Choose another folder.") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RlplugError(f"Another run is using {path}. Wait for it, or choose another {option}.") from None
        if is_used(path) and not resume:
            raise RlplugError(f"{path} is not empty. Add resume=true to continue its run, or choose another run_dir.")
        try:
            with _marked_as_running(path):
                yield RunFolder(path)
        finally:
            is_empty = not any(path.iterdir())
            if is_empty and not (path.is_symlink() or path.is_mount() or path.samefile(".")):
                path.rmdir()
    finally:
        os.close(descriptor)


@contextmanager
def _marked_as_running(path: Path) -> Iterator[None]:
    if not os.access(path, os.W_OK):  # A finished run may be read-only, and nothing can run there.
        yield
        return
    with (path / RUNNING).open("w") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX)  # It waits only for a reader in `is_running`.
        except OSError as error:
            logger.warning("Files in %s cannot be locked (%s), so a killed run will seem to go on.", path, error)
        try:
            yield
        finally:
            (path / RUNNING).unlink(missing_ok=True)


def is_running(path: Path) -> bool:
    """Whether a process is at work in a run's folder. After a kill, `run.json` still says so."""
    try:
        with (path / RUNNING).open("rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is locked, or else this file system cannot tell.
        return True
    return False
