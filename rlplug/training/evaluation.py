"""Evaluates on the held-out sets, by sampling and rewarding them and, under `eval.loss`, by the training loss.

`api/steps.py` calls `evaluate` during training, and `rlplug eval` calls `evaluate_set` for each set.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pluggy

from rlplug.interfaces.benchmarks import Benchmark
from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Loss, Reward
from rlplug.interfaces.settings import HELD_OUT, Eval
from rlplug.interfaces.types import FULL_MARKS, Group, Prepared, Task, Turn, turns_of
from rlplug.runs.records import before_rewards
from rlplug.toolkit.standard_errors import STDERR, mean_with_stderr, pass_rates, stderr_of_ratio
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState
from rlplug.training.statistics import reward_names, rollout_statistics, source_statistics
from rlplug.training.update import drop_truncated, plan_updates

logger = logging.getLogger(__name__)
TRAINING_ONLY_METRICS = ("ratio", "logprob_gap", "mismatch_weight")
"""The loss's metrics that `eval.loss` leaves out. They describe an update, and evaluation takes none."""
NO_PASS_RATES = (
    "The set '%s' has no pass@k, since a weighted sum of rewards does not say whether an answer is right. "
    "To get it, set eval.pass_reward to the total that counts as correct."
)


@dataclass(frozen=True)
class SetResult:
    """One evaluation set, at one step."""

    metrics: dict[str, float]
    """Without `eval/` and the set's name."""
    groups: list[Group] | None = None
    """None if the set was not sampled."""
    before_rewards: dict[Turn, dict[str, Any]] = field(default_factory=dict)
    """What each turn held before the rewards ran. It is recorded, so that other rewards can grade the turn later."""


def evaluate(
    sets: Mapping[str, Sequence[Task]], runtime: LiveRuntime, state: RunState, hooks: pluggy.HookRelay
) -> dict[str, SetResult]:
    """Logs each named set under `eval/NAME/`, and the mean over the sets under `eval/`."""
    results = {}
    for name, tasks in sets.items():
        results[name] = evaluate_set(name, tasks, runtime, state, hooks, runtime.generate_for_evaluation)
    for key, value in combined({name: result.metrics for name, result in results.items()}, runtime.config.eval).items():
        state.metrics.mean(key, value)
    state.has_evaluated = True
    return results


def evaluate_set(
    name: str,
    tasks: Sequence[Task],
    runtime: LiveRuntime,
    state: RunState,
    hooks: pluggy.HookRelay,
    generate: Callable[[Sequence[Task]], list[Group]],
) -> SetResult:
    """`generate` gives the tasks' groups before any reward. It may sample them, or read them from a folder."""
    settings = runtime.config.eval.of(name)
    step_metrics = state.metrics
    state.begin(evaluating=name)
    state.metrics = Metrics()  # What components log meanwhile belongs to this set.
    metrics: dict[str, float] = {}
    groups = None
    generated = {}
    try:
        benchmark = settings.benchmark(name)
        if benchmark or not settings.loss or any(runtime.rewards_of(task) for task in tasks):
            groups = generate(tasks)
            generated = {turn: before_rewards(turn) for turn in turns_of(groups)}
            if benchmark:
                with state.metrics.timer("reward"):
                    metrics |= _benchmark_statistics(benchmark, groups, runtime)
            else:
                runtime.rewarded(groups)
            hooks.rlplug_evaluation(runtime=runtime, name=name, groups=groups)
        if groups is not None and not benchmark:
            metrics |= _sampled_statistics(groups, settings, runtime)
            if "reward" in metrics and "pass@1" not in metrics and not state.has_evaluated:
                logger.info(NO_PASS_RATES, name)
        if settings.loss and not benchmark:
            metrics |= _held_out_loss(tasks, runtime)
        metrics |= state.metrics.take()
    finally:
        state.metrics = step_metrics
    state.begin()
    return SetResult(metrics, groups, generated)


def combined(by_set: Mapping[str, Mapping[str, float]], settings: Eval) -> dict[str, float]:
    """The metrics of each named set under `eval/NAME/`, and their means over the sets under `eval/`.

    A `Benchmark` is in no mean, since its metrics are of its own making.
    """
    row: dict[str, float] = {}
    averaged = [metrics for name, metrics in by_set.items() if not settings.benchmark(name)]
    for key in dict.fromkeys(key for metrics in averaged for key in metrics):
        if not key.endswith(STDERR):
            row |= _mean_over_sets(key, averaged)
    for name, metrics in by_set.items():
        for key, value in metrics.items():
            # In these two cases the metric is not logged again under the set's name, which adds nothing.
            is_the_only_set = name == HELD_OUT and not settings.tasks
            is_of_the_sets_own_source = key.removesuffix(STDERR).endswith(f"/source/{name}")
            if settings.benchmark(name) or not (is_the_only_set or is_of_the_sets_own_source):
                row[f"eval/{name}/{key}"] = value
    return row


def _mean_over_sets(key: str, sets: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One metric's mean over the sets that have it, with its standard error if each of them has one."""
    measured = [metrics for metrics in sets if key in metrics]
    is_overall_pass_rate = key.startswith("pass@") and "/source/" not in key
    if is_overall_pass_rate and len(measured) < len(sets):  # Some set has too few samples for this k.
        return {}
    means = {f"eval/{key}": sum(metrics[key] for metrics in measured) / len(measured)}
    if all(key + STDERR in metrics for metrics in measured):
        # The sets are independent draws, so their variances add.
        means[f"eval/{key}{STDERR}"] = math.hypot(*(metrics[key + STDERR] for metrics in measured)) / len(measured)
    return means


def _benchmark_statistics(benchmark: Benchmark, groups: Sequence[Group], runtime: LiveRuntime) -> dict[str, float]:
    """Its own scores, and the lengths of what was sampled for it."""
    if not groups:
        raise RlplugError(f"The sampler failed on every task of {benchmark.config_key}. Check it, and its servers.")
    with blame(benchmark):
        scores = benchmark.score(groups, runtime)
    sampled = [turn for turn in turns_of(groups) if turn.sampled]
    if not sampled:
        return scores
    return scores | {
        "length/mean": float(np.mean([len(turn.ids) for turn in sampled])),
        "length/truncated": float(np.mean([turn.truncated for turn in sampled])),
    }


def _sampled_statistics(groups: Sequence[Group], settings: Eval, runtime: LiveRuntime) -> dict[str, float]:
    """The statistics of a whole set, and of each source in it."""

    def measure(part: Sequence[Group]) -> dict[str, float]:
        return set_statistics(part, settings, runtime.rewards_of)

    return measure(groups) | source_statistics(groups, measure)


def set_statistics(
    groups: Sequence[Group], settings: Eval, rewards_of: Callable[[Task], Mapping[str, Reward]]
) -> dict[str, float]:
    """The mean `reward` and pass@k of an evaluation's groups with their standard errors, and the lengths."""
    statistics = rollout_statistics(groups)
    statistics.pop("reward/mean", None)
    sampled = [group for group in groups if any(turn.sampled for turn in group.turns)]
    for name in reward_names(turns_of(sampled)):
        scores = [(group.task.id, score) for group in sampled for score in group.returns(name) if not np.isnan(score)]
        statistics |= mean_with_stderr(f"reward/{name}/mean", scores)

    # A failure that is not the completion's says nothing about the model, so its task is left out.
    measured = [group for group in groups if not any(turn.reward_failed for turn in group.turns)]
    if sampled and measured:
        # An episode to which no reward applies counts as 0, or as the lowest return if that is negative. Otherwise a
        # model could raise its mean with completions for which the reward returns None.
        returns = [(group.task.id, value) for group in measured for value in group.returns()]
        lowest = np.nanmin([0.0, *(value for _, value in returns)])
        counted = [(task_id, lowest if np.isnan(value) else value) for task_id, value in returns]
        statistics |= mean_with_stderr("reward", counted)

    passed = []
    for group in measured:
        verdicts = _passed(group, rewards_of(group.task), settings.pass_reward)
        if verdicts is None:
            return statistics
        passed.append((group.task.id, verdicts))
    return statistics | pass_rates(passed)


def _passed(group: Group, rewards: Mapping[str, Reward], pass_reward: float | None) -> list[bool] | None:
    """Whether each episode is right, or None if that is in doubt for one of them."""
    if pass_reward is not None:
        return group.passed(pass_reward)
    passed = []
    for episode in group.episodes():
        verdicts = [turn.correct for turn in episode if turn.correct is not None]
        verdict = verdicts[-1] if verdicts else _has_full_marks(episode, rewards)
        if verdict is None:
            return None
        passed.append(bool(verdict))
    return passed


def _has_full_marks(episode: Sequence[Turn], rewards: Mapping[str, Reward]) -> bool | None:
    """Whether the one reward that grades more than format or length gives the episode 1 or more.

    It is None if there are several, since any of them may be a user's function for format. It is also None if the
    reward's weight decides, since nothing says whether 1 is full marks with the weight or without.
    """
    generators_reward = Reward()  # For a score that the generator gave, such as an environment's.
    by_name = {name: rewards.get(name, generators_reward) for name in reward_names(episode)}
    weighted = [name for name, reward in by_name.items() if reward.weight != 0]
    deciding = [name for name in weighted if not by_name[name].judges_form] or weighted
    if not deciding:
        return False
    if len(deciding) > 1:
        return None
    (name,) = deciding
    scores = [turn.rewards.get(name) for turn in episode]
    total = float(sum(np.sum(score) for score in scores if score is not None))
    threshold = FULL_MARKS - 1e-6
    if (total >= threshold) != (total * by_name[name].weight >= threshold):
        return None
    return total >= threshold


def _held_out_loss(tasks: Sequence[Task], runtime: LiveRuntime) -> dict[str, float]:
    """The training loss and its metrics, as if the tasks were one mini-batch, without gradients.

    The advantages are set to 0. The estimator is not called, because a critic in it would train on held-out tasks.
    """
    config = runtime.config
    groups = runtime.rollout_with(config.generator, tasks)
    turns = turns_of(groups)
    ref_logprobs = runtime.score(turns, reference=True)["logprobs"] if config.needs().ref_logprobs else {}
    for turn in turns:
        turn.advantages = np.zeros(len(turn.ids))
        turn.ref_logprobs = ref_logprobs.get(turn)
    groups = drop_truncated(groups, config.loss)
    if not groups:
        return {}

    with blame(config.loss):
        prepared = config.loss.prepare(groups, runtime)
    policy_updates = plan_updates(groups, prepared, runtime)
    task_of = {turn: group.task.id for group in groups for turn in group.turns}
    sums_by_task: dict[str, Counter[str]] = defaultdict(Counter)
    shares: dict[str, float] = defaultdict(float)
    tokens = 0
    for policy_update in policy_updates:
        scores = runtime.score(policy_update.turns, queries=prepared.queries)
        sizes = {turn: _size_in_the_loss(turn, config.loss, prepared) for turn in policy_update.turns}
        whole = sum(sizes.values())
        for group_turns in policy_update.groups:
            outputs = {}
            for name, by_turn in scores.items():
                outputs[name] = config.backend.xp.asarray(np.concatenate([by_turn[turn] for turn in group_turns]))
            objective = policy_update.objective(group_turns)
            task_id = task_of[group_turns[0]]
            sums_by_task[task_id].update({name: float(value) for name, value in objective(outputs).items()})
            shares[task_id] += sum(sizes[turn] for turn in group_turns) / (whole or 1)
        tokens += sum(len(turn.ids) for turn in policy_update.turns)

    means = {}
    for name in dict.fromkeys(name for sums in sums_by_task.values() for name in sums):
        if name in TRAINING_ONLY_METRICS:
            continue
        divisor = len(policy_updates) if name == "loss" else tokens
        contributions = [sums[name] / divisor for sums in sums_by_task.values()]
        means[name] = sum(contributions)
        is_a_score = name == "loss" or name.endswith("accuracy")
        if is_a_score and any(shares.values()):
            fractions = [share / len(policy_updates) for share in shares.values()]
            means |= stderr_of_ratio(name, contributions, fractions)
    return means


def _size_in_the_loss(turn: Turn, loss: Loss, prepared: Prepared) -> float:
    """What the turn adds to the denominator of the loss, up to a common factor."""
    if prepared.weights is not None:
        return float(np.broadcast_to(prepared.weights[turn], len(turn.ids)).sum())
    return len(turn.ids) if loss.aggregation == "token_mean" else 1
