"""Stages: each has its strategy, rows, freezing and resets, and ends after some steps or by its evaluation."""

import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlplug import RlplugError, Runtime, Split, Task, TaskSource, option
from rlplug_memory.episodes import as_played
from rlplug_memory.measures import turn_reward
from rlplug_memory.model import policy_network
from rlplug_memory.rows import Conversation, Strategy

logger = logging.getLogger("rlplug.memory")


@dataclass(kw_only=True)
class Stage:
    strategy: Strategy | None = None
    """Rows that name another are left out. By default all rows train, each under its own or else the generator's."""
    follow_ups: int | None = option(None, at_least=1)
    """At most so many of a row's; by default, as many as the generator plays."""
    steps: int | None = option(None, at_least=1)
    """By default, until it stops early or the run ends."""
    tasks: dict[str, TaskSource] = field(default_factory=dict)
    """Data sets of its own, in place of the run's task."""
    unfreeze_after: int = option(0, at_least=0)
    """For so many steps, only memory attention and cross-attention train."""
    reset_probability: float | None = option(None, at_least=0, at_most=1)
    """In place of the generator's, once `resets_after` steps have passed."""
    resets_after: int = option(0, at_least=0)
    slots: int | None = option(None, at_least=1)
    """Resizes the memory for this stage's training."""
    stop_above: float | None = None
    """Ends it when its held-out turns' mean reward exceeds this."""
    patience: int | None = option(None, at_least=1)
    """Ends it after so many evaluations in a row that do not improve on its best."""

    @property
    def stops_early(self) -> bool:
        return self.stop_above is not None or self.patience is not None

    def load(self, name: str, run: Split, usual: Strategy) -> Split:
        """The rows that suit it, cut and marked so that the generator plays them its way."""
        sources = {f"{name}/{label}/": source.load() for label, source in self.tasks.items()} or {"": run}
        train = [task for stem, split in sources.items() for task in self._suited(stem, split.train, usual)]
        held_out = [task for stem, split in sources.items() for task in self._suited(stem, split.held_out, usual)]
        if not train:
            raise RlplugError(
                f"No row suits the stage '{name}': all name a strategy other than {self.strategy}. "
                f"Give it tasks of its own, or remove it with '~generator.stages.{name}'."
            )
        if self.stops_early and not held_out:
            raise RlplugError(f"The stage '{name}' stops early, but none of its rows is held out. Hold some out.")
        return Split(train, held_out)

    def _suited(self, stem: str, tasks: Sequence[Task], usual: Strategy) -> list[Task]:
        if self.strategy:
            tasks = [task for task in tasks if Conversation.of(task).strategy in (None, self.strategy)]
        return [as_played(t, self.strategy or usual, self.follow_ups).task(stem + t.id, t.data) for t in tasks]


@dataclass
class Progress:
    index: int = 0
    began: int = 0
    """The last step before this stage."""
    best: float | None = None
    stale: int = 0
    """Evaluations since the best."""
    evaluated: int = 0
    """The step of the last one."""
    done: bool = False


class Curriculum:
    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self.names, self.stages = list(stages), list(stages.values())
        self.progress = Progress()
        self._splits: list[Split] = []
        self._digest: int | None = None

    @property
    def stage(self) -> Stage:
        return self.stages[self.progress.index]

    def age(self, runtime: Runtime) -> int:
        """The stage's steps so far, counting the one under way."""
        return runtime.step - self.progress.began

    def load(self, runtime: Runtime, usual: Strategy) -> None:
        """Every stage's rows at once, so that a mistake in the last does not wait for it."""
        stops_early = any(stage.stops_early for stage in self.stages)
        run = Split(runtime.tasks, runtime.config.task.load().held_out if stops_early else ())
        if stops_early and not (run.held_out or runtime.config.eval.tasks):
            raise RlplugError(
                "A stage stops by its evaluations, but the run has none. Hold rows out or set eval.tasks."
            )
        self._splits = [stage.load(name, run, usual) for name, stage in zip(self.names, self.stages, strict=True)]
        rows = [task.data for split in self._splits for task in (*split.train, *split.held_out)]
        digest = zlib.crc32(json.dumps(rows, default=str).encode())
        if self._digest not in (None, digest):
            raise RlplugError("The stages' rows have changed since the run began. Restore them, or use a new run_dir.")
        self._digest = digest

    def own_rows(self) -> list[Task]:
        """Those that do not come from the run's task."""
        splits = [split for stage, split in zip(self.stages, self._splits, strict=True) if stage.tasks]
        return [task for split in splits for task in (*split.train, *split.held_out)]

    def enter(self, runtime: Runtime) -> None:
        runtime.tasks = self._splits[self.progress.index].train
        self._freeze(runtime)
        if self.progress.done:
            logger.warning("The last stage has ended, so there is nothing left to train.")
            runtime.stop()
        else:
            logger.info("Stage '%s': %d rows.", self.names[self.progress.index], len(runtime.tasks))

    def before_rollout(self, runtime: Runtime) -> None:
        runtime.log("stage", self.progress.index)
        if self.stage.steps and self.age(runtime) >= self.stage.steps:
            self._finish(runtime)

    def evaluate(self, runtime: Runtime) -> None:
        """Once a step, however many sets the run evaluates, and never in `rlplug eval`, which loads no stage."""
        stage, progress = self.stage, self.progress
        if not (self._splits and stage.stops_early) or runtime.step == progress.evaluated:
            return
        held_out = self._splits[progress.index].held_out[: runtime.config.eval.limit or None]
        reward, progress.evaluated = turn_reward(runtime.rollout(held_out)), runtime.step
        runtime.log("stage_reward", reward)
        improved = progress.best is None or reward > progress.best
        progress.best, progress.stale = (reward, 0) if improved else (progress.best, progress.stale + 1)
        if progress.stale == stage.patience or (stage.stop_above is not None and reward > stage.stop_above):
            self._finish(runtime)

    def after_step(self, runtime: Runtime) -> None:
        if self.progress.done and self.progress.index + 1 < len(self.stages):
            self.progress = Progress(self.progress.index + 1, began=runtime.step)
            self.enter(runtime)
        else:
            self._freeze(runtime)

    def state_dict(self) -> dict[str, Any]:
        return {"progress": vars(replace(self.progress)), "digest": self._digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress, self._digest = Progress(**state["progress"]), state["digest"]

    def _freeze(self, runtime: Runtime) -> None:
        """For the next step."""
        policy_network(runtime).train_only_memory(self.age(runtime) < self.stage.unfreeze_after)

    def _finish(self, runtime: Runtime) -> None:
        """This step is the stage's last. The run must know that now, to evaluate and checkpoint its own last step."""
        self.progress.done = True
        if self.progress.index + 1 == len(self.stages):
            runtime.stop()
