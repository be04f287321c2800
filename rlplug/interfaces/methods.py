"""The base classes that a new method extends. Each subclass is a dataclass, and its fields are its config options.

In the order in which a step uses them:

- `TaskSource` loads the tasks.
- `Selector` chooses which tasks are rolled out, and which groups train.
- `Generator` samples a group of turns for each task.
- `Reward` scores the turns.
- `Advantage` turns their rewards into advantages.
- `Loss` gives each token a term to minimise.
- `Tracker` reports the metrics.

`types.py` defines tasks, turns (completions), episodes and groups. `component.py` explains the class attributes that
all components have.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import Component
from rlplug.interfaces.loss_terms import KLTerm, Mismatch
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.seeding import epoch_order
from rlplug.interfaces.types import (
    DEFAULT_POLICY,
    Floats,
    Group,
    LossInputs,
    LossOutput,
    PerTurn,
    Prepared,
    Sampling,
    Task,
    Turn,
)

Aggregation: TypeAlias = Literal["token_mean", "sequence_mean", "constant"]
"""How the tokens' terms become one loss: their mean, the mean of each turn's mean, or their sum divided by
`turns * max_new_tokens`."""


@dataclass(kw_only=True)
class Generator(Component, ABC):
    """Produces a group of turns for each task: by sampling completions, playing an environment or running an agent."""

    kind = "generator"
    free_text: ClassVar[tuple[str, ...]] = ("stop",)  # `${...}` in a stop string is not interpolated.
    gives_rewards: ClassVar[bool] = False
    """Whether it may put scores in `Turn.rewards` itself, as an environment does.

    If the tasks have no gold answers, the run then drops the rewards that need them, and does not refuse to start.
    """

    concurrent: ClassVar[bool] = False
    """Whether several threads may be in `generate` at once. A subclass that overrides `generate` must set this again.

    Under `trainer.max_lag`, each task then has a call of its own, so that no group waits for another's completions.
    """

    group_size: int = option(8, at_least=1)
    """Episodes for each task. TRL calls it `num_generations`."""
    max_new_tokens: int = option(256, at_least=1)
    """The limit on each completion. TRL calls it `max_completion_length`."""
    temperature: float = option(1.0, at_least=0, finite=True)
    """0 is greedy. A model's own `generation_config` is ignored, except for its end tokens."""
    top_p: float = option(1.0, above=0, at_most=1)
    """1 turns it off. Top-p and top-k bias the gradient, since log-probs are over the whole vocabulary."""
    top_k: int = option(0, at_least=0)
    """0 turns it off."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a completion. The completion's text keeps the string."""
    processors: dict[str, Processor] = field(default_factory=dict)
    """Logits processors, in the order in which they apply. They are part of the policy, in evaluation too."""

    @abstractmethod
    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        """Returns a group for each task. Each call of `runtime.sample` is one batch, so make as few as possible."""

    @property
    def sampling(self) -> Sampling:
        """The sampling options above, as a `Request` takes them."""
        processors = tuple(processor.signature for processor in self.processors.values())
        return Sampling(self.max_new_tokens, self.temperature, self.top_p, self.top_k, tuple(self.stop), processors)

    @property
    def reserved_tokens(self) -> int:
        """How many tokens of the model's context must stay free after the prompt, for what is still to be sampled."""
        return self.max_new_tokens

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """The length of a task's prompt in tokens. The run calls this before `setup`, to drop overlong tasks."""
        return len(tokenizer.encode(task.prompt, **template_options))

    def policies(self) -> list[str]:
        """The names of the policies that it samples from. Each gets its own weights, optimiser and reference."""
        return [DEFAULT_POLICY]

    def variant(self, episodes: int, temperature: float) -> Generator:
        """Returns a copy that plays `episodes` independent episodes for each task, at `temperature`.

        Evaluation and greedy baselines use that copy.
        """
        variant = copy.copy(self)
        variant.group_size = episodes
        variant.temperature = temperature
        return variant

    def with_sampling(self, options: Mapping[str, Any]) -> Generator:
        """Returns a copy with another `max_new_tokens`, `top_p` or `top_k`: those of an evaluation set.

        It is also called before `setup`, to measure prompts. Extend it to pass `options` on to a nested generator.
        """
        other = copy.copy(self)
        for name, value in options.items():
            setattr(other, name, value)
        return other


@dataclass(kw_only=True)
class Reward(Component):
    """Scores turns. Define `score` for one turn at a time, or `score_batch` for all of a rollout's turns at once.

    To say more than a score, set `Turn.correct`, `Turn.reward_failed` or `Turn.at_fault`.
    """

    kind = "reward"
    judges_form: ClassVar[bool] = False
    """Whether it grades a completion's format or length, and not its correctness. pass@k ignores such a reward."""

    weight: float = option(1.0, finite=True)
    """The factor on this reward in a turn's total."""
    verifiers: dict[str, Reward] = field(default_factory=dict)
    """Rewards that must pass first. If any gives a turn less than 1, this reward gives it `verifier_penalty`."""
    verifier_penalty: float = option(0.0, finite=True)
    """What a turn gets from this reward when one of `verifiers` rejects it."""

    @property
    def label(self) -> str:
        """The reward's name in `Turn.rewards` and in metrics: `exact` for the config key `reward.exact`."""
        return self.config_key.rpartition(".")[2]

    @property
    def needs_main_thread(self) -> bool:
        """Whether it may use signals, as math-verify does. An asynchronous run then rewards on the trainer's thread."""
        return False

    def score(self, turn: Turn) -> float | Floats | None:
        """Returns a number, an array with a number for each token, or None if this reward does not apply."""
        raise NotImplementedError(f"{type(self).__name__} must define score or score_batch.")

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[float | Floats | None]:
        """Returns a score for each turn, in order."""
        scores = []
        for turn in turns:
            try:
                scores.append(self.score(turn))
            except Exception as error:
                error.add_note(f"The task was {turn.task.id}.")
                raise
        return scores

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Raises `RlplugError` if it could not grade these tasks. It gets each set that it scores, before `setup`."""

    def extracted_answer(self, turn: Turn) -> str | None:
        """The final answer that the reward reads in a completion. A run shows it beside its first sample."""
        return None


@dataclass(kw_only=True)
class Advantage(Component):
    """Turns rewards into advantages. Define `compare` for one group's returns, or `estimate` to see all the turns."""

    kind = "advantage"

    @property
    def uses_rewards(self) -> bool:
        """False if advantages do not depend on rewards, as in distillation.

        Rewards are then only logged. If the tasks have no gold answers, the run drops the rewards that need them.
        """
        return True

    def compare(self, returns: Floats) -> Floats:
        """Maps the returns of one group's scored episodes to their advantages. Both have the shape [episodes]."""
        raise NotImplementedError(f"{type(self).__name__} must define compare or estimate.")

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> PerTurn:
        """Returns an advantage for every turn of the step: one number, or one for each token.

        By default this calls `compare` for each group. Unscored episodes are left out of that, and get 0.
        """
        advantages: dict[Turn, float] = {}
        for group in groups:
            returns = group.returns()
            is_scored = ~np.isnan(returns)
            episode_advantages = np.zeros(len(returns))
            if is_scored.any():
                episode_advantages[is_scored] = self.compare(returns[is_scored])
            advantages |= group.credit(episode_advantages)
        return advantages


@dataclass(kw_only=True)
class Loss(Component, ABC):
    """Gives each token a term to minimise. Define `compute`. Every loss has the options below."""

    kind = "loss"
    vanishes: ClassVar[bool] = False
    """Whether a turn with zero advantages has zero loss and gradient. Such turns then skip the forward pass."""
    whole_groups: ClassVar[bool] = False
    """Whether `compute` relates a group's turns to each other, as DPO does.

    No group is then split across micro-batches, so the largest group must fit in memory.
    """

    aggregation: Aggregation = "token_mean"
    """How the tokens' terms are averaged: `token_mean` over all tokens of the update, `sequence_mean` within each turn
    and then over turns, and `constant` by dividing their sum by turns * `max_new_tokens`.
    """
    mask_truncated: bool = False
    """Leaves truncated turns out of the loss and its denominator. Their rewards still count in baselines."""
    entropy_coef: float = option(0.0, finite=True)
    """The coefficient of an entropy bonus."""
    kl: KLTerm = field(default_factory=KLTerm)
    """A penalty on the KL divergence from the reference model."""
    mismatch: Mismatch = field(default_factory=Mismatch)
    """An importance weight for the difference between the sampler's log-probs and the trainer's."""

    @property
    def corrects_mismatch(self) -> bool:
        """Whether it allows for a sampler that differs from the trainer. Override it if `compute` does that itself.

        Otherwise asynchronous training is refused, and a gap above `trainer.max_logprob_gap` stops the run.
        """
        return self.mismatch.mode != "none"

    @abstractmethod
    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        """Returns the terms of one micro-batch. Use only operators and `xp`, so that it runs on every back end.

        It must be a pure function, and a turn's terms may depend only on that turn (or on its group, under
        `whole_groups`). Otherwise the gradient would change with the size of the micro-batches.
        """

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        """Called before each update with its whole mini-batch. Compute here whatever depends on several turns."""
        return Prepared()

    def after_update(self, metrics: Mapping[str, float]) -> None:
        """Called after each update with its metrics. Adapt a coefficient here, for example."""


@dataclass(kw_only=True)
class Selector(Component):
    """Decides which groups a step trains on, and how much each turn counts."""

    kind = "selector"

    def select(self, runtime: Runtime) -> list[Group]:
        """Returns this step's rewarded groups. They come from `runtime.rollout`, in this step or an earlier one."""
        return runtime.rollout(runtime.draw())

    def weigh(self, groups: Sequence[Group], runtime: Runtime) -> Mapping[Turn, float]:
        """Returns factors on the turns' losses, once advantages are known. The default is 1, and 0 drops a turn."""
        return {}


@dataclass(frozen=True)
class Split:
    """What `TaskSource.load` returns: the training tasks and the held-out ones."""

    train: Sequence[Task]
    held_out: Sequence[Task] = ()
    notes: Sequence[str] = ()
    """Lines that say how the data was read, such as which columns were used. A run shows them when it starts."""
    shuffled: bool = False
    """Whether `held_out` is already in random order. `eval.limit` then takes its first tasks."""
    by_source: bool = False
    """Whether the held-out tasks form one evaluation set for each `Task.source`."""


@dataclass(kw_only=True)
class TaskSource(Component, ABC):
    """A data set. Define `load`."""

    kind = "task"
    inherits: ClassVar[tuple[str, ...]] = ("system", "template", "chat")
    """The options that it copies from the training source when it is one of `eval.tasks`, unless they are set."""

    seed: int = option(0, at_least=0)
    """Seeds the held-out split. Together with the run's `seed`, it also shuffles the training tasks."""
    shuffle: bool = True
    """Whether each epoch draws the tasks in a new random order."""
    max_prompt_tokens: int | None = option(None, at_least=1)
    """Longer rows are dropped and counted. By default, the limit is whatever leaves room for the completion."""
    chat_template_kwargs: dict[str, object] = field(default_factory=dict)
    """Passed to the chat template, such as `enable_thinking`."""
    reward: dict[str, Reward] = field(default_factory=dict)
    """The rewards for this source's tasks. By default, the run's rewards."""

    @abstractmethod
    def load(self) -> Split:
        """Returns the tasks. Their ids must be distinct, and every call must give the same tasks."""

    def load_for_evaluation(self) -> Sequence[Task]:
        """Returns the tasks to evaluate on when this source is one of `eval.tasks`."""
        return self.load().held_out

    def held_out_sets(self) -> list[str]:
        """The names of its evaluation sets, if `load` sets `Split.by_source`."""
        return []

    def holds_out_test_split(self) -> bool:
        """Whether its held-out tasks are a data set's test split, which by default chooses no best checkpoint."""
        return False

    def origin_of(self, task: Task) -> TaskSource:
        """The source that a task is from: this one, or for a mixture one of its parts."""
        return self

    def rewards_of(self, task: Task) -> Mapping[str, Reward]:
        """The rewards that the task's origin or this source sets. Empty if the run's rewards apply."""
        return self.origin_of(task).reward or self.reward

    def draw_at(self, tasks: Sequence[Task], positions: range) -> list[Task]:
        """Returns the tasks at these positions of the run's endless stream of epochs, counted from 0.

        The result must depend on nothing else, so that a resumed run draws the same tasks.
        """
        drawn = []
        for position in positions:
            epoch, index = divmod(position, len(tasks))
            if self.shuffle:
                index = int(epoch_order(self.seed, epoch, len(tasks))[index])
            drawn.append(tasks[index])
        return drawn


@dataclass(kw_only=True)
class Tracker(Component):
    """Reports a run to a service such as W&B. Define the event hooks, such as `rlplug_step_end`, as methods."""

    kind = "tracker"
