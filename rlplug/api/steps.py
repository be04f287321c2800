"""A run's steps, with their records, evaluations and checkpoints."""

from collections.abc import Mapping

from rlplug.api.assembly import Assembly
from rlplug.interfaces.interrupts import Interrupted, poll, watching
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.types import Group
from rlplug.runs.curves import draw_curves
from rlplug.runs.folder import RunFolder
from rlplug.training import loop
from rlplug.training.best_checkpoint import BestCheckpoint, check_best_metric
from rlplug.training.checkpoints import PendingStep
from rlplug.training.data import reward_labels
from rlplug.training.diagnosis import Diagnosis
from rlplug.training.evaluation import evaluate
from rlplug.training.metrics import recordable
from rlplug.training.progress import Display, show_samples
from rlplug.training.saving import Saver
from rlplug.training.statistics import advantage_statistics, rollout_statistics, source_statistics


def take_steps(parts: Assembly, folder: RunFolder, pending: PendingStep | None) -> None:
    """Trains to the end of the run. `pending` is the step to finish first, if an error came after its updates."""
    state = parts.state
    config = parts.runtime.config
    trainer = config.trainer
    saver = Saver(folder, config.parts(), state, trainer, BestCheckpoint.of(config, parts.data))
    diagnosis = Diagnosis(
        rewards=[] if config.generator.gives_rewards else reward_labels(config, parts.runtime.tasks),
        compares_episodes=config.needs().group_size > 1 and not config.needs().tied_groups,
        truncation_is_bad=parts.runtime.tokenizer is not None,
        max_logprob_gap=trainer.max_logprob_gap,
        corrects_mismatch=config.loss.corrects_mismatch,
    )
    diagnosis.record(folder.metrics())
    display = Display(state.step, trainer.steps, trainer.token_budget, parts.data.evaluation)

    def finish(step: PendingStep) -> None:
        """Evaluates, records and saves a step. `mark` copies each state from which a checkpoint could be made."""
        with parts.pipeline.between_steps(evaluates=_is_evaluation_due(parts)):
            saver.mark(step)
            row = _report(parts, folder, display, step.metrics, step.groups)
            saver.mark()
        if _due(parts, trainer.checkpoint_every):
            saver.save()
        diagnosis.observe(row)

    with watching(saver.can_stop), display:
        try:
            if state.step == 0:
                _report(parts, folder, display, trained={}, groups=[])  # The evaluation before any training.
            elif pending:
                finish(pending)
            while not state.is_over(trainer):
                poll()
                groups = take_step(parts, folder)
                finish(PendingStep(state.metrics.take(), groups))
            diagnosis.conclude()
            parts.pipeline.balance.conclude()
        except Interrupted:
            saver.save()
            raise
        except (Exception, SystemExit):
            saver.rescue()
            raise


def take_step(parts: Assembly, folder: RunFolder) -> list[Group]:
    """One step of the training loop, with its rollout file and its statistics. Returns the groups it trained on."""
    state = parts.state
    config = parts.runtime.config
    metrics = state.metrics
    state.step += 1
    state.begin()
    config.backend.seed(derive(config.seed, "step", state.step))
    with metrics.timer("step"):
        groups = loop.step(parts.runtime, metrics, parts.pipeline)
        folder.write_rollouts(state.step, state.generated)
        parts.pipeline.end_step()
        # Rewards are measured on all generated groups, since those that the selector keeps are a biased sample.
        measured = rollout_statistics(state.generated) | advantage_statistics(groups) | config.backend.metrics()
    measured |= {"groups/selected": len(groups), "lr": config.trainer.lr * config.trainer.lr_factor(state.step)}
    measured |= source_statistics(state.generated) | {"tokens/total": state.tokens}
    for name, value in measured.items():
        metrics.mean(name, value)
    return groups


def _report(
    parts: Assembly, folder: RunFolder, display: Display, trained: Mapping[str, float], groups: list[Group]
) -> dict[str, float]:
    """Evaluates if that is due, and records and shows the step's row of metrics.

    `trained` has the metrics of the step's training.
    """
    runtime, state = parts.runtime, parts.state
    sampled = {}
    if _is_evaluation_due(parts):
        with state.metrics.timer("eval"):
            results = evaluate(parts.data.evaluation, runtime, state, parts.hooks)
        for name, result in results.items():
            if result.groups is not None:
                sampled[name] = result.groups
                folder.write_rollouts(state.step, result.groups, name, result.before_rewards)
    measured = {**trained, **state.metrics.take()}
    row: dict[str, float] = {"step": state.step, **recordable(dict(sorted(measured.items())))}
    if row.keys() == {"step"}:
        return row
    folder.append_metrics(row)
    display.step(row)
    if "time/eval" in row and runtime.config.trainer.best_metric not in (None, *row):
        check_best_metric(runtime.config.trainer, folder.metrics())
    ever_evaluates = parts.data.evaluation and runtime.config.trainer.eval_every
    if sampled:
        show_samples(next(iter(sampled.values())))
    elif state.step % 10 == 1 and not ever_evaluates:  # Steps 1, 11, 21 and so on show training samples instead.
        show_samples(groups)
    if state.step and state.step % 10 == 0 and row["time/step"] > 1:  # Not for steps of under a second.
        draw_curves(folder.metrics(), folder.path / "curves.png")
    parts.hooks.rlplug_step_end(runtime=runtime, metrics=row, groups=groups)
    return row


def _is_evaluation_due(parts: Assembly) -> bool:
    return bool(parts.data.evaluation) and _due(parts, parts.runtime.config.trainer.eval_every)


def _due(parts: Assembly, every: int) -> bool:
    """Whether this step is a multiple of `every`, or the last. 0 means never."""
    return every > 0 and (parts.state.step % every == 0 or parts.state.is_over(parts.runtime.config.trainer))
