"""The core of `rlplug compare`: groups runs into methods, tests each against a baseline, and words the verdicts."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from math import isclose, nan
from pathlib import Path
from statistics import fmean
from typing import Any

from rlplug.comparison.alignment import comparable
from rlplug.comparison.conditions import why_not_comparable
from rlplug.comparison.forks import has_sibling_forks, notes_on_changes, notes_on_one_parent
from rlplug.comparison.inference import MIN_SEEDS, Difference, differences, interval
from rlplug.comparison.measures import Measure
from rlplug.comparison.runs import ABSENT, Run, Settings, grouped, load_runs, typed
from rlplug.comparison.tuning import select_tuned_runs
from rlplug.config.locations import shortest
from rlplug.interfaces.errors import RlplugError, unknown


@dataclass
class Method:
    """A set of runs that differ only in their seed."""

    label: str
    settings: Settings
    """Its value for each config key that differs among all the compared runs."""
    runs: list[Run]
    finals: dict[int, float]
    """By seed, the number that is compared: by default the metric's final value (see `Measure.by_seed`)."""
    difference: Difference | None = None
    """The test against the baseline, or None for the baseline itself."""

    @property
    def seeds(self) -> set[int]:
        """The seeds that were run. `finals` has fewer if some of them gave identical runs."""
        return {run.seed for run in self.runs}

    def summary(self) -> dict[str, Any]:
        finals = list(self.finals.values())
        difference = None
        if self.difference:
            difference = asdict(self.difference) | {"verdict": self.difference.verdict}
            if self.difference.not_comparable:
                difference["mean"] = None
        return {
            "label": self.label,
            "settings": {key: value for key, value in self.settings.items() if value != ABSENT},
            "runs": [str(run.path) for run in self.runs],
            "finals": {str(seed): value for seed, value in sorted(self.finals.items())},
            "mean": fmean(finals),
            "interval": interval(finals),
            "tokens": fmean(run.total("tokens/generated") for run in self.runs),
            "seconds": fmean(run.total("time/step") for run in self.runs),
            "difference": difference,
        }


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    methods: list[Method]
    """The baseline comes first."""
    left_out: dict[Path, str]
    """Why each run that does not count was left out."""
    caveats: list[str]
    """Notes on how the runs were aligned, and on any tuning."""

    @property
    def metric(self) -> str:
        return self.measure.metric

    def summary(self) -> dict[str, Any]:
        """The comparison as JSON data, which `rlplug.compare` returns."""
        content = {
            "metric": self.metric,
            "measure": self.measure.name,
            "lower_is_better": self.measure.lower_is_better,
            "baseline": self.methods[0].label,
            "methods": [method.summary() for method in self.methods],
            "verdicts": [self._verdict(method) for method in self.methods[1:]],
            "left_out": {str(path): why for path, why in self.left_out.items()},
            "notes": self._notes(),
        }
        return dict(json.loads(json.dumps(content)))  # So that tuples become lists, and NumPy's numbers Python's.

    def _verdict(self, method: Method) -> str:
        """One sentence on how a method compares with the baseline."""
        difference = method.difference
        assert difference is not None
        label = method.label
        baseline = self.methods[0].label
        if difference.not_comparable:
            return f"{label}: not comparable with {baseline}. {difference.not_comparable}"
        if difference.p is None and min(len(method.seeds), len(self.methods[0].seeds)) >= MIN_SEEDS:
            return (
                f"{label}: too few seeds to tell, since identical runs count once. "
                "Their seeds changed nothing, as in SFT under task.shuffle=false. Train both with the data shuffled."
            )
        if difference.p is None and any(has_sibling_forks(each.runs) for each in (method, self.methods[0])):
            return (
                f"{label}: too few seeds to tell, since the forks of one parent count once. "
                f"Fork at least {MIN_SEEDS} parents that differ in their seed."
            )
        if difference.p is None:
            return f"{label}: too few seeds to tell. Run at least {MIN_SEEDS} of it and of {baseline}."
        if difference.censored:
            return (
                f"{label}: no verdict, since runs that never reached the threshold may only seem cheap. "
                "Train longer, or choose an easier --threshold."
            )
        if difference.verdict == "unclear" and difference.within_rounding:
            return f"{label}: {self.measure.name} differs from {baseline}'s by no more than rounding."
        if difference.verdict == "unclear":
            text = f"{label}: if it differs from {baseline}, {difference.seeds} seeds are too few to tell."
            if difference.more_seeds:
                text += f" A difference of this size needs about {difference.more_seeds:,} more."
            return text
        if difference.equivalent_within is not None:
            return f"{label}: {self.measure.name} is within ±{difference.equivalent_within:g} of {baseline}'s."
        text = (
            f"{label}: {self.measure.name} is {difference.verdict} than with {baseline}, by {abs(difference.mean):.3g}."
        )
        if self.measure.lower_is_better:
            text += " That is better." if difference.mean < 0 else " That is worse."
        return text

    def _notes(self) -> list[str]:
        """All that a reader should know before trusting the verdicts."""
        notes = [*self._notes_on_settings(), *self._notes_on_code(), *self.caveats]
        for one, other in combinations(self.methods, 2):
            steps = _steps_with_equal_gradients(one, other)
            if steps:
                notes.append(
                    f"{one.label} and {other.label} gave the same gradient norms in their first {steps} steps, so they "
                    "may be one method. Losses differ only with several updates a rollout: set trainer.minibatches=4."
                )
        for method in self.methods:
            notes += self._notes_on_method(method)
        if self.left_out:
            notes.append("A method whose bad runs fail looks better than it is.")
        return notes

    def _notes_on_settings(self) -> Iterator[str]:
        if len(self.methods) == 1:
            yield "These runs differ only in their seed, so there is nothing to compare them with."
            cause = why_not_comparable(self.methods[0].runs, [], self.measure)
            if cause:
                yield cause
        keys = list(self.methods[0].settings)
        in_labels = {word.partition("=")[0] for method in self.methods for word in method.label.split()}
        not_in_labels = []
        for key in keys:
            values = {method.settings[key] for method in self.methods} - {ABSENT}
            if len(values) > 1 and typed(key) not in in_labels:
                not_in_labels.append(typed(key))
        if not_in_labels:
            yield f"The methods also differ in {', '.join(not_in_labels)}."

    def _notes_on_code(self) -> Iterator[str]:
        runs = [run for method in self.methods for run in method.runs]
        source_hashes = defaultdict(set)
        for run in runs:
            for package, record in run.info["plugins"].items():
                source_hashes[package].add(record["source_hash"])
        for package, hashes in source_hashes.items():
            if len(hashes) > 1:
                yield f"The code of {package} changed between runs."

    def _notes_on_method(self, method: Method) -> Iterator[str]:
        short = sum(self.measure.falls_short(run) for run in method.runs)
        if short:
            yield f"{short} runs of {method.label} never reached the threshold, and count with all that they spent."
        yield from notes_on_changes(method.label, method.runs)
        if len(method.runs) > len(method.seeds) and not has_sibling_forks(method.runs):
            yield f"{method.label} repeats a seed. Its repeats are averaged, and count once."
        if len(method.seeds) > len(method.finals):
            yield f"{method.label} has identical runs under different seeds. They count once."

        difference = method.difference
        if difference is None or difference.p is None:
            return
        seeds = len(method.finals.keys() | self.methods[0].finals.keys())
        if difference.paired and difference.seeds < seeds:
            yield f"{method.label} shares {difference.seeds} of {seeds} seeds with the baseline. Only they count."
        elif not difference.paired and difference.interval:
            yield f"{method.label} shares too few seeds with the baseline to pair them, so Welch's test is used."


def _steps_with_equal_gradients(one: Method, other: Method) -> int:
    """How many first steps were compared, if the gradient norms of all shared seeds are equal in them. Otherwise 0."""
    # Up to its last change, a fork may have its parent's gradients.
    start = max((step for run in one.runs + other.runs for step in run.change_steps), default=0)
    ours = _first_gradient_norms(one, start)
    theirs = _first_gradient_norms(other, start)
    pairs: list[tuple[float, float]] = []
    for seed in ours.keys() & theirs.keys():
        pairs += zip(ours[seed], theirs[seed], strict=False)
    has_gradient = any(norm for norm, _ in pairs)
    if not has_gradient or not all(isclose(a, b, rel_tol=1e-4) for a, b in pairs):
        return 0
    return min(len(norms) for norms in (*ours.values(), *theirs.values()))


def _first_gradient_norms(method: Method, start: int) -> dict[tuple[int, int], list[float]]:
    """The five gradient norms after the step `start`, by seeds. Later, rounding may set even equal methods apart."""
    norms = {}
    for run in method.runs:
        later = [row["grad_norm"] for row in run.series("grad_norm") if row["step"] > start]
        norms[run.seed, run.last_seed] = later[:5]
    return norms


@dataclass(frozen=True)
class Tuning:
    """The options `--tune`, `--tuning-seeds` and `--tuning-metric`."""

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
    """Loads the runs, groups them into methods, and tests each against the baseline."""
    runs, left_out = load_runs(folders)
    metric = measure.metric
    if not runs:
        listed = "".join(f"\n  {path}: {why}" for path, why in left_out.items())
        raise RlplugError(f"No run has finished, so there is nothing to compare.{listed}")
    if not any(run.series(metric) for run in runs):
        logged: set[str] = set()
        for run in runs:
            for row in run.metrics:
                logged.update(row)
        error = unknown("metric", metric, logged)
        raise RlplugError(f"{error} Choose it with --metric.")
    measured = [run for run in runs if run.ends_with(metric)]
    if not measured:
        raise RlplugError(f"No run has {metric} at its last step. Choose another --metric.")
    left_out |= {run.path: f"has no {metric} at its last step" for run in runs if run not in measured}

    # A loss that has diverged is not recorded, so a run without the metric may be a failure too.
    failed = [path for path, why in left_out.items() if why.startswith("failed")]
    failed += [run.path for run in runs if run not in measured and run.series(metric)]

    measured, caveats = comparable(measured)
    if tuning:
        measured, notes = select_tuned_runs(measured, tuning.key, tuning.seeds, tuning.measure)
        caveats += notes
    methods = []
    for label, (settings, members) in grouped(measured).items():
        methods.append(Method(label, settings, members, measure.by_seed(members)))

    base = _default_baseline(methods) if baseline is None else pick_method(methods, baseline, "--baseline")
    others = [method for method in methods if method is not base]
    testable = []
    for method in others:
        cause = why_not_comparable(base.runs, method.runs, measure) or _why_biased(base, method, failed)
        if cause:
            seeds = min(len(base.finals), len(method.finals))
            method.difference = Difference(mean=nan, seeds=seeds, paired=False, not_comparable=cause)
        else:
            testable.append(method)
    tested = differences(base.finals, [method.finals for method in testable], margin)
    for method, difference in zip(testable, tested, strict=True):
        if _is_censored(difference, base, method, measure):
            difference = replace(difference, censored=True, equivalent_within=None)
        method.difference = difference
    if testable:
        runs_by_label = {method.label: method.runs for method in (base, *testable)}
        caveats += notes_on_one_parent(base.label, runs_by_label, measure, margin)
    return Comparison(measure, [base, *others], left_out, caveats)


def _why_biased(baseline: Method, method: Method, failed: Sequence[Path]) -> str | None:
    """Refuses to test only the runs that survived, since a method whose bad runs fail looks better than it is."""
    ours, theirs = ({(run.seed, run.last_seed) for run in each.runs} for each in (baseline, method))
    unmatched = {seed for _, seed in ours ^ theirs}
    if not failed or not unmatched:
        return None
    return (
        f"Only one of them has the seeds {sorted(unmatched)}, and runs failed, such as {failed[0]}. "
        "Resume those, or remove them if the method was not at fault."
    )


def _is_censored(difference: Difference, baseline: Method, method: Method, measure: Measure) -> bool:
    """Whether the verdict rests on runs that never reached the threshold, whose true costs are unknown.

    What such a run spent is a lower bound on its cost. That is enough to call its method the costlier one. To call its
    method the cheaper one, the bound must be at least the cost of every run of the other method.
    """
    if difference.equivalent_within is not None:
        return any(measure.falls_short(run) for run in baseline.runs + method.runs)
    if difference.verdict not in ("higher", "lower"):
        return False
    cheaper, costlier = (method, baseline) if difference.mean < 0 else (baseline, method)
    highest_cost = max(measure.of(run) for run in costlier.runs)
    return any(measure.falls_short(run) and measure.of(run) < highest_cost for run in cheaper.runs)


def _default_baseline(methods: list[Method]) -> Method:
    """GRPO, or else the first label in the alphabet. The choice must never depend on the results."""
    return min(methods, key=lambda method: ("grpo" not in _label_words(method), method.label))


def pick_method(methods: list[Method], given: str, option: str) -> Method:
    """The method that an `option` names: by its label, a run's folder, or some of its settings or their values."""
    words = {_with_canonical_float(word) for word in given.replace(",", " ").split()}
    rules: list[Callable[[Method], bool]] = [
        lambda method: method.label == given,
        lambda method: any(run.path.resolve() == Path(given).resolve() for run in method.runs),
        lambda method: words <= _label_words(method),
        lambda method: words <= _setting_words(method),
        lambda method: {re.sub(r"(?<![^=])\d+$", r"\g<0>.0", word) for word in words} <= _setting_words(method),
        lambda method: {_with_short_path(word) for word in words} <= _setting_words(method),
    ]
    for rule in rules:
        matching = [method for method in methods if rule(method)]
        if len(matching) == 1:
            return matching[0]
    labels = "; ".join(method.label for method in methods)
    raise RlplugError(f"{option} {given} does not pick one method. Choose from: {labels}.")


def _label_words(method: Method) -> set[str]:
    """Each key=value of its label, and each key and value alone."""
    return set(method.label.split()) | set(method.label.replace("=", " ").split())


def _setting_words(method: Method) -> set[str]:
    """Each of its settings as key=value, and each value alone."""
    words = set()
    for key, value in method.settings.items():
        words |= {value, f"{typed(key)}={value}"}
    return words


def _with_canonical_float(word: str) -> str:
    """Spells a value such as 1e-4 as a method's settings do: 0.0001."""
    # `(?<![^=])` matches at the start of the word, or after "=".
    return re.sub(r"(?<![^=])\d+\.?\d*e-?\d+$", lambda number: repr(float(number[0])), word)


def _with_short_path(word: str) -> str:
    """Spells a value that is a file's path as a method's settings do."""
    key, equals, value = word.rpartition("=")
    return key + equals + shortest(value, Path.cwd())
