"""`task=seeds`, and the seed with which an environment is reset."""

from dataclasses import dataclass

from rlplug import RlplugError, Runtime, Split, Task, TaskSource, option


@dataclass
class Seeds(TaskSource):
    """Tasks that are only seeds, for an environment that makes its own problems."""

    count: int = option(10_000, at_least=1)
    """How many seeds there are to train on."""
    held_out: int = option(128, at_least=0)
    """How many further seeds there are to evaluate on."""

    def load(self) -> Split:
        # Held-out seeds come first, so that they stay the same when the count changes.
        first = self.seed * 2**24  # Each `task.seed` has a separate range of 16 million seeds.
        seeds = range(first, first + self.held_out + self.count)
        tasks = [Task(str(seed), "", data={"seed": seed}) for seed in seeds]
        return Split(tasks[self.held_out :], tasks[: self.held_out], shuffled=True)


def start_seed(task: Task, runtime: Runtime) -> int:
    """The task's own seed, or else a new one at each step. A group shares it, so that like is compared with like."""
    seed = task.data.get("seed")
    if seed is None:
        return int(runtime.rng("environment", task.id).integers(2**31))  # It fits a signed 32-bit integer.
    if not str(seed).isdecimal():
        raise RlplugError(f"Task {task.id} has the seed {seed!r}. Use a whole number, 0 or more, or rename the column.")
    return int(seed)
