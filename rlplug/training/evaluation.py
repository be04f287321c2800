"""Held-out evaluation, with the run's own generator."""

from collections.abc import Mapping, Sequence

import pluggy

from rlplug.interfaces.types import Group, Task
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState
from rlplug.training.statistics import pass_rates, rollout_statistics


def evaluate(
    sets: Mapping[str, Sequence[Task]], runtime: LiveRuntime, state: RunState, hooks: pluggy.HookRelay
) -> dict[str, list[Group]]:
    """Logs each named set under `eval/NAME/`, and the mean over the sets under `eval/`."""
    config, metrics, sampled = runtime.config.eval, state.metrics, {}
    for name, tasks in sets.items():
        state.begin(evaluating=name)
        state.metrics = Metrics()
        try:
            groups = sampled[name] = runtime.rollout(tasks)
            hooks.rlplug_evaluation(runtime=runtime, name=name, groups=groups)
        finally:
            added, state.metrics = state.metrics.take(), metrics
        for key, value in (rollout_statistics(groups) | pass_rates(groups, config.pass_reward) | added).items():
            key = "reward" if key == "reward/mean" else key
            metrics.mean(f"eval/{key}", value)
            if config.tasks:
                metrics.mean(f"eval/{name}/{key}", value)
    state.begin()
    return sampled
