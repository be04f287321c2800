"""Held-out evaluation, with the run's own generator."""

from collections.abc import Mapping, Sequence

import numpy as np
import pluggy

from rlplug.interfaces.settings import Eval
from rlplug.interfaces.types import Group, Task
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState
from rlplug.training.statistics import pass_rates, rollout_statistics


def evaluate(
    sets: Mapping[str, Sequence[Task]], runtime: LiveRuntime, state: RunState, hooks: pluggy.HookRelay
) -> dict[str, list[Group]]:
    """Logs each named set under `eval/NAME/`, and the mean over the sets under `eval/`."""
    settings, metrics, sampled, measured = runtime.config.eval, state.metrics, {}, {}
    for name, tasks in sets.items():
        state.begin(evaluating=name)
        state.metrics = Metrics()
        try:
            groups = sampled[name] = runtime.rollout(tasks)
            hooks.rlplug_evaluation(runtime=runtime, name=name, groups=groups)
        finally:
            added, state.metrics = state.metrics.take(), metrics
        measured[name] = set_statistics(groups, settings.of(name)) | added
    for name, values in measured.items():
        for key, value in values.items():
            # A pass@k that only some sets have samples for would not be a mean over the sets.
            if not key.startswith("pass@") or all(key in others for others in measured.values()):
                metrics.mean(f"eval/{key}", value)
            if settings.tasks:
                metrics.mean(f"eval/{name}/{key}", value)
    state.begin()
    return sampled


def set_statistics(groups: Sequence[Group], settings: Eval) -> dict[str, float]:
    statistics = rollout_statistics(groups) | pass_rates(groups, settings.pass_reward)
    if "reward/mean" in statistics:
        statistics["reward"] = statistics.pop("reward/mean")
    if settings.count_unscored and statistics.get("reward/unscored"):
        # Left out, the episodes on which a reward times out or fails would raise the mean.
        returns = np.concatenate([group.returns() for group in groups])
        statistics["reward"] = float(np.nan_to_num(returns, nan=np.nanmin([0.0, *returns])).mean())
    return statistics
