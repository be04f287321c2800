"""A task on its way through `pipeline.py`, and what a checkpoint holds of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplug.interfaces.types import Group, Task, Turn, turns_of
from rlplug.runs.component_state import snapshot
from rlplug.runs.records import task_lines
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import RunState


@dataclass(eq=False)
class Job:
    task: Task
    number: int
    """How many jobs were admitted before it. It is part of its seeds."""
    step: int
    """The step that is expected to train on it, which its generator and rewards see as `runtime.step`."""
    batch: int
    """If the generator is not concurrent: the number of the first of the jobs that it gets together."""
    due: int
    """If it is: the most jobs that may be batched before this one."""
    versions: dict[str, int]
    """The version of each policy that the sampler had at its admission."""
    groups: list[Group] | None = None
    """None until it is generated. A task gives one group, or none if the sampler failed, or several in some games."""
    is_rewarded: bool = False
    tokens: int = 0
    stops: bool = False
    """Whether a component has called `runtime.stop` for it."""
    metrics: Metrics = field(default_factory=Metrics)
    saved: dict[str, Any] = field(init=False)
    """A copy for checkpoints, as of the last stage that it completed. Another thread may be changing the job itself."""

    def __post_init__(self) -> None:
        self.saved = {name: getattr(self, name) for name in ("task", "number", "step", "batch", "due", "versions")}

    def add_costs(self, state: RunState) -> None:
        """Takes the counters of the state under which it was generated or rewarded. A batch's go to its first job."""
        self.tokens += state.tokens
        self.stops = self.stops or state.stopped
        self.metrics.add(state.metrics)

    def save(self) -> None:
        """Brings `saved` up to date. If a checkpoint cannot hold the groups whole, a resumed run samples them again."""
        groups = self.groups or []
        if any(turn.task is not group.task for group in groups for turn in group.turns):
            return
        try:
            copies = snapshot(groups)
        except TypeError:  # Such as an object in a turn's `context`.
            return
        done = {"groups": copies, "is_rewarded": self.is_rewarded, "tokens": self.tokens, "stops": self.stops}
        self.saved = self.saved | done | {"metrics": self.metrics.state_dict()}


def restored_jobs(saved: Sequence[Mapping[str, Any]], tasks: Sequence[Task]) -> list[Job]:
    """The jobs of a checkpoint, from their `saved`."""
    jobs = []
    for fields, task in zip(saved, as_loaded([fields["task"] for fields in saved], tasks), strict=True):
        arguments = {name: value for name, value in fields.items() if name not in ("metrics", "task")}
        job = Job(task=task, **arguments)
        if job.groups is not None:
            job.metrics.load_state_dict(fields["metrics"])
            holders: list[Group | Turn] = [*job.groups, *turns_of(job.groups)]
            for holder in holders:
                if holder.task == fields["task"]:
                    holder.task = task
            job.save()
        jobs.append(job)
    return jobs


def as_loaded(stored: Sequence[Task], tasks: Sequence[Task]) -> list[Task]:
    """Replaces a checkpoint's tasks by their equals among the run's, whose values have not been through JSON."""
    if not stored:
        return []
    ids = {task.id for task in stored}
    candidates = [task for task in tasks if task.id in ids]
    by_content = dict(zip(task_lines(candidates), candidates, strict=True))
    return [by_content.get(line, task) for line, task in zip(task_lines(stored), stored, strict=True)]


def deal(groups: Sequence[Group], tasks: Sequence[Task]) -> list[list[Group]]:
    """Divides a rollout's groups among its tasks, in order. One of an unknown task goes with the group before it."""
    dealt: list[list[Group]] = [[] for _ in tasks]
    place = 0
    for group in groups:
        matches = [index for index, task in enumerate(tasks) if task.id == group.task.id]
        without_groups = [index for index in matches if not dealt[index]]
        place = (without_groups or matches[-1:] or [place])[0]
        dealt[place].append(group)
    return dealt
