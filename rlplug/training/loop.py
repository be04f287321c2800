"""One training step, from drawing tasks to updating the weights. `api/steps.py` calls `step` until the run is over.

The step knows no method, model or framework by name. It calls the config's components, and checks what they return.

`interfaces/types.py` defines turns (completions) and groups.
"""

from collections.abc import Sequence

import numpy as np

from rlplug.interfaces.component import Component, blame, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Floats, Group, PerTurn, Turn, turns_of
from rlplug.training.metrics import Metrics
from rlplug.training.pipeline import Pipeline
from rlplug.training.runtime import LiveRuntime
from rlplug.training.update import update


def step(runtime: LiveRuntime, metrics: Metrics, pipeline: Pipeline) -> list[Group]:
    """Runs one step, and returns the groups that it selected."""
    versions = policy_versions(runtime)
    with pipeline.selecting():  # In an asynchronous run, the selector gets groups that were sampled in earlier steps.
        groups = select(runtime)
    turns = turns_of(groups)
    if not turns:
        if policy_versions(runtime) == versions:  # A selector may train by itself, as evolution strategies do.
            metrics.count("skipped")
        return groups

    with metrics.timer("score"):
        score(turns, runtime)
    with metrics.timer("advantage"):
        estimate_advantages(groups, runtime)
    weigh(groups, runtime)
    with metrics.timer("update"):
        update(groups, runtime, metrics)
    return groups


def policy_versions(runtime: LiveRuntime) -> list[int]:
    """How often each policy's weights have changed."""
    return [runtime.policy(name).version for name in runtime.config.generator.policies()]


def select(runtime: LiveRuntime) -> list[Group]:
    """Gets the step's groups from the selector, which has them generated and rewarded through `runtime.rollout`."""
    selector = runtime.config.selector
    with blame(selector):  # `blame` adds the component's name to any error that it raises.
        groups = selector.select(runtime)
    turns = turns_of(groups)
    if len(set(turns)) < len(turns):
        raise RlplugError(f"The {title(selector)} chose a turn twice. To count it more, weigh it.")
    return groups


def score(turns: Sequence[Turn], runtime: LiveRuntime) -> None:
    """Sets the turns' old log-probs, entropy and reference log-probs, as far as the run needs them."""
    needs = runtime.config.needs()
    trainer = runtime.config.trainer
    for turn in turns:
        if turn.version is None:  # It was built outside any rollout, so nothing says that it is fresh.
            turn.version = 0
        if turn.sampled and turn.old_logprobs is None:
            _account_for_staleness(turn, turn.version, runtime)

    # With one update a step, the old log-probs equal those of the training pass, so they need no pass of their own.
    needs_old = needs.old_logprobs or trainer.updates_per_step > 1
    pending = []
    for turn in turns:
        lacks_old = needs_old and turn.old_logprobs is None
        lacks_entropy = needs.entropy and turn.entropy is None
        if lacks_old or lacks_entropy:
            pending.append(turn)
    outputs = runtime.score(pending)
    for turn in pending:
        turn.entropy = outputs["entropy"][turn]
        if turn.old_logprobs is None:
            turn.old_logprobs = outputs["logprobs"][turn]

    if needs.ref_logprobs:
        pending = [turn for turn in turns if turn.ref_logprobs is None]
        outputs = runtime.score(pending, reference=True)
        for turn in pending:
            turn.ref_logprobs = outputs["logprobs"][turn]


def _account_for_staleness(turn: Turn, version: int, runtime: LiveRuntime) -> None:
    """Makes sure that a turn which earlier weights sampled gets an importance weight.

    `version` is how many updates the policy had taken when the turn's oldest token was sampled.
    """
    updates_since = runtime.policy(turn.policy).version - version
    is_from_this_run = version >= 0  # A turn that was replayed from another run has -1.
    has_trained = turn.advantages is not None
    if runtime.config.trainer.asynchronous and is_from_this_run and not has_trained:
        # The `loss.mismatch` weight corrects for this lag, token by token, even in a loss that has no ratio.
        turn.lag = updates_since
        runtime.log("policy_lag", updates_since)
    elif updates_since != 0:
        # The weights that sampled the turn are gone, so the trainer cannot compute their log-probs.
        turn.old_logprobs = turn.sampler_logprobs


def estimate_advantages(groups: Sequence[Group], runtime: LiveRuntime) -> None:
    """Sets each turn's `advantages`."""
    estimator = runtime.config.advantage
    with blame(estimator):
        advantages = estimator.estimate(groups, runtime)
    for turn in turns_of(groups):
        turn.advantages = per_token(advantages, turn, estimator, "advantage")


def weigh(groups: Sequence[Group], runtime: LiveRuntime) -> None:
    """Sets each turn's `weight` in the loss, as the selector says."""
    selector = runtime.config.selector
    turns = turns_of(groups)
    for turn in turns:
        turn.weight = 1.0  # A turn from a replay buffer still has the weight of an earlier step.
    with blame(selector):
        weights = selector.weigh(groups, runtime)
    for turn in turns:
        weight = weights.get(turn, 1.0)
        if not 0 <= weight < np.inf:
            raise RlplugError(f"The {title(selector)} gave the weight {weight} on task {turn.task.id}. Use 0 or more.")
        turn.weight = float(weight)


def per_token(values: PerTurn, turn: Turn, source: Component, what: str) -> Floats:
    """Checks the turn's entry in `values`, and returns it with the shape [tokens]. Errors name `source` and `what`."""
    is_mapping = hasattr(values, "keys")
    if not is_mapping or turn not in values:
        raise RlplugError(
            f"The {title(source)} gave no {what} for a turn of task {turn.task.id}. Map each turn to one."
        )
    array = np.asarray(values[turn], np.float64)
    has_valid_shape = array.ndim == 0 or array.shape == (len(turn.ids),)
    if not has_valid_shape or not np.isfinite(array).all():
        raise RlplugError(
            f"The {title(source)} gave a non-finite or misshapen {what} on task {turn.task.id}. "
            "It must be one finite number for the turn, or one for each of its tokens."
        )
    return np.broadcast_to(array, len(turn.ids)).copy()
