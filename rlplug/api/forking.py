"""`fork=CHECKPOINT`: what a fork may not change, and how it takes its parent's records over. `run.py` drives it.

A fork resumes from a copy of its parent (see `training/parents.py`), under whatever its command changes.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlplug.api.parent_models import pin_parent_models
from rlplug.api.resuming import without
from rlplug.interfaces.component import declared
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import TYPE, within
from rlplug.interfaces.settings import Config
from rlplug.runs.changes import Options, describe_options
from rlplug.runs.component_state import read_state_json
from rlplug.runs.folder import RunFolder
from rlplug.runs.stored_images import IMAGES
from rlplug.training.parents import SWEEP_PARENTS, Parent, copy_parent, find_parent, keep_for_sweep, remove_copy

PARENT_COPY = ".parent"
"""In a fork's folder, until it has written its first checkpoint."""
FIXED = ("model", f"backend.{TYPE}")
"""The keys that a checkpoint's weights and optimiser state depend on."""
FREE_OF_WEIGHTS = ("model.reference", "model.router_replay", "model.check_prompts", "model.trust_remote_code")
RECORDS = ("rollouts", "eval", IMAGES, "tasks.jsonl", "metrics.jsonl")


def pin_parents(root: Path, jobs: Iterable[Config], resume: bool) -> None:
    """Before a sweep starts, copies its jobs' parents, which may prune those checkpoints while the jobs wait."""
    if not resume:
        remove_copy(root / SWEEP_PARENTS)
    for job in jobs:
        if job.fork:
            keep_for_sweep(find_parent(job.fork, root), root, run_files(job))
            pin_parent_models(root, job)


@contextmanager
def own_copy(parent: Parent, folder: RunFolder, config: Config) -> Iterator[Parent]:
    """Gives the parent as a copy in the fork's folder, which is removed at the end."""
    copy = copy_parent(parent, folder.path / PARENT_COPY, run_files(config))
    try:
        _refuse_finished(copy, config)
        yield copy
    finally:
        remove_copy(copy.folder.path)


def run_files(config: Config) -> list[str]:
    """What the run's components keep in its folder."""
    return sorted({name for part in config.parts().values() for name in declared(type(part), "run_files")})


def refuse_other_model(options: Options, parent: Parent, config: Config) -> None:
    """Refuses the changes under which the parent's checkpoint would be of another model."""
    options = without(options, [*config.may_change(), *FREE_OF_WEIGHTS])
    fixed = {key: values for key, values in options.items() if within(key, FIXED)}
    if fixed:
        raise RlplugError(
            f"A fork keeps its parent's model and back end, so it cannot change these: {describe_options(fixed)}. "
            f"To start a new run from the weights alone, set model.name={parent.name} in place of fork."
        )
    saved = sorted(folder.name for folder in parent.checkpoint.glob("policies/*"))
    wanted = sorted(config.generator.policies())
    if saved != wanted:
        raise RlplugError(
            f"The parent trained the policies {', '.join(saved)}, and the fork has {', '.join(wanted)}. "
            f"To start them from its weights, set model.name={parent.name} in place of fork."
        )


def _refuse_finished(parent: Parent, config: Config) -> None:
    """Refuses a fork that would take no step. Its steps and tokens count on from the parent's."""
    trainer = config.trainer
    if trainer.steps <= parent.step:
        raise RlplugError(
            f"The fork begins after step {parent.step}, and trainer.steps={trainer.steps} counts from the parent's "
            f"start. Set it above {parent.step}."
        )
    spent = read_state_json(parent.checkpoint)["tokens"]
    if trainer.token_budget is not None and trainer.token_budget <= spent:
        raise RlplugError(f"The parent has generated {spent} tokens by then. Set trainer.token_budget above that.")


def adopt_records(copy: RunFolder, folder: RunFolder, config: Config) -> None:
    """Moves the parent's records, and its components' files, from the copy into the fork's folder."""
    for name in [*RECORDS, *run_files(config)]:
        target = folder.path / name
        if target.is_dir():  # From an earlier start that was killed.
            shutil.rmtree(target)
        if (copy.path / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (copy.path / name).replace(target)
