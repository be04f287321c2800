from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlplug import Config, Group, RlplugError, Runtime, Selector, Task, option
from rlplug.builtin.tasks.mix import Mix


@dataclass
class Curriculum(Selector):
    """Draws a task in proportion to p(1 - p), where p is its recent pass rate. An unseen task counts as 0.5."""

    floor: float = option(0.01, above=0, finite=True)
    """Added to each weight, so that tasks which were too hard or too easy come up again."""
    smoothing: float = option(0.5, at_least=0, below=1)
    """The decay of the moving average: the weight of a task's earlier rate when a new group comes."""
    pass_reward: float = option(1.0, above=0)
    """The return that counts as a whole pass. Less counts in proportion."""
    rates: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    """The moving average of each task's pass rate, by the task's id."""
    draws: int = field(default=0, init=False, repr=False)
    """How often it has chosen tasks. It seeds the choice, since there may be several in a step."""

    def check(self, config: Config) -> None:
        if isinstance(config.task, Mix) and config.task.weights:
            raise RlplugError("selector=curriculum draws by pass rates, and would ignore task.weights. Remove those.")

    def select(self, runtime: Runtime) -> list[Group]:
        groups = runtime.rollout(runtime.draw(choose=partial(self._choose, runtime)))
        for group in groups:
            returns = group.returns()
            if not np.isnan(returns).all():
                rate = float(np.nanmean(np.clip(returns / self.pass_reward, 0, 1)))
                earlier = self.rates.get(group.task.id, rate)
                self.rates[group.task.id] = self.smoothing * earlier + (1 - self.smoothing) * rate
        return groups

    def _choose(self, runtime: Runtime, count: int) -> list[Task]:
        tasks = runtime.tasks
        rates = np.array([self.rates.get(task.id, 0.5) for task in tasks])  # 0.5 gives an untried task most weight.
        weights = rates * (1 - rates) + self.floor
        self.draws += 1
        rng = runtime.rng("curriculum", runtime.config.task.seed, self.draws)
        chosen = rng.choice(len(tasks), count, replace=count > len(tasks), p=weights / weights.sum())
        return [tasks[int(index)] for index in chosen]

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates, "draws": self.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rates = state["rates"]
        self.draws = state["draws"]
