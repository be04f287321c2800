"""`task=mix`: trains on several task sources at once, each with a fixed share of the prompts."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from rlplug import Config, Generator, RlplugError, Split, Task, TaskSource
from rlplug.builtin.tasks.completions import RowType
from rlplug.builtin.tasks.file import File
from rlplug.toolkit import unknown

_HALF = Fraction(1, 2)


@dataclass
class Mix(TaskSource):
    """Draws from several sources by weight. Each has its own rewards, held-out set and metrics.

    The sources take turns in a fixed order, and each goes through its own epochs. A question that one source holds out
    leaves the training of all the others.
    """

    overrides_nested_suggests = True  # The sources' config defaults apply only through `suggests`, below.
    inherits = ("row_type",)  # As an evaluation source, it copies this option from the training source.

    sources: dict[str, TaskSource] = field(default_factory=dict)
    """The sources by name. Each has all its own options, except that `task.chat_template_kwargs` serves them all."""
    weights: dict[str, float] = field(default_factory=dict, metadata={"finite": True})
    """Each source's share of the draws, whatever its size. The default is 1, and at 0 a source is only evaluated on."""
    row_type: RowType = "prompt"
    """Passed on to each source of rows, such as `file`, that does not set its own."""

    _grouped_tasks: Sequence[Task] | None = field(default=None, init=False, repr=False, compare=False)
    _tasks_by_source: dict[str, list[Task]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def suggests(self) -> Mapping[str, Any]:  # type: ignore[override]
        """Defaults for the rest of the config: each source's default reward, and their largest `max_new_tokens`."""
        rewards = {}
        lengths = []
        for name, source in self.sources.items():
            if "reward" in source.suggests:
                rewards[name] = {"reward": _with_types(source.suggests["reward"])}
            lengths.append(source.suggests.get("generator", {}).get("max_new_tokens", Generator.max_new_tokens))
        suggestions: dict[str, Any] = {}
        if rewards:
            suggestions["task"] = {"sources": rewards}
        if lengths:
            suggestions["generator"] = {"max_new_tokens": max(lengths)}
        return suggestions

    def check(self, config: Config) -> None:
        key = self.config_key
        if not self.sources:
            raise RlplugError(f"Name the sources to mix, as in {key}.sources.NAME=file {key}.sources.NAME.path=FILE.")
        for name in self.weights:
            if name not in self.sources:
                raise unknown(f"source in {key}.weights:", name, self.sources)
        weights = [self._weight(name) for name in self.sources]
        if min(weights) < 0 or not any(weights):
            raise RlplugError(f"Each of {key}.weights must be at least 0, and one above 0.")
        for name, source in self.sources.items():
            if isinstance(source, Mix) or "/" in name:
                raise RlplugError(f"{key}.sources.{name} must be no mix itself, and have no / in its name.")
            if source.chat_template_kwargs not in ({}, self.chat_template_kwargs):
                raise RlplugError(
                    f"{key}.chat_template_kwargs serves all sources. Remove that of {key}.sources.{name}."
                )

    def load(self) -> Split:
        train: list[Task] = []
        held_out: list[Task] = []
        notes: list[str] = []
        total_weight = sum(self._weight(name) for name in self.sources)
        for name, source in self.sources.items():
            split = self._with_row_type(source).load()
            weight = self._weight(name)
            if weight and not split.train:
                raise RlplugError(f"The source '{name}' has no training tasks. Set {self.config_key}.weights.{name}=0.")
            if weight:
                train += _with_source(split.train, name)
            held_out += _with_source(split.held_out, name)
            if not weight and not split.held_out:  # It is there to be evaluated on, however few rows it has.
                held_out += _with_source(split.train, name)
            rewards = ", ".join(source.reward or self.reward) or "the run's"
            notes += split.notes
            notes.append(f"The source '{name}' gives {weight / total_weight:.0%} of the draws. Rewards: {rewards}.")
        return Split(train, held_out, notes, by_source=True)

    def load_for_evaluation(self) -> Sequence[Task]:
        tasks = []
        for name, source in self.sources.items():
            tasks += _with_source(self._with_row_type(source).load_for_evaluation(), name)
        return tasks

    def held_out_sets(self) -> list[str]:
        return list(self.sources)

    def origin_of(self, task: Task) -> TaskSource:
        return self.sources.get(task.source or "", self)

    def draw_at(self, tasks: Sequence[Task], positions: range) -> list[Task]:
        """The tasks at these positions of the run's stream of draws, which interleaves the sources in a fixed order.

        A source's k-th draw, counted from 0, is due at the time (k + 1/2) / share. The earliest draw comes next.
        Each source goes through its own epochs.
        """
        tasks_by_source = self._group_by_source(tasks)
        total_weight = sum(Fraction(self._weight(name)) for name in tasks_by_source)
        shares = {name: Fraction(self._weight(name)) / total_weight for name in tasks_by_source}

        # Skip to a time by which at most `positions.start` draws were due, so that the cost does not grow with the run.
        skip_to = max(positions.start - len(shares), 0)
        draw_counts = {name: math.ceil(skip_to * share - _HALF) for name, share in shares.items()}

        def next_due(name: str) -> Fraction:
            return (draw_counts[name] + _HALF) / shares[name]

        drawn = []
        for position in range(sum(draw_counts.values()), positions.stop):
            name = min(shares, key=next_due)
            if position >= positions.start:
                source = self._with_mix_order(self.sources[name])
                drawn += source.draw_at(tasks_by_source[name], range(draw_counts[name], draw_counts[name] + 1))
            draw_counts[name] += 1
        return drawn

    def _weight(self, name: str) -> float:
        return self.weights.get(name, 1.0)

    def _with_row_type(self, source: TaskSource) -> TaskSource:
        if self.row_type == "prompt" or not isinstance(source, File) or source.row_type != "prompt":
            return source
        source = copy.copy(source)
        source.row_type = self.row_type
        return source

    def _with_mix_order(self, source: TaskSource) -> TaskSource:
        """A copy of the source whose order of tasks also follows the mix's `seed` and `shuffle`."""
        source = copy.copy(source)
        source.seed += self.seed
        source.shuffle = source.shuffle and self.shuffle
        return source

    def _group_by_source(self, tasks: Sequence[Task]) -> dict[str, list[Task]]:
        """The tasks of each source that trains. Every step passes the same list, so the result is cached."""
        if tasks is not self._grouped_tasks:
            self._grouped_tasks = tasks
            self._tasks_by_source = {}
            for name in self.sources:
                own_tasks = [task for task in tasks if task.source == name]
                if own_tasks and self._weight(name):
                    self._tasks_by_source[name] = own_tasks
        return self._tasks_by_source


def _with_types(rewards: Any) -> Any:
    """Adds each reward's type to a suggestion such as `{"exact": {"zero_truncated": True}}`.

    A suggestion without a type only sets options of a reward that the run has already. With one, it adds the reward.
    """
    if not isinstance(rewards, Mapping) or "type" in rewards:
        return rewards
    typed = {}
    for name, options in rewards.items():
        typed[name] = {"type": name, **options} if isinstance(options, Mapping) else options
    return typed


def _with_source(tasks: Sequence[Task], name: str) -> list[Task]:
    return [replace(task, id=f"{name}/{task.id}", source=name) for task in tasks]
