"""One component of each of the five kinds, on the public API alone."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import rlplug


@dataclass
class SecondTry(rlplug.Generator):
    """Asks again after each reply, and grades the second."""

    nudge: str = "again:"

    def generate(self, tasks, runtime):
        asks = [rlplug.Request(task, runtime.encode(task.prompt), self.sampling, graded=False) for task in tasks]
        first = runtime.sample([ask for ask in asks for _ in range(self.group_size)])
        nudge = runtime.encode(self.nudge)
        second = runtime.sample(
            [rlplug.Request(t.task, t.prompt_ids + t.ids + nudge, self.sampling, parent=t) for t in first]
        )
        parts = [slice(start, start + self.group_size) for start in range(0, len(first), self.group_size)]
        return [rlplug.Group(task, first[part] + second[part]) for task, part in zip(tasks, parts, strict=True)]


@dataclass
class Vowels(rlplug.Reward):
    """Counts letters."""

    letters: str = "aeiou"

    def score(self, turn):
        return sum(char in self.letters for char in turn.text)


@dataclass
class Rank(rlplug.Advantage):
    """Wins minus losses within the group."""

    def compare(self, returns):
        return np.sign(returns[:, None] - returns).mean(axis=1)


@dataclass
class Scaled(rlplug.Loss):
    """The plain policy gradient, scaled."""

    factor: float = rlplug.option(1.0, above=0)

    def compute(self, inputs, xp):
        return rlplug.LossOutput(
            -self.factor * inputs.advantages * inputs.logprobs, {"factor": inputs.mask * self.factor}
        )


@dataclass
class Widest(rlplug.Selector):
    """The group whose returns differ most."""

    seen: int = field(default=0, init=False)

    def select(self, runtime):
        groups = runtime.rollout(runtime.draw())
        self.seen += len(groups)
        runtime.log("widest/seen", self.seen)
        return [max(groups, key=lambda group: np.ptp(group.returns()))]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@rlplug.hookimpl
def rlplug_generators():
    return {"second_try": SecondTry}


@rlplug.hookimpl
def rlplug_rewards():
    return {"vowels": Vowels}


@rlplug.hookimpl
def rlplug_advantages():
    return {"rank": Rank}


@rlplug.hookimpl
def rlplug_losses():
    return {"scaled": Scaled}


@rlplug.hookimpl
def rlplug_selectors():
    return {"widest": Widest}


@rlplug.hookimpl
def rlplug_presets():
    return Path(__file__).parent / "presets"


@rlplug.hookimpl
def rlplug_run_end(runtime, status):
    (runtime.run_dir / "example.txt").write_text(status)
