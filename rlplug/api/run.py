"""A whole run: claims its folder, starts, forks or resumes it, and records how it ends."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplug.api import forking, provenance, reuse
from rlplug.api.assembly import Assembly, assemble
from rlplug.api.continuing import continued
from rlplug.api.lineage import lineage, materialise_runs, named_experiments
from rlplug.api.parent_models import own_models
from rlplug.api.resource_errors import explain_resource_errors
from rlplug.api.resuming import check_unchanged
from rlplug.api.run_info import run_info, stored_form
from rlplug.api.steps import take_steps
from rlplug.config.compose import compose
from rlplug.config.from_python import from_call
from rlplug.config.values import describe
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import TEACHER, Config, Trainer
from rlplug.runs.changes import describe_options
from rlplug.runs.curves import draw_curves
from rlplug.runs.evaluation_folder import refuse_evaluation
from rlplug.runs.folder import RunFolder
from rlplug.runs.migrations import upgrade_tracker_files
from rlplug.runs.result import Result
from rlplug.runs.run_dirs import claim, fresh_path, is_used, set_records_aside
from rlplug.toolkit.paths import cache_folder, nearest_paths
from rlplug.training import checkpoints, disk
from rlplug.training.best_checkpoint import BestCheckpoint, find_best
from rlplug.training.checkpoints import PendingStep
from rlplug.training.data import HOW_TO_EVALUATE
from rlplug.training.parents import find_parent, refuse_inside, remove_copy
from rlplug.training.preview import Preview, show_notes

logger = logging.getLogger(__name__)


def run(config: Config, wait: bool = False) -> Result:
    """Trains. With `wait`, it waits for a folder that another run has locked."""
    with explain_resource_errors(), config.backend.processes() as is_main_rank:
        if is_main_rank:
            return _run_on_main_rank(config, wait)
        return Result(config.run_dir or Path(), metrics=[])  # Under torchrun, only the main rank has metrics.


def prepare_models(config: Config, training: bool = True) -> None:
    """Where an option names a run or `experiment:NAME` as its model, puts a model's folder in its place."""
    for component, option, name in named_experiments(config, training):
        setattr(component, option, str(_trained_experiment(name)))
    materialise_runs(config, training)


def _trained_experiment(name: str) -> Path:
    """The cached run of an experiment preset, which is trained if it is not there."""
    recipe = compose(from_call([f"experiment={name}"], {}))
    made_from = {key: value for key, value in describe(recipe).items() if key != "backend"}
    folder = cache_folder() / f"{Path(name).stem}-{derive(json.dumps(made_from)) % 16**8:08x}"
    if not ((folder / "run.json").is_file() and RunFolder(folder).info()["status"] == "finished"):
        logger.info("Training the model of experiment=%s into %s. That happens only once.", name, folder)
        recipe.run_dir = folder
        recipe.resume = True
        recipe.check()
        _run_on_main_rank(recipe, wait=True)
    return folder


def _run_on_main_rank(config: Config, wait: bool) -> Result:
    run_dir = config.run_dir.expanduser() if config.run_dir else fresh_path()
    config.run_dir = run_dir
    refuse_evaluation(run_dir)
    if config.fork and not (config.resume and (run_dir / "config.yaml").is_file()):
        refuse_inside(run_dir, find_parent(config.fork, sweep=run_dir.parent))
    prepare_models(config)
    if config.resume and not wait and not run_dir.exists():
        hint = "".join(f" Did you mean {path}?" for path in nearest_paths(run_dir)[:1])
        logger.warning("There is no %s to resume, so a new run starts there.%s", run_dir, hint)
    # Users' code may change the working folder, so the run's folder is held by its absolute path.
    with claim(run_dir.absolute(), config.resume, wait) as folder, own_models(config, folder.path):
        remove_copy(folder.path / forking.PARENT_COPY)  # A fork that was killed at its start has left one.
        earlier = folder.info() if is_used(folder.path) else None
        if earlier and (folder.path / "config.yaml").is_file():
            adjusted = check_unchanged(folder, config)
            if earlier["status"] == "finished" and not _asks_for_more(config.trainer, folder):
                if adjusted:
                    raise RlplugError(
                        f"{run_dir} has finished, so this would change nothing: {describe_options(adjusted)}. "
                        "Raise trainer.steps, or score the run with rlplug eval."
                    )
                logger.info("%s has finished. To train on, raise trainer.steps and any token_budget.", run_dir)
                return Result(run_dir, folder.metrics())
        if earlier and checkpoints.checkpoints(folder.path):
            _resume(config, folder)
        elif config.fork:
            _fork(config, folder)
        else:
            _start(config, folder)
        path = run_dir if run_dir.absolute() == folder.path else folder.path
        _show_best(folder)
        logger.info("The run is in %s.", path)
        return Result(path, folder.metrics())


def _show_best(folder: RunFolder) -> None:
    found = find_best(folder)
    if found:
        logger.info("The best checkpoint is %s. `rlplug export --best` takes that one.", found[1])


def _asks_for_more(trainer: Trainer, folder: RunFolder) -> bool:
    """Whether a finished run is given more steps or tokens than it had."""
    was = folder.config()["trainer"]
    budget = trainer.token_budget or math.inf
    spent = max((row.get("tokens/total", 0) for row in folder.metrics()), default=0)
    return spent < budget and (trainer.steps > was["steps"] or budget > (was["token_budget"] or math.inf))


def _start(config: Config, folder: RunFolder) -> None:
    components = config.parts()
    reuse.refuse_used(components)
    # These three are taken before `setup`, which may leave seed-dependent state in a component.
    described = stored_form(config)
    dependency_hashes = provenance.dependency_hashes(components)
    attributes = reuse.state_attributes(components)
    with assemble(config, folder.path) as parts, reuse.marking_changed(components, attributes):
        _expect_teachers_to_be_used(parts)
        info = run_info(parts)
        # The model's files and the user's code are hashed after loading, so that a mistake in the data shows before any
        # download.
        info["sources"] = provenance.trace(components, {}, config.needs().ref_logprobs, config.accept_changes)
        info["accepted_changes"] = []
        info["changes"] = []
        info["lineage"] = lineage(config)
        info["dependency_hashes"] = dependency_hashes
        _begin(folder, info, described)
        _train(parts, folder, pending=None)


def _begin(folder: RunFolder, info: Mapping[str, Any], described: Mapping[str, Any]) -> None:
    aside = set_records_aside(folder.path)
    if aside:
        logger.warning("The run has no checkpoint, so it starts again. What it had recorded is now in %s.", aside)
    folder.begin(info, described, after_step=-1)  # -1 keeps no earlier record, not even of step 0.


def _expect_teachers_to_be_used(parts: Assembly) -> None:
    """Built-in methods ask for their teacher in `setup`. Other components have until the first update."""
    config = parts.runtime.config
    parts.state.expected_teachers = list(config.teachers)
    if config.teacher is not None:
        parts.state.expected_teachers.insert(0, TEACHER)
    if all(type(part).__module__.startswith("rlplug.") for part in config.parts().values()):
        parts.runtime.refuse_unused_teachers()


def _resume(config: Config, folder: RunFolder) -> None:
    """Goes on from the last undamaged checkpoint."""
    saved = checkpoints.last_whole(list(checkpoints.checkpoints(folder.path).values()), resuming=True)
    taken = checkpoints.step_of(saved)
    if taken > config.trainer.steps:
        raise RlplugError(f"{folder.path} has taken {taken} steps already. Raise trainer.steps.")
    described = stored_form(config)
    with continued(config, folder, saved) as (parts, info, pending):
        upgrade_tracker_files(folder.path, folder.metrics())
        folder.begin(info, described, taken, reported=pending is None)
        _train(parts, folder, pending)


def _fork(config: Config, folder: RunFolder) -> None:
    """Goes on from another run's checkpoint. Until that is written here too, a resumed fork starts again."""
    assert config.fork is not None
    reuse.refuse_used(config.parts())
    described = stored_form(config)
    with (
        forking.own_copy(find_parent(config.fork, sweep=folder.path.parent), folder, config) as parent,
        continued(config, folder, parent.checkpoint, forked_from=parent) as (parts, info, pending),
    ):
        _expect_teachers_to_be_used(parts)
        parts.state.stopped = False  # A component that has ended the parent may decide otherwise now.
        _begin(folder, info, described)
        forking.adopt_records(parent.folder, folder, config)
        folder.begin(info, described, parent.step, reported=pending is None)
        if config.trainer.checkpoint_every:
            states = checkpoints.component_states(config.parts())
            checkpoints.save(folder.path, checkpoints.capture(states, parts.state, pending), parts.state)
        remove_copy(parent.folder.path)
        _train(parts, folder, pending)


def _show_disk(parts: Assembly, folder: RunFolder) -> None:
    """Says how much the run will write, if each optimiser knows its own size."""
    config = parts.runtime.config
    weights = moments = 0
    for name, learner in parts.state.checkpointed().items():
        size = learner.optimizer.saved_bytes()
        if size is None:
            return
        weights += size[0]
        if name not in parts.state.copies:
            moments += size[1]
    sets = parts.data.evaluation
    saved = disk.checkpoint_bytes(config.trainer, weights, moments, BestCheckpoint.of(config, parts.data).is_kept)
    rollouts = disk.rollout_bytes(config.trainer, config.generator, config.eval, parts.data.train, sets)
    disk.show_disk(folder.path, saved, rollouts)


def _train(parts: Assembly, folder: RunFolder, pending: PendingStep | None) -> None:
    """Takes the steps, and records how the run ends."""
    if parts.runtime.config.trainer.eval_every and not parts.data.evaluation:
        logger.warning("The task holds nothing out, so there is no evaluation. %s", HOW_TO_EVALUATE)
    show_notes(parts.data.notes)
    parts.state.preview = Preview(parts.runtime.tokenizer)
    _show_disk(parts, folder)
    status = "failed"
    try:
        parts.hooks.rlplug_run_start(runtime=parts.runtime)
        take_steps(parts, folder, pending)
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        try:
            folder.update_info(status=status)
            draw_curves(folder.metrics(), folder.path / "curves.png")
        except OSError as error:  # Only logged, so as not to hide why the run is ending.
            logger.warning("Cannot record the run's end (%s).", error)
        parts.hooks.rlplug_run_end(runtime=parts.runtime, status=status)
