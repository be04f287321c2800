"""`generator=memory`: samples the episodes, and runs the warm start and the stages from its hooks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rlplug import Config, Floats, Generator, Group, RlplugError, Runtime, Task, hookimpl, option
from rlplug_memory.curriculum import Stage, StageSchedule
from rlplug_memory.episodes import EncodedInteraction, EpisodeSpec, sample_episodes, trimmed_conversation
from rlplug_memory.measures import log_recall
from rlplug_memory.memory import SuppliesMemory
from rlplug_memory.model import policy_network, reactive
from rlplug_memory.rows import Strategy
from rlplug_memory.warm_start import FOLDER, WarmStart, load_reference

logger = logging.getLogger("rlplug.memory")


@dataclass(kw_only=True)
class Memory(Generator, SuppliesMemory):
    """Conversations with a model that sees one query at a time, and must answer from its memory.

    It writes a row's first query and answer into memory. For each follow-up it samples an answer, and then writes the
    query with that answer. The strategy decides which saved interaction `reward=memory_similarity` compares with:

    - `single_step` plays the first follow-up, and compares with the initial interaction.
    - `multi_step` plays any number, and compares each with the previous one.
    - `long_range` plays two or more. The first is scored in negative mode against the initial interaction, the middle
      ones against the previous one, and the last against the initial one.

    The warm start is cross-entropy on the training rows' reference answers, before step 0. Its result is saved in
    `RUN/warm_start`, and is the reference for any KL term.
    """

    run_files = (FOLDER,)  # The warm start's weights are the reference, which a fork needs too.

    group_size: int = option(1, at_least=1)
    max_new_tokens: int = option(128, at_least=1)
    strategy: Strategy = "multi_step"
    """For rows that name no strategy, in evaluation and wherever no stage names one."""
    follow_ups: int | None = option(None, at_least=1)
    """The most follow-ups of a row that are used. By default, all."""
    max_interaction_tokens: int = option(256, at_least=5)
    """For a query and its answer together. A row with a longer one is refused."""
    reset_probability: float = option(1.0, at_least=0, at_most=1)
    """The chance that a training batch starts from new memory, and not from what the last one left."""
    on_batch_change: Literal["redraw", "average"] = "redraw"
    """What becomes of the last batch's memory when the number of episodes changes."""
    warm_start: WarmStart = field(default_factory=WarmStart)
    stages: dict[str, Stage] = field(default_factory=dict)
    """The curriculum, in order. The run ends with the last stage.

    A stage may set `strategy`, `follow_ups`, `steps`, its own `tasks`, `slots`, `reset_probability` and `resets_after`.
    For its first `unfreeze_after` steps, only memory attention and cross-attention train. It ends early when
    `eval/stage_reward` exceeds `stop_above`, or after `patience` evaluations without a new best.
    """
    trains: bool = field(default=True, init=False, repr=False)
    """False in the copy that `variant` makes for evaluation."""

    def check(self, config: Config) -> None:
        reactive(config, "generator=memory")
        if self.stop:
            raise RlplugError("With generator=memory an answer ends at [EOS]. Remove generator.stop.")
        if self.max_new_tokens + 4 > self.max_interaction_tokens:  # [BOS], [Q], one token of the query, and [A].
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
        self._carried = self._model.memory()  # The memory that one training batch leaves for the next.
        self._curriculum = StageSchedule(self.stages) if self.stages else None

    def variant(self, episodes: int, temperature: float) -> Generator:
        """The copy that evaluates. It always starts from new memory, and leaves the stages alone."""
        other = super().variant(episodes, temperature)
        assert isinstance(other, Memory)
        other.trains = False
        return other

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if not tasks:
            return []
        specs = []
        for task in tasks:
            specs += [self._spec(task)] * self.group_size
        episodes = sample_episodes(specs, self._initial_memory(tasks, runtime), self.sampling, runtime.sample)
        if self.trains and self._may_carry_memory():
            contexts = [episode[-1].context for episode in episodes]
            self._carried.state = policy_network(runtime).memories(contexts)

        groups = [Group(task, []) for task in tasks]
        for index, episode in enumerate(episodes):
            groups[index // self.group_size].turns.extend(episode)
        return groups

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        if self._curriculum:
            self._curriculum.load(runtime, self.strategy)
        if runtime.step == 0:
            # Encoding every row now finds a bad one before any time is spent.
            specs = [self._spec(task) for task in runtime.tasks]
            self._warn_of_long_answers(specs)
            if self._curriculum:
                self._warn_of_long_answers([self._spec(task) for task in self._curriculum.own_rows()])
            if self.warm_start.steps:
                self.warm_start.run(specs, self._model.memory(), self.sampling, runtime)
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
        curriculum = self._curriculum.state_dict() if self._curriculum else None
        return {"kept": self._carried.state, "curriculum": curriculum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._carried.state = state["kept"]
        if self._carried.state is not None:
            self._carried.slots = self._carried.state.shape[2]  # [episodes, layers, slots, width]
        if self._curriculum:
            self._curriculum.load_state_dict(state["curriculum"])

    def _spec(self, task: Task) -> EpisodeSpec:
        row = trimmed_conversation(task, self.strategy, self.follow_ups)
        vocabulary = self._model.loaded_vocabulary
        limit = self.max_interaction_tokens
        follow_ups = [
            EncodedInteraction.of(task, item, vocabulary, limit, self.max_new_tokens) for item in row.follow_ups
        ]
        given = EncodedInteraction.of(task, row.given, vocabulary, limit)
        return EpisodeSpec(given, follow_ups, row.strategy or self.strategy)

    def _warn_of_long_answers(self, specs: Sequence[EpisodeSpec]) -> None:
        unanswerable = []
        for spec in specs:
            if any(len(follow_up.answer_ids) > self.max_new_tokens for follow_up in spec.follow_ups):
                unanswerable.append(spec.given.task.id)
        if unanswerable:
            message = "%d of %d rows have an answer too long to recall in generator.max_new_tokens=%d; the first is %s."
            logger.warning(message, len(unanswerable), len(specs), self.max_new_tokens, unanswerable[0])

    def _may_carry_memory(self) -> bool:
        """Whether any batch of the run may start from the memory that the batch before it left."""
        probabilities = [stage.reset_probability for stage in self.stages.values()]
        probabilities.append(self.reset_probability)
        return any(probability is not None and probability < 1 for probability in probabilities)

    def _initial_memory(self, tasks: Sequence[Task], runtime: Runtime) -> Floats:
        """[episodes, layers, slots, width]: newly drawn, or carried over from the last training batch."""
        episodes = len(tasks) * self.group_size
        rng = runtime.rng("memory", tasks[0].id)
        if not self.trains:
            return self._model.memory().draw(episodes, rng)
        probability = self.reset_probability
        if self._curriculum:
            self._curriculum.before_rollout(runtime)
            stage = self._curriculum.stage
            self._carried.resize(stage.slots or self._model.slots)
            if stage.reset_probability is not None and self._curriculum.steps_in_stage(runtime) > stage.resets_after:
                probability = stage.reset_probability
        if rng.random() < probability:
            self._carried.reset()
        return self._carried.batch(episodes, rng, average=self.on_batch_change == "average")
