"""Gives GPUs to a sweep's jobs, which neither joblib nor Slurm does by default."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rlplug.interfaces.keys import flatten
from rlplug.toolkit.gpus import VISIBLE, visible_gpus


def wants_a_gpu(job: Mapping[str, Any]) -> bool:
    """Whether `job`, a config as plain data, asks for a GPU. A plugin's back end may have no `device`."""
    return str(job["backend"].get("device", "cpu")).startswith(("auto", "cuda"))


def mentions_gpus(launcher: Mapping[str, Any]) -> bool:
    """Whether submitit's settings say anything about GPUs, even that there be none."""
    stated = [key for key, value in flatten(launcher).items() if value is not None]
    return any(key.rpartition(".")[2].startswith(("gpus", "gres")) for key in stated)


@contextmanager
def own_gpu(job: Mapping[str, Any], sweep: Path) -> Iterator[dict[str, str]]:
    """Yields the environment variables that show a job one of this machine's GPUs. Running jobs are spread evenly.

    A job whose config names a GPU by its number sees them all.
    """
    names_a_gpu = any(str(value).startswith("cuda:") for value in flatten(job).values())
    gpus = visible_gpus() if wants_a_gpu(job) and not names_a_gpu else []
    if len(gpus) < 2:
        yield {}
        return
    # Each running job locks the lowest-numbered free file in `.slots`. Slot n uses GPU n modulo the number of GPUs.
    slots = sweep / ".slots"
    slots.mkdir(parents=True, exist_ok=True)
    for slot in count():
        with (slots / str(slot)).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield {VISIBLE: gpus[slot % len(gpus)]}
            return
