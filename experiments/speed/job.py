"""Times one trainer, in a process of its own so that its memory can be measured."""

import json
import resource
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from workloads import Workload, write_tasks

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

    def measure(self, gsm8k: Path | None) -> Step:
        """The median of each figure, and "peak_gb"."""
        with TemporaryDirectory() as name:
            folder = Path(name)
            write_tasks(self.workload, gsm8k, folder / "tasks.jsonl")
            (folder / "job.json").write_text(json.dumps(asdict(self)), encoding="utf-8")
            done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{done.stderr[-3000:]}\n{self.trainer} ended with status {done.returncode}.")
            _, *steps = json.loads((folder / "steps.json").read_bytes())
        return {name: median(step[name] for step in steps) for name in steps[0]}


def peak_gb(device: str) -> float:
    """Of a CUDA device, or else of this process."""
    if device.startswith("cuda"):
        return float(import_module("torch").cuda.max_memory_allocated(device) / 1e9)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(folder: Path) -> None:
    saved = json.loads((folder / "job.json").read_bytes())
    job = Job(**saved | {"workload": Workload(**saved["workload"])})
    steps = import_module(f"time_{job.trainer}").steps(job, folder)
    (folder / "steps.json").write_text(json.dumps([step | {"peak_gb": peak_gb(job.device)} for step in steps]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
