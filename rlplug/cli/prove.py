"""`rlplug prove OVERRIDES...`"""

import argparse
import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import Any

from rlplug.api import configure, provenance
from rlplug.api.environment import environment
from rlplug.api.run import prepare_models
from rlplug.cli.compare import text_of
from rlplug.cli.job_server import close_server
from rlplug.cli.sweep import Sweep, run_job
from rlplug.comparison.report import compare
from rlplug.config.values import describe
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import in_threads
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import RunFolder
from rlplug.runs.run_dirs import fresh_path
from rlplug.toolkit.terminal import say
from rlplug.training.checkpoints import checkpoints

GROUND = "experiment=proving_ground"
SEVERAL_UPDATES = "trainer.minibatches=4"
"""With one update a rollout the ratio is 1, and most losses give GRPO's gradient."""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug prove", description="Runs a method and a baseline on the proving ground, and gives a verdict."
    )
    parser.add_argument("method", nargs="+", metavar="OVERRIDE", help="such as advantage=rank.py:Rank")
    parser.add_argument("--baseline", default="algorithm=grpo", help="its overrides (default: %(default)s)")
    parser.add_argument("--both", default="", help=f"overrides for both, such as {SEVERAL_UPDATES}")
    parser.add_argument("--seeds", type=int, choices=range(1, 1001), default=10, metavar="N", help="10 by default")
    parser.add_argument("--metric", default="eval/reward", help="as for rlplug compare")
    parser.add_argument("--run-dir", type=Path, help="given again, the runs that it holds are kept")
    options = parser.parse_intermixed_args(arguments)
    root, both = (options.run_dir or fresh_path()).expanduser(), shlex.split(options.both)
    sides = [shlex.split(options.baseline), options.method]
    baseline, method = (configure(GROUND, *both, *side) for side in sides)
    if type(method.loss) is not type(baseline.loss) and method.trainer.epochs * method.trainer.minibatches == 1:
        say(f"Both get {SEVERAL_UPDATES}, since losses differ only once the policy has moved from the sampler.")
        both.append(SEVERAL_UPDATES)
    jobs = [job_in(root, [GROUND, *both], [*side, f"seed={seed}"]) for seed in range(options.seeds) for side in sides]
    run_jobs(root, jobs)
    folders = [str(job.run_dir) for job in jobs]
    summary = compare(*folders, baseline=folders[0], metric=options.metric, html=root / "comparison.html")
    print(text_of(summary))
    say(f"The runs are in {root}, with their curves in comparison.html.")


def job_in(root: Path, shared: Sequence[str], own: Sequence[str]) -> Config:
    """Its folder is named from its `own` overrides."""
    config = configure(*shared, *own)
    config.run_dir = Sweep(root).folder(dict(x.partition("=")[::2] for x in own), config)
    return config


def _refuse_if_stale(job: Config) -> None:
    """A finished run is kept without a look at its sources, so the verdict would be on the method as it was."""
    if not job.run_dir or not all((job.run_dir / name).is_file() for name in ("run.json", "config.yaml")):
        return
    info, was = (folder := RunFolder(job.run_dir)).info(), folder.config()["trainer"]
    if info["status"] != "finished" and not checkpoints(job.run_dir):
        return  # It starts again, as after a mistake in the method has been fixed.
    sources = provenance.trace(job.parts(), info["sources"], job.needs().ref_logprobs, accept_changes=False)
    changes, plugins = provenance.what_changed(info["sources"], sources), environment({})["plugins"]
    for package in dict.fromkeys(info.get("packages_of", {}).values()):
        changes += [f"the code of {package}"] * (plugins.get(package) != info["plugins"][package])
    # A run can be trained on, and not cut back.
    for key in ("steps", "token_budget"):
        changes += [f"trainer.{key}"] * ((getattr(job.trainer, key) or math.inf) < (was.get(key) or math.inf))
    if changes:
        raise RlplugError(f"Changed since {job.run_dir} was trained: {'; '.join(changes)}. Choose another --run-dir.")


def run_jobs(root: Path, jobs: Iterable[Config]) -> None:
    """One on each core. Those that have finished before are left as they are."""
    described: dict[Path | None, Mapping[str, Any]] = {}
    for job in jobs:
        prepare_models(job)  # Here, where it has all the cores.
        _refuse_if_stale(job)
        described[job.run_dir] = describe(job)
    root.mkdir(parents=True, exist_ok=True)
    (sweep := Sweep(root)).begin(resume=True)
    queue, stopping = iter(list(enumerate(described.values(), 1))), Event()

    def work(_: int) -> None:
        try:
            for number, job in queue:
                if stopping.is_set():
                    return
                reward = run_job(job, in_parallel=True, quiet=True, environment={"OMP_NUM_THREADS": "1"})
                outcome = "no eval/reward" if reward is None else f"eval/reward {reward:.3f}"
                say(f"{number}/{len(described)} {Path(job['run_dir']).name}: {outcome}")
        finally:
            close_server()

    try:
        in_threads(
            work, range(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
        )
    finally:
        stopping.set()
    sweep.report_failures()
