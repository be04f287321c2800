"""Groups the viewed runs into methods. The finished ones get just the groups and labels of `rlplug compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplug.comparison.alignment import comparable
from rlplug.comparison.runs import grouped, in_numeric_order
from rlplug.viewer.library import ViewedRun

_Names = list[tuple[str, list[str]]]
"""Each method's label, with the names of its runs."""


@dataclass(frozen=True)
class Method:
    """Runs that differ only in their seed."""

    label: str
    runs: list[ViewedRun]


@dataclass
class Grouping:
    """It remembers its last result, since aligning configs is slow and a live page asks every two seconds."""

    _last: tuple[list[Any], _Names] = field(default_factory=lambda: ([], []))

    def of(self, runs: Sequence[ViewedRun]) -> list[Method]:
        if len(runs) < 2:
            return [Method(viewed.title, [viewed]) for viewed in runs]
        # Metrics bear on the grouping only in an evaluation's folder, where they tell which weights it is of.
        key = [(viewed.name, viewed.stamps if viewed.run.evaluation else viewed.stamps[:2]) for viewed in runs]
        last_key, names = self._last
        if key != last_key:
            names = _names_by_method(runs)
            self._last = key, names
        by_name = {viewed.name: viewed for viewed in runs}
        return [Method(label, [by_name[name] for name in members]) for label, members in names]


def _names_by_method(runs: Sequence[ViewedRun]) -> _Names:
    """An unfinished run joins the method that it would be in, and changes no other method's label."""
    finished = [viewed for viewed in runs if viewed.run.info["status"] == "finished"]
    of_all = _grouped(runs)
    if len(finished) in (0, len(runs)):
        return of_all
    methods = _grouped(finished)
    finished_names = {viewed.name for viewed in finished}
    are_together = any(finished_names.issubset(names) for _, names in of_all)
    if len(methods) == 1 and are_together:  # Their label would be "all", though there are other methods.
        return of_all
    method_of = {name: members for _, members in methods for name in members}
    for label, names in of_all:
        joined = next((method_of[name] for name in names if name in method_of), None)
        if joined is None:
            methods.append((label, names))
        else:
            joined += [name for name in names if name not in method_of]
    return sorted(methods, key=lambda method: in_numeric_order(method[0]))


def _grouped(runs: Sequence[ViewedRun]) -> _Names:
    name_by_path = {viewed.run.path: viewed.name for viewed in runs}
    aligned, _notes = comparable([viewed.run for viewed in runs])
    return [(label, [name_by_path[run.path] for run in members]) for label, (_, members) in grouped(aligned).items()]
