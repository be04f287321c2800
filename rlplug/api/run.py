"""A whole run: steps, with their records, evaluations and checkpoints."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplug.api.assembly import Assembly, assemble
from rlplug.api.provenance import provenance
from rlplug.api.resource_errors import naming_shortages
from rlplug.api.resuming import check_unchanged
from rlplug.config.values import describe
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import Interrupted, poll, watching
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import Config, Trainer
from rlplug.interfaces.types import Group
from rlplug.runs.curves import draw_curves
from rlplug.runs.folder import RunFolder
from rlplug.runs.result import Result
from rlplug.runs.run_dirs import claim, fresh_path, is_used
from rlplug.toolkit.paths import nearest_paths
from rlplug.training import checkpoints, loop
from rlplug.training.data import what_changed
from rlplug.training.evaluation import evaluate
from rlplug.training.progress import Display, show_samples
from rlplug.training.statistics import advantage_statistics, rollout_statistics

logger = logging.getLogger(__name__)


def run(config: Config, wait: bool = False) -> Result:
    """With `wait`, a folder that another run holds is waited for."""
    with naming_shortages(), config.backend.processes() as leads:
        return _lead(config, wait) if leads else Result(config.run_dir or Path(), [])


def _lead(config: Config, wait: bool) -> Result:
    config.run_dir = config.run_dir.expanduser() if config.run_dir else fresh_path()
    described = describe(config) | {"resume": False}
    if config.resume and not wait and not config.run_dir.exists():
        near = "".join(f" Did you mean {path}?" for path in nearest_paths(config.run_dir)[:1])
        logger.warning("There is no %s to resume, so a new run starts there.%s", config.run_dir, near)
    with claim(config.run_dir, config.resume, wait) as folder:
        earlier = folder.info() if is_used(folder.path) else None
        if earlier and (folder.path / "config.yaml").is_file():
            check_unchanged(folder, config)
            if earlier["status"] == "finished" and not _asks_for_more(config.trainer, folder):
                logger.info("%s has finished. To train on, raise trainer.steps and any token_budget.", folder.path)
                return Result(folder.path, folder.metrics())
        with assemble(config, folder.path) as parts:
            _begin(parts, folder, described, earlier)
            _train(parts, folder)
        logger.info("The run is in %s.", folder.path)
        return Result(folder.path, folder.metrics())


def _asks_for_more(trainer: Trainer, folder: RunFolder) -> bool:
    was, budget = folder.config()["trainer"], trainer.token_budget or math.inf
    spent = max((row.get("tokens/total", 0) for row in folder.metrics()), default=0)
    return spent < budget and (trainer.steps > was["steps"] or budget > (was["token_budget"] or math.inf))


def _begin(parts: Assembly, folder: RunFolder, described: Mapping[str, Any], earlier: Mapping[str, Any] | None) -> None:
    config, state, data = parts.runtime.config, parts.state, parts.data.summary()
    if earlier and (changes := what_changed(earlier["data"], data)):
        raise RlplugError(
            f"The tasks have changed since {folder.path} began: {'; '.join(changes)}. "
            "Restore the data, or use a new run_dir."
        )
    if saved := checkpoints.last_whole(folder.path, resuming=True):
        if (taken := checkpoints.step_of(saved)) > config.trainer.steps:
            raise RlplugError(f"{folder.path} has taken {taken} steps already. Raise trainer.steps.")
        checkpoints.restore(saved, config, state)
        logger.info("Resuming after step %d.", state.step)
    elif earlier:
        logger.warning("%s has no checkpoint, so the run starts from the beginning.", folder.path)
    if config.trainer.eval_every and not parts.data.evaluation:
        logger.warning("The task holds nothing out, so there is no evaluation. Set eval.tasks to have one.")
    info = {"status": "running", **provenance(config), "data": data, "may_change": config.may_change()}
    folder.begin(info, described, state.step if saved else -1)


def _train(parts: Assembly, folder: RunFolder) -> None:
    status = "failed"
    try:
        parts.hooks.rlplug_run_start(runtime=parts.runtime)
        _take_steps(parts, folder)
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        try:
            folder.update_info(status=status)
            draw_curves(folder.metrics(), folder.path / "curves.png")
        except OSError as error:  # Raising would hide why the run is ending.
            logger.warning("Cannot record the run's end (%s).", error)
        parts.hooks.rlplug_run_end(runtime=parts.runtime, status=status)


def _take_steps(parts: Assembly, folder: RunFolder) -> None:
    state, config, trainer = parts.state, parts.runtime.config, parts.runtime.config.trainer
    captured: dict[str, Any] | None = checkpoints.capture(config, state)

    def save() -> None:
        if captured and captured["step"] not in (0, *checkpoints.checkpoints(folder.path)):
            checkpoints.save(folder.path, captured, state)
        checkpoints.prune(folder, trainer.keep_checkpoints)

    # Until a step's first update, it can be dropped for the one before. After that it has to finish.
    with (
        watching(lambda: captured is not None and captured["versions"] == state.versions()),
        Display(state.step, trainer.steps, trainer.token_budget) as display,
    ):
        try:
            if state.step == 0:
                _report(parts, folder, display, [])
            while not state.is_over(trainer):
                poll()
                _report(parts, folder, display, take_step(parts, folder))
                captured = checkpoints.capture(config, state) if parts.overlap.idle or state.stopped else None
                if _due(parts, trainer.checkpoint_every):
                    save()
        except Interrupted:
            save()
            raise


def take_step(parts: Assembly, folder: RunFolder) -> list[Group]:
    state, config, metrics = parts.state, parts.runtime.config, parts.state.metrics
    state.step += 1
    state.begin()
    config.backend.seed(derive(config.seed, "step", state.step))
    with metrics.timer("step"):
        groups = loop.step(parts.runtime, metrics, parts.overlap)
        folder.write_rollouts(state.step, state.generated)
        # Rewards are those of all that was generated: a selector's choice would flatter or hide them.
        measured = rollout_statistics(state.generated) | advantage_statistics(groups) | config.backend.metrics()
    measured |= {"groups/selected": len(groups), "lr": config.trainer.lr * config.trainer.lr_factor(state.step)}
    measured["tokens/total"] = state.tokens
    for name, value in measured.items():
        metrics.mean(name, value)
    return groups


def _report(parts: Assembly, folder: RunFolder, display: Display, groups: list[Group]) -> None:
    runtime, state = parts.runtime, parts.state
    sampled = {}
    if parts.data.evaluation and _due(parts, runtime.config.trainer.eval_every):
        with state.metrics.timer("eval"):
            sampled = evaluate(parts.data.evaluation, runtime, state, parts.hooks)
        for name, evaluated in sampled.items():
            folder.write_rollouts(state.step, evaluated, evaluation=name)
    row = {"step": state.step} | dict(sorted(state.metrics.take().items()))
    for name in [name for name, value in row.items() if not math.isfinite(value)]:
        logger.warning("The metric '%s' is %s, so it is not recorded.", name, row.pop(name))
    if len(row) == 1:
        return
    folder.append_metrics(row)
    display.step(row)
    if sampled or (state.step % 10 == 1 and not (parts.data.evaluation and runtime.config.trainer.eval_every)):
        show_samples(next(iter(sampled.values()), groups))
    if state.step and state.step % 10 == 0 and row["time/step"] > 1:  # Drawing would slow quick steps.
        draw_curves(folder.metrics(), folder.path / "curves.png")
    parts.hooks.rlplug_step_end(runtime=runtime, metrics=row, groups=groups)


def _due(parts: Assembly, every: int) -> bool:
    return every > 0 and (parts.state.step % every == 0 or parts.state.is_over(parts.runtime.config.trainer))
