from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Generator, Group, Request, Runtime, Task


@dataclass
class Sample(Generator):
    """A group of independent completions to each prompt."""

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        requests = [Request(task, runtime.encode(task.prompt), self.sampling) for task in tasks]
        turns = iter(runtime.sample([request for request in requests for _ in range(self.group_size)]))
        return [Group(task, [next(turns) for _ in range(self.group_size)]) for task in tasks]
