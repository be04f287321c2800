from dataclasses import dataclass, field
from typing import Any

from rlplug import Group, Runtime, option
from rlplug.builtin.selectors.filter import Filter


@dataclass
class Recent(Filter):
    """A replay buffer: trains on the fresh groups, and on as many of the latest earlier groups as fit."""

    episodes: int = option(100, at_least=1)
    """The buffer's size. Groups stay whole, and the fresh ones always train."""
    max_age: int = option(4, at_least=0)
    """The most steps for which a group stays in the buffer after the step that sampled it."""
    buffer: list[tuple[int, Group]] = field(default_factory=list, init=False, repr=False)
    """Each group with the step that sampled it, oldest first."""

    def select(self, runtime: Runtime) -> list[Group]:
        kept = [(runtime.step, group) for group in self.source.select(runtime)]
        room = self.episodes - sum(len(group.episodes()) for _, group in kept)
        for step, group in reversed(self.buffer):
            room -= len(group.episodes())
            if room < 0 or runtime.step - step > self.max_age:
                break
            kept.insert(0, (step, group))
        self.buffer = kept
        return [group for _, group in kept]

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = state["buffer"]
