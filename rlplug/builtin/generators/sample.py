from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Generator, Group, Request, Runtime, Task


@dataclass
class Sample(Generator):
    """A group of independent completions to each prompt."""

    concurrent = True

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        requests = []
        for task in tasks:
            request = Request(task, runtime.encode(task.prompt, task), self.sampling)
            requests += [request] * self.group_size  # `runtime.sample` gives each its own seed.
        turns = runtime.sample(requests)

        groups = []
        for number, task in enumerate(tasks):
            start = number * self.group_size
            groups.append(Group(task, turns[start : start + self.group_size]))
        return groups


def sampling_like(generator: Generator) -> Sample:
    """A `Sample` with another generator's options. Generators that read their turns from data evaluate with it."""
    return Sample(
        group_size=generator.group_size,
        max_new_tokens=generator.max_new_tokens,
        temperature=generator.temperature,
        top_p=generator.top_p,
        top_k=generator.top_k,
        stop=generator.stop,
        processors=generator.processors,
    )
