"""The training loss on held-out tasks, without gradients."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlplug.interfaces.component import blame
from rlplug.interfaces.types import Group, Task
from rlplug.training.runtime import LiveRuntime
from rlplug.training.update import drop_truncated, plan_updates

ON_POLICY_ONLY = ("ratio", "logprob_gap", "mismatch_weight")


def held_out_loss(tasks: Sequence[Task], runtime: LiveRuntime) -> dict[str, float]:
    """As if the tasks were one update, with zero advantages, since an estimator may learn from what it sees."""
    config = runtime.config
    groups = runtime.rollout_with(config.generator, tasks)
    turns = [turn for group in groups for turn in group.turns]
    references = runtime.score(turns, reference=True)["logprobs"] if config.needs().ref_logprobs else {}
    for turn in turns:
        turn.advantages, turn.ref_logprobs = np.zeros(len(turn.ids)), references.get(turn)
    return _measured(groups, runtime) if (groups := drop_truncated(groups, config.loss)) else {}


def _measured(groups: Sequence[Group], runtime: LiveRuntime) -> dict[str, float]:
    loss, xp, sums, tokens = runtime.config.loss, runtime.config.backend.xp, Counter[str](), 0
    with blame(loss):
        prepared = loss.prepare(groups, runtime)
    for plan in (plans := plan_updates(groups, prepared, runtime)):
        scores = runtime.score(plan.turns, queries=prepared.queries)
        for turns in plan.groups:
            outputs = {name: xp.asarray(np.concatenate([own[turn] for turn in turns])) for name, own in scores.items()}
            sums.update({name: float(value) for name, value in plan.objective(turns)(outputs).items()})
        tokens += sum(len(turn.ids) for turn in plan.turns)
    means = {name: total / tokens for name, total in sums.items() if name not in ON_POLICY_ONLY}
    return means | {"loss": sums["loss"] / len(plans)}
