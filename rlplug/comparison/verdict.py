"""Compares groups of runs with a baseline."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from math import isclose
from pathlib import Path
from statistics import fmean
from typing import Any

from rlplug.comparison.alignment import comparable
from rlplug.comparison.inference import FEWEST_SEEDS, Difference, differences, interval
from rlplug.comparison.measures import Measure
from rlplug.comparison.runs import ABSENT, Run, Settings, grouped, load_runs, typed
from rlplug.comparison.tuning import at_their_best
from rlplug.config.locations import shortest
from rlplug.interfaces.errors import RlplugError, unknown


@dataclass
class Method:
    """Runs that differ only in their seed."""

    label: str
    settings: Settings
    runs: list[Run]
    finals: dict[int, float]
    """The measure, by seed."""
    difference: Difference | None = None

    def summary(self) -> dict[str, Any]:
        finals, difference = list(self.finals.values()), self.difference
        return {
            "label": self.label,
            "settings": {key: value for key, value in self.settings.items() if value != ABSENT},
            "runs": [str(run.path) for run in self.runs],
            "finals": {str(seed): value for seed, value in sorted(self.finals.items())},
            "mean": fmean(finals),
            "interval": interval(finals),
            "tokens": fmean(run.total("tokens/generated") for run in self.runs),
            "seconds": fmean(run.total("time/step") for run in self.runs),
            "difference": difference and asdict(difference) | {"verdict": difference.verdict},
        }


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    methods: list[Method]
    """The baseline comes first."""
    left_out: dict[Path, str]
    caveats: list[str]
    """Notes on how the runs were aligned, and on any tuning."""

    @property
    def metric(self) -> str:
        return self.measure.metric

    def summary(self) -> dict[str, Any]:
        content = {
            "metric": self.metric,
            "measure": self.measure.name,
            "lower_is_better": self.measure.lower_is_better,
            "baseline": self.methods[0].label,
            "methods": [method.summary() for method in self.methods],
            "verdicts": [self._verdict(method) for method in self.methods[1:]],
            "left_out": {str(path): why for path, why in self.left_out.items()},
            "notes": list(self._notes()),
        }
        return dict(json.loads(json.dumps(content)))

    def _verdict(self, method: Method) -> str:
        difference, baseline = method.difference, self.methods[0].label
        assert difference is not None
        if difference.p is None:
            return f"{method.label}: too few seeds to tell. Run at least {FEWEST_SEEDS} of it and of {baseline}."
        if difference.censored:
            return (
                f"{method.label}: no verdict, since runs that never reached the threshold may only seem cheap. "
                "Train longer, or choose an easier --threshold."
            )
        if difference.verdict == "unclear":
            more = (
                f" A difference of this size needs about {difference.more_seeds:,} more."
                if difference.more_seeds
                else ""
            )
            return f"{method.label}: if it differs from {baseline}, {difference.seeds} seeds are too few to tell.{more}"
        if difference.equivalent_within is not None:
            return f"{method.label}: {self.measure.name} is within ±{difference.equivalent_within:g} of {baseline}'s."
        size, name = abs(difference.mean), self.measure.name
        meaning = f" That is {'better' if difference.mean < 0 else 'worse'}." if self.measure.lower_is_better else ""
        return f"{method.label}: {name} is {difference.verdict} than with {baseline}, by {size:.3g}.{meaning}"

    def _notes(self) -> Iterator[str]:
        runs, settings = [run for method in self.methods for run in method.runs], [m.settings for m in self.methods]
        if len(self.methods) == 1:
            yield "These runs differ only in their seed, so there is nothing to compare them with."
        labelled = {word.partition("=")[0] for method in self.methods for word in method.label.split()}
        common = [typed(key) for key in settings[0] if len({each[key] for each in settings} - {ABSENT}) > 1]
        if others := [key for key in common if key not in labelled]:
            yield f"The methods also differ in {', '.join(others)}."
        if measuring := [key for key in settings[0] if key.startswith(("eval.", "reward."))]:
            yield f"The runs may not be measured alike: {typed(measuring[0])} differs."
        if any(_tasks_differ(runs, key) for key in ("seed", "task.seed")):
            yield "The runs did not all have the same tasks."
        for package in dict.fromkeys(name for run in runs for name in run.info["plugins"]):
            if len({run.info["plugins"][package]["source_hash"] for run in runs if package in run.info["plugins"]}) > 1:
                yield f"The code of {package} changed between runs."
        if self.measure.summary != "final" and self.metric.startswith("eval/") and _differ(runs, "trainer.eval_every"):
            yield "The runs differ in trainer.eval_every. A coarser curve alone changes this measure."
        for run in (run for run in runs if run.info.get("accepted_changes")):
            yield f"{run.path} was resumed with changed code or data, and counts as if it had always had them."
        yield from self.caveats
        for one, other in combinations(self.methods, 2):
            if steps := _steps_with_equal_gradients(one, other):
                yield (
                    f"{one.label} and {other.label} gave the same gradient norms in their first {steps} steps, so they "
                    "may be one method. Losses differ only with several updates a rollout: set trainer.minibatches=4."
                )
        for method in self.methods:
            if short := sum(map(self.measure.falls_short, method.runs)):
                yield f"{short} runs of {method.label} never reached the threshold, and count with all that they spent."
            if len(method.runs) > len(method.finals):
                yield f"{method.label} repeats a seed. Its repeats are averaged, and count once."
            if any(run.total("eval/groups/dropped") for run in method.runs):
                yield f"{method.label} dropped some evaluation tasks, so its results cover only the others."
            if not (difference := method.difference) or difference.p is None:
                continue
            seeds = len(method.finals.keys() | self.methods[0].finals.keys())
            if difference.paired and difference.seeds < seeds:
                yield f"{method.label} shares {difference.seeds} of {seeds} seeds with the baseline. Only they count."
            elif not difference.paired and difference.interval:
                yield f"{method.label} shares too few seeds with the baseline to pair them, so Welch's test is used."
        if self.left_out:
            yield "A method whose bad runs fail looks better than it is."


def _differ(runs: Sequence[Run], key: str) -> bool:
    return len({run.config[key] for run in runs}) > 1


def _tasks_differ(runs: Sequence[Run], key: str) -> bool:
    """Among runs that are equal in that key."""
    return len({(run.config[key], run.data) for run in runs}) > len({run.config[key] for run in runs})


def _steps_with_equal_gradients(one: Method, other: Method) -> int:
    """Of the first few, after which rounding may have set even equal methods apart. 0 unless all are equal."""
    norms = [
        {x.seed: [row["grad_norm"] for row in x.series("grad_norm")[:5]] for x in each.runs} for each in (one, other)
    ]
    pairs = [
        pair for seed in norms[0].keys() & norms[1].keys() for pair in zip(norms[0][seed], norms[1][seed], strict=False)
    ]
    are_equal = any(ours for ours, _ in pairs) and all(isclose(*pair, rel_tol=1e-4) for pair in pairs)
    return min(len(own) for each in norms for own in each.values()) if are_equal else 0


@dataclass(frozen=True)
class Tuning:
    key: str
    seeds: Sequence[int] | None
    measure: Measure


def compare(
    folders: Sequence[str | Path],
    baseline: str | None,
    measure: Measure,
    margin: float | None = None,
    tuning: Tuning | None = None,
) -> Comparison:
    (runs, left_out), metric = load_runs(folders), measure.metric
    if not runs:
        listed = "".join(f"\n  {path}: {why}" for path, why in left_out.items())
        raise RlplugError(f"No run has finished, so there is nothing to compare.{listed}")
    if not any(run.series(metric) for run in runs):
        error = unknown("metric", metric, {name for run in runs for row in run.metrics for name in row})
        raise RlplugError(f"{error} Choose it with --metric.")
    measured = [run for run in runs if run.metrics and metric in run.metrics[-1]]
    if not measured:
        raise RlplugError(f"No run has {metric} at its last step. Choose another --metric.")
    left_out |= {run.path: f"has no {metric} at its last step" for run in runs if run not in measured}

    measured, caveats = comparable(measured)
    if tuning:
        measured, notes = at_their_best(measured, tuning.key, tuning.seeds, tuning.measure)
        caveats += notes
    methods = []
    for label, (settings, members) in grouped(measured).items():
        by_seed = defaultdict(list)
        for run in members:
            by_seed[run.seed].append(measure.of(run))
        methods.append(Method(label, settings, members, {seed: fmean(values) for seed, values in by_seed.items()}))
    first = _baseline(methods, baseline)
    others = [method for method in methods if method is not first]
    for method, difference in zip(others, differences(first.finals, [m.finals for m in others], margin), strict=True):
        is_censored = _rests_on_short_runs(difference, first, method, measure)
        method.difference = replace(difference, censored=True, equivalent_within=None) if is_censored else difference
    return Comparison(measure, [first, *others], left_out, caveats)


def _rests_on_short_runs(difference: Difference, baseline: Method, method: Method, measure: Measure) -> bool:
    """What a run spent without reaching the threshold is only a lower bound of its cost.

    That can show a method to be dearer. It shows it to be cheaper only if the other has no run that spent more.
    """
    if difference.equivalent_within is not None:
        return any(map(measure.falls_short, baseline.runs + method.runs))
    if difference.verdict not in ("higher", "lower"):
        return False
    cheaper, dearer = (method, baseline) if difference.mean < 0 else (baseline, method)
    most = max(map(measure.of, dearer.runs))
    return any(measure.falls_short(run) and measure.of(run) < most for run in cheaper.runs)


def _baseline(methods: list[Method], given: str | None) -> Method:
    """By its label, one of its runs, or its settings or their values. The default never depends on the results."""

    def words(method: Method) -> set[str]:
        return {word for key, value in method.settings.items() for word in (value, f"{typed(key)}={value}")}

    if given is None:
        return next((method for method in methods if "grpo" in method.label.replace("=", " ").split()), methods[0])
    wanted = set(given.replace(",", " ").split())
    wanted = {re.sub(r"(?<![^=])\d+\.?\d*e-?\d+$", lambda number: repr(float(number[0])), word) for word in wanted}
    for fits in (
        lambda method: method.label == given,
        lambda method: any(run.path.resolve() == Path(given).resolve() for run in method.runs),
        lambda method: wanted <= {*method.label.split(), *method.label.replace("=", " ").split()},
        lambda method: wanted <= words(method),
        lambda method: set(map(_respelled, wanted)) <= words(method),
    ):
        if len(matching := list(filter(fits, methods))) == 1:
            return matching[0]
    labels = "; ".join(method.label for method in methods)
    raise RlplugError(f"--baseline {given} does not pick one method. Choose from: {labels}.")


def _respelled(word: str) -> str:
    """With any file that it names spelled as in a method's settings."""
    key, equals, value = word.rpartition("=")
    return key + equals + shortest(value, Path.cwd())
