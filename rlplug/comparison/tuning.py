"""Each method at its own best value of an option, chosen on seeds that the test then leaves out."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from rlplug.comparison.measures import Measure
from rlplug.comparison.runs import Run, settings_of, written
from rlplug.interfaces.errors import RlplugError, unknown

Value = TypeVar("Value")


def best_value(by_value: Mapping[Value, Sequence[Run]], measure: Measure) -> Value:
    """Reaching a threshold counts before its cost, since a run that collapses early spends the least."""

    def badness(value: Value) -> tuple[float, float]:
        runs, sign = by_value[value], 1 if measure.lower_is_better else -1
        return fmean(map(measure.falls_short, runs)), sign * fmean(map(measure.of, runs))

    return min(by_value, key=badness)


def at_their_best(
    runs: Sequence[Run], key: str, seeds: Collection[int] | None, measure: Measure
) -> tuple[list[Run], list[str]]:
    """The runs to test, and notes on the choice. By default the lowest third of the seeds choose."""
    if not any(key in run.config for run in runs):
        raise unknown("key for --tune", key, {name for run in runs for name in run.config})
    present = sorted({run.seed for run in runs})
    seeds = set(seeds or present[: max(len(present) // 3, 1)])
    methods: dict[object, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run, settings in zip(runs, settings_of(runs), strict=True):
        methods[tuple(item for item in settings.items() if item[0] != key)][written(run.config.get(key))].append(run)
    kept, notes = (
        [],
        [f"{key} is each method's best by {measure.name} on the seeds {sorted(seeds)}, which are not tested."],
    )
    for by_value in methods.values():
        tuning = {
            value: [x for x in own if x.seed in seeds and x.series(measure.metric)] for value, own in by_value.items()
        }
        if len(by_value) > 1 and not all(tuning.values()):
            value, own = next((value, by_value[value]) for value, own in tuning.items() if not own)
            raise RlplugError(f"{own[0].path} has {key}={value}, which no tuning seed has run. Set --tuning-seeds.")
        best = best_value(tuning, measure) if len(by_value) > 1 else next(iter(by_value))
        if not (tested := [run for run in by_value[best] if run.seed not in seeds]):
            raise RlplugError(f"{by_value[best][0].path} has its method's best {key}, {best}. Run further seeds of it.")
        values = sorted(x for own in by_value.values() if isinstance(x := own[0].config.get(key), int | float))
        if len(values) > 1 and tested[0].config.get(key) in (values[0], values[-1]):
            notes.append(f"{key}={best} is at the edge of what was tried for the method of {tested[0].path}.")
        kept += tested
    return kept, notes
