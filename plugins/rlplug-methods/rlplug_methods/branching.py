"""`generator=branching`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import Generator, Group, Request, Runtime, Stop, Task, Turn, option
from rlplug_methods.batching import sample_into


@dataclass
class Branching(Generator):
    """Forks completions where the policy was least sure (TreeRL, arXiv:2506.11902; ARPO, arXiv:2507.19849).

    `roots` completions are sampled from the prompt. Each further one keeps a root's tokens before a position of high
    -log p, and samples the rest anew. -log p estimates the entropy there, and needs no forward pass of its own.

    Each leaf is rewarded on its whole text, so a shared token trains with the advantages of all the leaves below it.
    """

    concurrent = True

    roots: int = option(2, at_least=1, at_most="group_size")
    """How many of a group's completions are independent. The others branch from each of those in turn."""

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        requests = [Request(task, runtime.encode(task.prompt, task), self.sampling) for task in tasks]
        groups = [Group(task, []) for task in tasks]
        sample_into(groups, [[request] * self.roots for request in requests], runtime)
        sample_into(groups, [self._forks(group.turns) for group in groups], runtime)
        return groups

    def variant(self, episodes: int, temperature: float) -> Generator:
        """pass@k needs independent completions, so evaluation samples only roots."""
        variant = copy.copy(self)
        variant.group_size = variant.roots = episodes
        variant.temperature = temperature
        return variant

    def _forks(self, roots: Sequence[Turn]) -> list[Request]:
        if any(root.stop is Stop.FAILED for root in roots):  # The core drops such a group.
            return []
        forks = []
        for number in range(self.group_size - len(roots)):
            rank, index = divmod(number, len(roots))
            least_likely_first = np.argsort(roots[index].sampler_logprobs, kind="stable")
            position = least_likely_first[rank % len(least_likely_first)]
            forks.append(roots[index].continuation(keep=position))
        return forks
