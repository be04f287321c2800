"""Times one trainer, in a process of its own so that its memory can be measured."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import random_model
from workloads import Workload, read_gsm8k, write_picture_tasks, write_tasks

Step = dict[str, float]
"""The seconds of the "step", of which "sample" and "update", and the "tokens" that were sampled and trained."""


@dataclass(frozen=True)
class Job:
    trainer: str
    """The X of a module `time_X`, whose `steps(job, folder)` trains on the folder's `tasks.jsonl`."""
    workload: Workload
    model: str
    steps: int
    """The first warms up, and is not counted."""
    device: str
    precision: str
    micro_batch: int = 4
    """TRL's."""
    overrides: list[str] = field(default_factory=list)
    """rlplug's."""
    checkout: str | None = None
    """A folder with another commit of rlplug."""

    def measure(self, gsm8k: Path | None) -> Step:
        """The median of each figure, "peak_gb", and "start": the seconds that the process took beyond steady steps."""
        with TemporaryDirectory() as name:
            folder = Path(name)
            is_random = self.model == random_model.RANDOM
            if self.workload.images:
                write_picture_tasks(self.workload, folder / "tasks.jsonl")
            else:
                problems = random_model.problems() if is_random else read_gsm8k(gsm8k)
                write_tasks(self.workload, problems, folder / "tasks.jsonl")
            job = replace(self, model=random_model.folder().name) if is_random else self
            (folder / "job.json").write_text(json.dumps(asdict(job)), encoding="utf-8")
            environment, start = (
                os.environ | ({"PYTHONPATH": self.checkout} if self.checkout else {}),
                time.perf_counter(),
            )
            done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True, env=environment)
            seconds = time.perf_counter() - start
            if done.returncode:
                raise SystemExit(f"{done.stderr[-3000:]}\n{self.trainer} ended with status {done.returncode}.")
            steps = json.loads((folder / "steps.json").read_bytes())[1:]
        figures = {name: median(step[name] for step in steps) for name in steps[0]}
        return figures | {"start": seconds - self.steps * figures.get("step", 0)}


def peak_gb(device: str) -> float:
    """Of a CUDA device, or else of this process or its largest child."""
    if device.startswith("cuda"):
        return float(import_module("torch").cuda.max_memory_allocated(device) / 1e9)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(folder: Path) -> None:
    saved = json.loads((folder / "job.json").read_bytes())
    job = Job(**saved | {"workload": Workload(**saved["workload"])})
    steps = import_module(f"time_{job.trainer}").steps(job, folder)
    (folder / "steps.json").write_text(json.dumps([step | {"peak_gb": peak_gb(job.device)} for step in steps]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
