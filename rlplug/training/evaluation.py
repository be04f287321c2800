"""Held-out evaluation, by sampling with the run's own generator, and by its loss."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pluggy

from rlplug.interfaces.methods import Reward
from rlplug.interfaces.settings import HELD_OUT, Eval
from rlplug.interfaces.types import DEFAULT_PASS_REWARD, Group, Task
from rlplug.training.held_out_loss import held_out_loss
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState
from rlplug.training.statistics import pass_rates, rollout_statistics, source_statistics

logger = logging.getLogger(__name__)


def evaluate(
    sets: Mapping[str, Sequence[Task]], runtime: LiveRuntime, state: RunState, hooks: pluggy.HookRelay
) -> dict[str, list[Group]]:
    """Logs each named set under `eval/NAME/`, and the mean over the sets under `eval/`. Returns what was sampled."""
    settings, metrics, sampled = runtime.config.eval, state.metrics, {}
    measured: dict[str, dict[str, float]] = {}
    for name, tasks in sets.items():
        state.begin(evaluating=name)
        state.metrics, measured[name] = Metrics(), {}
        try:
            if not settings.loss or any(map(runtime.rewards_of, tasks)):
                groups = sampled[name] = runtime.rollout(tasks)
                hooks.rlplug_evaluation(runtime=runtime, name=name, groups=groups)
                measured[name] |= _sampled_statistics(groups, settings.of(name), runtime, not state.has_evaluated)
            if settings.loss:
                measured[name] |= held_out_loss(tasks, runtime)
        finally:
            added, state.metrics = state.metrics.take(), metrics
        measured[name] |= added
    for name, values in measured.items():
        for key, value in values.items():
            # A pass@k that only some sets have samples for would not be a mean over the sets.
            if not key.startswith("pass@") or "/source/" in key or all(key in others for others in measured.values()):
                metrics.mean(f"eval/{key}", value)
            if (settings.tasks or name != HELD_OUT) and not key.endswith(f"/source/{name}"):
                metrics.mean(f"eval/{name}/{key}", value)
    state.begin()
    state.has_evaluated = True
    return sampled


def _sampled_statistics(groups: Sequence[Group], settings: Eval, runtime: LiveRuntime, warn: bool) -> dict[str, float]:
    def measure(part: Sequence[Group]) -> dict[str, float]:
        return set_statistics(part, settings, runtime.rewards_of)

    if warn and groups:
        _warn_of_summed_passes(groups, runtime.rewards_of(groups[0].task), settings.pass_reward)
    return measure(groups) | source_statistics(groups, measure)


def _left_out_of_passes(rewards: Mapping[str, Reward], pass_reward: float) -> dict[str, float]:
    """A chosen `pass_reward` is meant for the whole return. So is any in a run that rewards nothing but form."""
    of_form = {name: reward.weight for name, reward in rewards.items() if reward.judges_form}
    return of_form if pass_reward == DEFAULT_PASS_REWARD and len(of_form) < len(rewards) else {}


def _warn_of_summed_passes(groups: Sequence[Group], rewards: Mapping[str, Reward], pass_reward: float) -> None:
    summed = [name for name, reward in rewards.items() if not reward.judges_form and reward.weight > 0]
    has_verdicts = any(turn.correct is not None for group in groups for turn in group.turns)
    if len(summed) > 1 and pass_reward == DEFAULT_PASS_REWARD and not has_verdicts:
        logger.warning(
            "pass@k counts an episode when the rewards %s add up to 1, which a wrong answer may reach. "
            "Set eval.pass_reward, or make the one that checks answers eval.reward.",
            ", ".join(summed),
        )


def set_statistics(
    groups: Sequence[Group], settings: Eval, rewards_of: Callable[[Task], Mapping[str, Reward]] = lambda task: {}
) -> dict[str, float]:
    """An unscored episode has not passed."""
    limit = settings.pass_reward
    passed = [group.passed(limit, _left_out_of_passes(rewards_of(group.task), limit)) for group in groups]
    statistics = rollout_statistics(groups) | pass_rates(passed)
    if "reward/mean" in statistics:
        statistics["reward"] = statistics.pop("reward/mean")
    if settings.count_unscored and statistics.get("reward/unscored"):
        # Left out, the episodes on which a reward times out or fails would raise the mean.
        returns = np.concatenate([group.returns() for group in groups])
        statistics["reward"] = float(np.nan_to_num(returns, nan=np.nanmin([0.0, *returns])).mean())
    return statistics
