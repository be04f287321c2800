"""What components can ask of a run in progress. `training/runtime.py` implements it.

`types.py` defines tasks, turns (completions), episodes and groups.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from rlplug.interfaces.episodes import Episode, EpisodeLimits
from rlplug.interfaces.frozen import FrozenModel
from rlplug.interfaces.frozen_copy import FrozenCopy
from rlplug.interfaces.learners import Critic, Policy
from rlplug.interfaces.networks import AdamW, Tokenizer
from rlplug.interfaces.queries import Query
from rlplug.interfaces.types import Floats, Group, Prompt, Request, Task, Turn

Choose: TypeAlias = Callable[[int], Sequence[Task]]
"""Chooses so many tasks, for `Runtime.draw`."""


@runtime_checkable
class Runtime(Protocol):
    """A component's handle on the run: it samples, computes log-probs and logs metrics through this."""

    config: Any
    """The run's `Config`. It is typed `Any` to avoid a circular import."""
    run_dir: Path
    tokenizer: Tokenizer | None
    """None for a model that reads no text, as in a control task such as CartPole."""
    tasks: Sequence[Task]
    """The training tasks. A plugin may replace them, and must then do so again when a run resumes."""

    @property
    def step(self) -> int:
        """The step under way, counted from 1."""

    @property
    def evaluating(self) -> bool:
        """Whether held-out tasks are being sampled."""

    def rng(self, *key: int | str) -> np.random.Generator:
        """A random number generator that depends only on the run's seed, the step and `key`.

        Under `trainer.max_lag`, each call of a generator or a reward has its own.
        """

    def log(self, name: str, value: float) -> None:
        """Logs a metric of this step. Several values under one name are averaged."""

    def count(self, name: str, amount: float = 1) -> None:
        """Logs a count for this step. Several amounts under one name are summed."""

    def stop(self) -> None:
        """Finishes the run after this step."""

    def encode(self, prompt: Prompt, task: Task | None = None) -> list[int]:
        """Tokenises a whole prompt. Messages go through the chat template, with `task.chat_template_kwargs`.

        Give the `task` that the prompt is for, so that it has that task's tools and variables.
        """

    def quote(self, text: str) -> str:
        """Escapes a model's output for use in a prompt, so that `encode` makes no special token from its text."""

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text of `ids`, with special tokens only if `special`."""

    def draw(self, count: int | None = None, choose: Choose | None = None) -> list[Task]:
        """Returns the next `count` training tasks, by default `trainer.prompts_per_step`. Epochs follow each other.

        With `choose`, the tasks come from `choose(count)` instead. An asynchronous run takes tasks some steps early,
        and returns those whose groups have finished.
        """

    def rollout(self, tasks: Sequence[Task]) -> list[Group]:
        """Generates and rewards a group for each task. A group with a failed turn is dropped and counted."""

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        """Samples a completion for each request, and returns the turns in the same order."""

    def episodes(self, tasks: Sequence[Task]) -> list[Episode]:
        """Makes an `Episode` with its own seed for each entry of `tasks`. Repeat a task to play it several times."""

    def play(
        self,
        episodes: Sequence[Episode],
        play: Callable[[Episode], Awaitable[None]],
        limits: EpisodeLimits = EpisodeLimits(),
        around: AbstractAsyncContextManager[object] | None = None,
    ) -> None:
        """Runs the coroutine `play` for all episodes concurrently, and batches the completions that they await.

        `around` is entered once, in the same event loop, before the first episode. It can start a server, for example.
        """

    def rewards_of(self, task: Task) -> Mapping[str, Any]:
        """The `Reward` components that score a task, by label. They may differ between training and evaluation."""

    def score(
        self, turns: Sequence[Turn], reference: bool = False, queries: Mapping[Turn, Query] | None = None
    ) -> dict[str, dict[Turn, Floats]]:
        """Runs a forward pass without gradients, with each turn's current policy or with its `reference` model.

        Returns the arrays "logprobs" and "entropy", and any that `queries` ask for, as `result[name][turn]`.
        """

    def teacher(self, name: str = "teacher") -> FrozenModel:
        """The config's `teacher`, or one of its `teachers`. The first call loads it, so call this in `setup`."""

    def policy(self, name: str) -> Policy:
        """The policy with this name, from `Generator.policies`. Most runs have only "default"."""

    def frozen_copy(self, name: str, rate: float = 0.0, policy: str | None = None, saved: bool = True) -> FrozenCopy:
        """Copies a policy, by default the first. Call this in `setup`, so that a checkpoint can restore the copy.

        After each of the policy's optimiser steps, the copy moves `rate` of the way to it. `name` is as for `critic`.
        Without `saved`, checkpoints leave it out, and it may be made at any time.
        """

    def critic(self, name: str, settings: AdamW) -> Critic:
        """Builds a new critic from the run's model. Call this in `setup`, so that a checkpoint can restore it.

        `name` is its folder in a checkpoint. A name that is already taken gets a number as a suffix.
        """
