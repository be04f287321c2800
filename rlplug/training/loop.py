"""The training step. It knows no method, model or framework by name."""

from collections.abc import Sequence

import numpy as np

from rlplug.interfaces.component import Component, blame, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Floats, Group, PerTurn, Turn
from rlplug.training.metrics import Metrics
from rlplug.training.overlap import Overlap
from rlplug.training.runtime import LiveRuntime
from rlplug.training.update import update


def step(runtime: LiveRuntime, metrics: Metrics, overlap: Overlap) -> list[Group]:
    """Select, score, estimate, filter, update. Returns the selected groups."""
    config = runtime.config
    if (groups := overlap.take()) is None:
        groups = select(runtime)
    turns = [turn for group in groups for turn in group.turns]
    if len(set(turns)) < len(turns):
        raise RlplugError(f"The {title(config.selector)} chose a turn twice. To count it more, weigh it.")
    if not turns:
        metrics.count("skipped")
        return groups

    with metrics.timer("score"):
        score(turns, runtime)
    with blame(config.advantage), metrics.timer("advantage"):
        advantages = config.advantage.estimate(groups, runtime)
    for turn in turns:
        turn.advantages = per_token(advantages, turn, config.advantage, "advantage")
        turn.weight = 1.0
    with blame(config.selector):
        weights = config.selector.weigh(groups, runtime)
    for turn in turns:
        turn.weight = checked_weight(weights.get(turn, 1.0), turn, config.selector)

    with overlap.selecting(select), metrics.timer("update"):
        update(groups, runtime, metrics)
    return groups


def select(runtime: LiveRuntime) -> list[Group]:
    with blame(runtime.config.selector):
        return runtime.config.selector.select(runtime)


def score(turns: Sequence[Turn], runtime: LiveRuntime) -> None:
    """Computes the log-probs that were asked for, and no others."""
    needs, trainer = runtime.config.needs(), runtime.config.trainer
    for turn in (turn for turn in turns if turn.old_logprobs is None):
        behind = runtime.policy(turn.policy).version - turn.version
        if trainer.overlap and turn.sampled and turn.advantages is None and turn.version >= 0:
            turn.lag = behind  # The mismatch weight spans it, so that every loss is corrected, with a ratio or not.
            runtime.log("policy_lag", behind)
        elif behind and turn.sampled:
            turn.old_logprobs = turn.sampler_logprobs  # The weights that sampled it are gone.
    # When one update follows, "old" is the training pass's own result.
    wants_old = needs.old_logprobs or trainer.epochs * trainer.minibatches > 1
    pending = [t for t in turns if (wants_old and t.old_logprobs is None) or (needs.entropy and t.entropy is None)]
    scores = runtime.score(pending)
    for turn in pending:
        turn.entropy = scores["entropy"][turn]
        if turn.old_logprobs is None:
            turn.old_logprobs = scores["logprobs"][turn]
    if needs.ref_logprobs:
        pending = [turn for turn in turns if turn.ref_logprobs is None]
        for turn, logprobs in runtime.score(pending, reference=True)["logprobs"].items():
            turn.ref_logprobs = logprobs


def per_token(values: PerTurn, turn: Turn, source: Component, what: str) -> Floats:
    if not hasattr(values, "keys") or turn not in values:
        raise RlplugError(
            f"The {title(source)} gave no {what} for a turn of task {turn.task.id}. Map each turn to one."
        )
    array = np.asarray(values[turn], np.float64)
    if array.shape not in ((), (len(turn.ids),)) or not np.isfinite(array).all():
        raise RlplugError(
            f"The {title(source)} gave a non-finite or misshapen {what} on task {turn.task.id}. "
            "It must be one finite number for the turn, or one for each of its tokens."
        )
    return np.broadcast_to(array, len(turn.ids)).copy()


def checked_weight(weight: float, turn: Turn, source: Component) -> float:
    if not 0 <= weight < np.inf:
        raise RlplugError(f"The {title(source)} gave the weight {weight} on task {turn.task.id}. Use 0 or more.")
    return float(weight)
