from dataclasses import dataclass, field
from typing import Any

from rlplug import Group, Runtime, option
from rlplug.builtin.selectors.filter import Filter


@dataclass
class Recent(Filter):
    """The fresh groups, and as many of the latest earlier ones as fit in a buffer. Groups stay whole."""

    episodes: int = option(100, at_least=1)
    max_age: int = option(4, at_least=0)
    """For how many more steps a group may train."""
    buffer: list[tuple[int, Group]] = field(default_factory=list, init=False, repr=False)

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
