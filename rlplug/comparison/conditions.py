"""Decides whether runs were measured alike. If they were not, their verdict is `not comparable`.

A metric depends on the model and on its *conditions*: the tasks, how completions are sampled, and the rewards or the
loss that score them. Where conditions differ, even two copies of one model get different results.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf
from typing import Any

from rlplug.comparison.measures import Measure
from rlplug.comparison.runs import Run, are_close, is_resource, typed
from rlplug.config.registry import registry
from rlplug.config.stored import value_at
from rlplug.interfaces.benchmarks import Benchmark
from rlplug.interfaces.keys import TYPE, flatten, within
from rlplug.interfaces.settings import EVAL_SAMPLING, HELD_OUT
from rlplug.runs.changes import last_evaluated
from rlplug.runs.evaluation_folder import TRAINED_WITH
from rlplug.toolkit.standard_errors import STDERR

SAMPLING = ("generator.max_new_tokens", "generator.top_p", "generator.top_k", "generator.stop", "generator.processors")
USE_EVALUATION = "Compare an evaluation metric, such as --metric eval/reward."


@dataclass(frozen=True)
class _Condition:
    value: Any
    cause: str
    """What to say if another run has another value."""
    may_be_harmless: bool = False
    """Whether it may leave the metric as it is. Equal evaluations before training are then taken as proof of that."""


_Conditions = dict[str, _Condition]


def why_not_comparable(baseline: Sequence[Run], others: Sequence[Run], measure: Measure) -> str | None:
    """Why two methods' runs cannot be compared, and how they could be. None if they were measured alike."""
    runs = [*baseline, *others]
    for run in runs:
        cause = _fault_of(run, measure)
        if cause:
            return cause
    for step in sorted({step for run in runs for step in run.change_steps}):
        for one, other in combinations(runs, 2):
            is_one_method = (one in baseline) == (other in baseline)
            cause = _why_training_tasks_differ(one.in_training(step), other.in_training(step), is_one_method)
            if cause:
                return f"Until step {step}, {cause}"

    # A final value is measured once. A curve is measured anew after each change, and must be alike in each stretch.
    is_evaluation = measure.metric.startswith("eval/")
    ends: list[float] = []
    if measure.summary != "final":
        changes = [change for run in runs for change in run.changes]
        ends = sorted({last_evaluated(change) if is_evaluation else change["after_step"] for change in changes})

    def at(run: Run, step: float) -> Run:
        step = min(step, run.metrics[-1]["step"])
        return run.in_evaluation(step) if is_evaluation else run.in_training(step)

    for end in [inf, *ends]:
        cause = _why_measures_differ([at(run, end) for run in baseline], [at(run, end) for run in others], measure)
        if cause:
            return cause if end == inf else f"Until step {end}, they were not measured alike. {cause}"
    return None


def _why_measures_differ(baseline: Sequence[Run], others: Sequence[Run], measure: Measure) -> str | None:
    """Each run is under the config of one step."""
    runs = [*baseline, *others]
    conditions = {run.path: _conditions(run, measure) for run in runs}
    twins = [(one, other) for one in baseline for other in others if one.seed == other.seed]
    start_alike = bool(twins) and all(_start_alike(one, other) for one, other in twins)
    start_alike = start_alike and all(_is_measured_as_at_start(run, measure) for run in runs)
    for one, other in combinations(runs, 2):
        is_one_method = (one in baseline) == (other in baseline)
        cause = _why_tasks_differ(one, other, measure.metric, is_one_method)
        # SFT also keeps each row's completion, so the same rows hash differently than under RL.
        reads_rows_differently = one.config.get("task.row_type") != other.config.get("task.row_type")
        if cause and not (reads_rows_differently and start_alike and measure.metric.startswith("eval/")):
            return cause
        for condition in _differing(conditions[one.path], conditions[other.path]):
            if not (condition.may_be_harmless and start_alike):
                return condition.cause
    return None


def _differing(ours: _Conditions, theirs: _Conditions) -> Iterator[_Condition]:
    for name, condition in (ours | theirs).items():
        if name not in ours or name not in theirs or ours[name].value != theirs[name].value:
            yield condition


def _start_alike(one: Run, other: Run) -> bool:
    """Whether two runs had the same evaluation before any training."""
    ours = one.results[0]
    theirs = other.results[0]
    return ours["step"] == theirs["step"] == 0 and are_close(ours, theirs)


def _is_measured_as_at_start(run: Run, measure: Measure) -> bool:
    """If not, as in a fork with another generator, its first evaluation proves nothing about its present conditions."""
    if not run.changes:
        return True
    first = run.in_training(0)
    has_other_conditions = any(_differing(_conditions(first, measure), _conditions(run, measure)))
    return first.data == run.data and not has_other_conditions


def _fault_of(run: Run, measure: Measure) -> str | None:
    """Why one run's result is not a whole measurement of one method."""
    if run.info["accepted_changes"]:
        return f"{run.path} was resumed with changed code or data. Train it again from the start."
    if not measure.metric.startswith("eval/"):
        if run.evaluation:
            return f"{run.path} is an evaluation, and {measure.metric} is of training. Compare the runs themselves."
        return None
    rows = run.metrics[-1:] if measure.summary == "final" else run.metrics
    keys = [f"eval/{name}/groups/dropped" for name in _sets(run, measure.metric) if _is_benchmark(run, name)]
    if any(row.get(key) for row in rows for key in keys or ["eval/groups/dropped"]):
        return f"{run.path} dropped evaluation tasks on which sampling failed. Train it again once that is fixed."
    return None


def _why_tasks_differ(one: Run, other: Run, metric: str, is_one_method: bool) -> str | None:
    if _tasks_follow_seeds(one, other):
        return None
    cause = _why_training_tasks_differ(one, other, is_one_method)
    if cause:
        return cause
    prefix = f"{one.path} and {other.path} did not have the same tasks"
    ours = one.info["data"]["hashes"]
    theirs = other.info["data"]["hashes"]
    training_differs = ours.get("train") != theirs.get("train")
    if is_resource(metric):
        return None
    if not metric.startswith("eval/"):
        return f"{prefix} in training. {USE_EVALUATION}" if training_differs else None
    for name in [*_sets(one, metric), *_sets(other, metric)]:
        if ours.get(f"eval/{name}") != theirs.get(f"eval/{name}"):
            return (
                f"{prefix} in the evaluation set '{name}'. "
                "Train both with the same eval.tasks and eval.limit, and eval.inherit=false if their prompts differ."
            )
    return None


def _why_training_tasks_differ(one: Run, other: Run, is_one_method: bool) -> str | None:
    """Other training tasks are a fault only where the configs ask for the same."""
    if any(run.evaluation and run.evaluation["run"] is None for run in (one, other)):
        return None  # A model was evaluated as it is.
    if one.info["data"]["hashes"].get("train") == other.info["data"]["hashes"].get("train"):
        return None
    if _tasks_follow_seeds(one, other) or not (is_one_method or _training_source(one) == _training_source(other)):
        return None
    return (
        f"{one.path} and {other.path} did not have the same tasks: their data changed in between. "
        "Train both on one version of it."
    )


def _tasks_follow_seeds(one: Run, other: Run) -> bool:
    """Whether each run draws its own tasks on purpose, as under `task.seed=${seed}`."""
    if one.seed == other.seed:
        return False
    keys = [key for key in one.config if key.endswith(".seed") and key.startswith(("task.", "eval.tasks."))]
    return any(one.config[key] == one.seed and other.config.get(key) == other.seed for key in keys)


def _training_source(run: Run) -> tuple[Any, int]:
    """All that decides the training tasks, apart from the data itself. Prompts that are too long get dropped."""
    replaced = {key: value for key, value in run.config.items() if within(key, [f"{TRAINED_WITH}.task"])}
    return [run.sections["task"], replaced], run.info["data"].get("dropped_too_long", {}).get("train", 0)


def _sets(run: Run, metric: str) -> list[str]:
    """The evaluation sets that an `eval/` metric covers: the one that it names, or else all."""
    names = [key.removeprefix("eval/") for key in run.info["data"]["hashes"] if key != "train"]
    names = names or list(run.sections["eval"]["tasks"]) or [HELD_OUT]
    named = [name for name in names if metric.startswith(f"eval/{name}/")]
    return named or [name for name in names if not _is_benchmark(run, name)]


def _is_benchmark(run: Run, set_name: str) -> bool:
    """Whether the set does its own prompting and scoring, as far as the installed packages tell."""
    source = run.sections["eval"]["tasks"].get(set_name, {})
    entry = registry().entries["task"].get(source.get(TYPE, ""))
    return entry is not None and issubclass(entry.value, Benchmark)


def _conditions(run: Run, measure: Measure) -> _Conditions:
    """All that the metric depends on apart from the model and the tasks, by names that are the same in all runs."""
    metric = measure.metric
    if is_resource(metric):
        return {}
    if not metric.startswith("eval/"):
        return _training_conditions(run, metric)
    conditions = {}
    for set_name in _sets(run, metric):
        name = metric.removeprefix("eval/").removeprefix(f"{set_name}/").removesuffix(STDERR)
        for key, condition in _evaluation_conditions(run, set_name, name).items():
            conditions[f"{set_name}/{key}"] = condition
    if measure.summary != "final" and run.evaluation:
        steps = [row["step"] for row in run.series(metric)]
        conditions["steps"] = _Condition(steps, "The curves have other steps. Evaluate the same ones for both.")
    elif measure.summary != "final":
        conditions["eval_every"] = _Condition(
            run.config["trainer.eval_every"],
            "trainer.eval_every differs. A coarser curve alone changes this measure, so give both one value, "
            "or use --summary final.",
        )
    return conditions


def _training_conditions(run: Run, metric: str) -> _Conditions:
    conditions = _options(run, ["generator.temperature", *SAMPLING, "task.chat_template_kwargs"], USE_EVALUATION)
    if metric.endswith("loss"):
        keys = ["loss", "advantage", "teacher", "teachers", "model.reference"]
        conditions |= _options(run, keys, USE_EVALUATION)
    if metric.endswith("loss") or metric.startswith(("reward/", "advantage/", "groups/")):
        conditions |= _reward_conditions(run, ["task", ""], metric, USE_EVALUATION)
        conditions |= _options(run, ["shaping", "selector", "generator"], USE_EVALUATION)
        del conditions["generator.group_size"]
    return conditions


def _evaluation_conditions(run: Run, set_name: str, name: str) -> _Conditions:
    """`name` is the metric without `eval/` and the set's name."""
    conditions = _options(run, ["task.chat_template_kwargs"], "Give both one value.")
    if _is_benchmark(run, set_name):
        return conditions | _benchmark_conditions(run, set_name)
    is_of_completions = (
        name.startswith(("pass@", "length/", "groups/", "tokens/")) or name.partition("/")[0] == "reward"
    )
    is_of_the_loss = run.sections["eval"].get("loss") and not is_of_completions
    if name.endswith("loss") or is_of_the_loss:
        fix = "Each has its own loss, so compare a metric that they share, such as eval/reward under one eval.reward."
        # The share of pairs that a preference loss ranks rightly does not depend on its options, such as its scale.
        loss_key = f"loss.{TYPE}" if "accura" in name else "loss"
        conditions |= _options(run, [loss_key, "teacher", "teachers", "model.reference"], fix)
    else:
        conditions |= _sampled_conditions(run, set_name, name)

    # A generator's own options may concern only training, like a tree's fan-out, or every episode, like max_turns.
    fix = "Evaluation uses the generator, so give both the same one, or score each run with rlplug eval."
    for key, condition in _options(run, ["generator"], fix).items():
        if not within(key, ["generator.group_size", "generator.temperature", *SAMPLING]):
            conditions[key] = _Condition(condition.value, condition.cause, may_be_harmless=True)
    conditions["rlplug"] = _Condition(
        run.info["plugins"].get("rlplug", {}).get("source_hash"),
        "rlplug changed between the runs, and may evaluate differently. Train both with one version.",
        may_be_harmless=True,
    )
    return conditions


def _benchmark_conditions(run: Run, set_name: str) -> _Conditions:
    """Its own options and those of `eval`. The generator and the rewards of training have no part in it."""
    fix = "Give both one value, or score both with rlplug eval --out and one value."
    own = f"eval.tasks.{set_name}"
    conditions = {}
    for key, condition in _options(run, [own], fix).items():
        if not key.endswith("path"):  # The tasks' hashes tell whether the data differs.
            conditions[key] = condition
    for option in ("temperature", *EVAL_SAMPLING):
        value = value_at(run.sections, f"eval.sets.{set_name}.{option}")
        in_force = run.sections["eval"].get(option) if value is None else value
        conditions[option] = _Condition(in_force, f"The evaluation's {option} differs. {fix}")
    return conditions


def _sampled_conditions(run: Run, set_name: str, name: str) -> _Conditions:
    """The conditions of a metric of the completions that an evaluation samples."""

    def in_force(option: str) -> Any:
        """As `Eval.of` does: the set's own value, or else that of `eval`."""
        own = value_at(run.sections, f"eval.sets.{set_name}.{option}")
        return run.sections["eval"].get(option) if own is None else own

    fix = "Evaluation samples with it too, so give both one value, or score both with rlplug eval --out and one value."
    conditions = _options(run, ["generator.stop", "generator.processors"], fix)
    for option in ("temperature", *EVAL_SAMPLING):
        own = in_force(option)
        conditions[option] = _Condition(
            run.config[f"generator.{option}"] if own is None else own,
            f"Evaluation sampled with different values of {option}: by default it follows generator.{option}. "
            f"Train both with one eval.{option}, or score both with rlplug eval --out and one value.",
        )
    # More samples make a mean more exact. They change what is counted within a group, such as its distinct answers.
    is_a_mean = name == "reward" or name.endswith("/mean") or name.startswith(("pass@", "length/", "reward/source/"))
    if not is_a_mean:
        conditions["samples"] = _Condition(in_force("samples"), "eval.samples differs. Give both one value.")
    if name in ("length/mean", "length/truncated", "tokens/generated"):
        return conditions

    pass_reward = in_force("pass_reward")
    if name.startswith("pass@"):
        conditions["pass_reward"] = _Condition(pass_reward, "eval.pass_reward differs. Give both one value.")
    # As in `Config.rewards_of`, from the most specific place.
    places = [f"eval.sets.{set_name}", f"eval.tasks.{set_name}", "eval", "task", ""]
    fix = "Train both with one eval.reward, or compare a reward that they share: --metric eval/reward/NAME/mean."
    ignores_form = name.startswith("pass@") and pass_reward is None
    return conditions | _reward_conditions(run, places, name, fix, ignores_form)


def _reward_conditions(run: Run, places: Sequence[str], name: str, fix: str, ignores_form: bool = False) -> _Conditions:
    """The options of the rewards that enter the metric `name`. They are in the first of `places` that has any."""
    one_reward = re.fullmatch(r"reward/([^/]+)/mean", name)
    conditions = {}
    for place in places:
        section = value_at(run.sections, place) or {}
        for part, rewards in _rewards_in(section).items():
            if one_reward:  # A single reward is logged without its weight.
                rewards = {
                    label: reward | {"weight": 1.0} for label, reward in rewards.items() if label == one_reward[1]
                }
            if ignores_form:
                rewards = {label: reward for label, reward in rewards.items() if not _judges_form(reward)} or rewards
            for key, value in flatten(rewards).items():
                full_key = ".".join(filter(None, [place, part, "reward", key]))
                if not within(full_key, run.info["may_change"]):
                    conditions[f"{part}/reward.{key}"] = _Condition(value, f"{typed(full_key)} differs. {fix}")
        if section.get("reward"):
            break
    return conditions


def _rewards_in(section: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A section's own rewards under "", and in a mixture those of each source under its key."""
    found = {"": section.get("reward") or {}}
    sources = section.get("sources")
    if isinstance(sources, dict):
        for name, source in sources.items():
            found[f"sources.{name}"] = source.get("reward") or {}
    return found


def _judges_form(reward: Mapping[str, Any]) -> bool:
    entry = registry().entries["reward"].get(reward[TYPE])
    return entry is not None and bool(entry.value.judges_form)


def _options(run: Run, keys: Sequence[str], fix: str) -> _Conditions:
    """The options at or below these keys, except those that decide only resources."""
    conditions = {}
    for key, value in run.config.items():
        if within(key, keys) and not within(key, run.info["may_change"]):
            conditions[key] = _Condition(value, f"{typed(key)} differs. {fix}")
    return conditions
