import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from rlplug import Config, Floats, Generator, Group, RlplugError, Runtime, Task, Turn, hookimpl, option
from rlplug_memory.curriculum import Curriculum, Stage
from rlplug_memory.episodes import Exchange, Script, as_played, play
from rlplug_memory.measures import log_recall
from rlplug_memory.model import policy_network, reactive
from rlplug_memory.rows import Strategy
from rlplug_memory.warm_start import WarmStart, load_reference

logger = logging.getLogger("rlplug.memory")


@dataclass(kw_only=True)
class Memory(Generator):
    """Conversations with a model that sees one query at a time, and must answer from its memory."""

    supplies_memory: ClassVar[bool] = True

    group_size: int = option(1, at_least=1)
    max_new_tokens: int = option(128, at_least=1)
    strategy: Strategy = "multi_step"
    """For rows that name none, in evaluation and wherever no stage decides."""
    follow_ups: int | None = option(None, at_least=1)
    """At most so many of a row's; by default, all."""
    max_interaction_tokens: int = option(256, at_least=5)
    reset_probability: float = option(1.0, at_least=0, at_most=1)
    """Otherwise a training batch starts from the memory that the last one left. Evaluation always resets."""
    on_batch_change: Literal["redraw", "average"] = "redraw"
    """What becomes of kept memory when the number of episodes changes."""
    warm_start: WarmStart = field(default_factory=WarmStart)
    stages: dict[str, Stage] = field(default_factory=dict)
    """In order. The run ends with the last."""
    trains: bool = field(default=True, init=False, repr=False)

    def check(self, config: Config) -> None:
        reactive(config, "generator=memory")
        if self.stop:
            raise RlplugError("With generator=memory an answer ends at [EOS]. Remove generator.stop.")
        if self.max_new_tokens + 4 > self.max_interaction_tokens:
            raise RlplugError(
                "No query fits: lower generator.max_new_tokens or raise generator.max_interaction_tokens."
            )
        for number, (name, stage) in enumerate(self.stages.items(), 1):
            key = f"generator.stages.{name}"
            if self.follow_ups and (stage.follow_ups or 0) > self.follow_ups:
                raise RlplugError(f"{key}.follow_ups exceeds generator.follow_ups, which bounds every episode.")
            if stage.stops_early and not config.trainer.eval_every:
                raise RlplugError(f"{key} stops by its evaluations. Set trainer.eval_every above 0.")
            if number < len(self.stages) and not (stage.steps or stage.stops_early):
                raise RlplugError(f"The stage '{name}' never ends, so the next never begins. Set {key}.steps.")

    def setup(self, runtime: Runtime) -> None:
        self._model = reactive(runtime.config, "generator=memory")
        self._kept = self._model.memory()
        self._curriculum = Curriculum(self.stages) if self.stages else None

    def variant(self, episodes: int, temperature: float) -> Generator:
        other = super().variant(episodes, temperature)
        assert isinstance(other, Memory)
        other.trains = False
        return other

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if not tasks:
            return []
        scripts = [script for script in map(self.script, tasks) for _ in range(self.group_size)]
        chains = play(scripts, self._initial_memory(tasks, runtime), self.sampling, runtime.sample)
        if self.trains:
            self._keep([chain[-1] for chain in chains], runtime)
        episodes = iter(chains)
        return [Group(task, [turn for _ in range(self.group_size) for turn in next(episodes)]) for task in tasks]

    def script(self, task: Task) -> Script:
        row = as_played(task, self.strategy, self.follow_ups)
        text, limit = self._model.text, self.max_interaction_tokens
        follow_ups = [Exchange.of(task, item, text, limit, self.max_new_tokens) for item in row.follow_ups]
        return Script(Exchange.of(task, row.given, text, limit), follow_ups, row.strategy or self.strategy)

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        tasks = runtime.tasks
        if self._curriculum:
            self._curriculum.load(runtime, self.strategy)
        if runtime.step == 0:
            scripts = self._checked(tasks)
            self._checked(self._curriculum.own_rows() if self._curriculum else [])
            if self.warm_start.steps:
                self.warm_start.run(scripts, self._model.memory(), self.sampling, runtime)
        if self.warm_start.steps:
            load_reference(runtime)
        if self._curriculum:
            self._curriculum.enter(runtime)

    @hookimpl
    def rlplug_evaluation(self, runtime: Runtime, groups: Sequence[Group]) -> None:
        log_recall(groups, runtime)
        if self._curriculum:
            self._curriculum.evaluate(runtime)

    @hookimpl
    def rlplug_step_end(self, runtime: Runtime) -> None:
        if self._curriculum:
            self._curriculum.after_step(runtime)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept.state, "curriculum": self._curriculum.state_dict() if self._curriculum else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept.state = state["kept"]
        if self._kept.state is not None:
            self._kept.slots = self._kept.state.shape[2]
        if self._curriculum:
            self._curriculum.load_state_dict(state["curriculum"])

    def _checked(self, tasks: Sequence[Task]) -> list[Script]:
        """Reading every row now finds a bad one before any time is spent."""
        scripts = [self.script(task) for task in tasks]
        if cut := [s.given.task.id for s in scripts if any(part.shortened for part in (s.given, *s.follow_ups))]:
            message = "%d of %d rows were cut to generator.max_interaction_tokens=%d; the first is %s."
            logger.warning(message, len(cut), len(scripts), self.max_interaction_tokens, cut[0])
        long = [s.given.task.id for s in scripts if any(len(x.answer_ids) > self.max_new_tokens for x in s.follow_ups)]
        if long:
            message = "%d of %d rows have an answer too long to recall in generator.max_new_tokens=%d; the first is %s."
            logger.warning(message, len(long), len(scripts), self.max_new_tokens, long[0])
        return scripts

    def _initial_memory(self, tasks: Sequence[Task], runtime: Runtime) -> Floats:
        episodes, rng = len(tasks) * self.group_size, runtime.rng("memory", tasks[0].id)
        if not self.trains:
            return self._model.memory().draw(episodes, rng)
        probability = self.reset_probability
        if self._curriculum:
            self._curriculum.before_rollout(runtime)
            stage = self._curriculum.stage
            self._kept.resize(stage.slots or self._model.slots)
            if stage.reset_probability is not None and self._curriculum.age(runtime) > stage.resets_after:
                probability = stage.reset_probability
        if rng.random() < probability:
            self._kept.reset()
        return self._kept.batch(episodes, rng, average=self.on_batch_change == "average")

    def _keep(self, last_turns: Sequence[Turn], runtime: Runtime) -> None:
        """The memory that the last answers were read from, without its gradients, if a later batch may want it."""
        chances = self.reset_probability, *(stage.reset_probability for stage in self.stages.values())
        if any(chance is not None and chance < 1 for chance in chances):
            self._kept.state = policy_network(runtime).memories([turn.context for turn in last_turns])
