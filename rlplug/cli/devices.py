"""GPUs for a sweep's jobs, which neither joblib nor Slurm hands out unasked."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rlplug.interfaces.keys import flatten

VISIBLE = "CUDA_VISIBLE_DEVICES"


def wants_a_gpu(described: Mapping[str, Any]) -> bool:
    return str(described["backend"].get("device", "cpu")).startswith(("auto", "cuda"))


def slurm_is_asked(launcher: Mapping[str, Any]) -> bool:
    """Whether submitit's settings say anything about GPUs, even that there be none."""
    stated = [key for key, value in flatten(launcher).items() if value is not None]
    return any(key.rpartition(".")[2].startswith(("gpus", "gres")) for key in stated)


@contextmanager
def own_gpu(described: Mapping[str, Any], sweep: Path) -> Iterator[dict[str, str]]:
    """The environment in which a job sees one of this machine's GPUs, such that running jobs are spread evenly.

    A config that names a GPU by its number sees them all.
    """
    numbered = any(str(value).startswith("cuda:") for value in flatten(described).values())
    if numbered or not wants_a_gpu(described) or len(gpus := _gpus()) < 2:
        yield {}
        return
    (slots := sweep / ".slots").mkdir(parents=True, exist_ok=True)
    for slot in count():
        with (slots / str(slot)).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield {VISIBLE: gpus[slot % len(gpus)]}
            return


def _gpus() -> list[str]:
    """Without a framework, which would take seconds to import and hold memory on a GPU."""
    if VISIBLE in os.environ:
        return [name.strip() for name in os.environ[VISIBLE].split(",") if name.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return done.stdout.split() if done.returncode == 0 else []  # It fails where there is no driver, and so no GPU.
