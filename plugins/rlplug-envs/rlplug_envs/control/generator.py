"""`generator=gymnasium`: steps many copies of an environment in a subprocess, and samples their actions in batches.

That subprocess is the *worker*. Its *host* is the object there that holds the copies (`host.py`).
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rlplug import Config, Generator, Group, Model, Request, RlplugError, Runtime, Sampling, Stop, Task, Turn, option
from rlplug.toolkit import check_target
from rlplug_envs.control.types import Spaces, Trajectory
from rlplug_envs.hosting import ControlWorker
from rlplug_envs.seeds import start_seed


@dataclass
class ControlEpisode:
    """An episode under way. Each step is sampled as a turn of one token, and `turn` joins them into one turn.

    The action is in the step's `context["actions"]`. The token only counts the step: see `Actor.sample` in
    `networks.py`.
    """

    task: Task
    seed: int
    observations: list[NDArray[Any]] = field(default_factory=list)
    """One more than `steps`: the reset's observation, and then one after each action."""
    steps: list[Turn] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False

    def request(self, sampling: Sampling) -> Request:
        """The request for the next action."""
        # There is no prompt. The model reads the latest observation, as [1, size].
        return Request(self.task, [], sampling, context={"observations": self.observations[-1][None]})

    def turn(self) -> Turn:
        first = self.steps[0]
        actions = np.concatenate([step.context["actions"] for step in self.steps])
        context = Trajectory(observations=np.stack(self.observations), actions=actions)
        ending = "terminated" if self.terminated else "truncated"
        turn = Request(self.task, [], first.sampling, context=context, seed=first.seed).reply(
            [step.ids[0] for step in self.steps],
            np.concatenate([step.sampler_logprobs for step in self.steps]),
            f"{ending} after {len(self.steps)} steps",
            Stop.END if self.terminated else Stop.LENGTH,
        )
        turn.version = first.version
        turn.rewards["environment"] = np.array(self.rewards)
        return turn


@dataclass(kw_only=True)
class Gymnasium(Generator):
    """Whole episodes of a Gymnasium environment. Each is one turn, with a token and a reward for each step.

    Observations are flattened by `FlattenObservation`, and are not normalised. Discrete and MultiDiscrete actions are
    independent choices. A Box action is a diagonal Gaussian on a scale where a bounded range runs from -1 to 1. The
    environment gets it scaled and clipped, while the log-prob is that of the number as it was drawn. The temperature T
    raises the distribution to the power 1/T, and 0 takes its mode.

    Each episode begins with `reset(seed=...)`, with the task's `seed` column or else a seed drawn for the task and the
    step. Runs resume exactly if the environment keeps nothing across resets, which rules out wrappers with running
    statistics. Autoreset is off, so no recorded step is one whose action was ignored.

    A truncated episode stops with `Stop.LENGTH`, and `gae` bootstraps from the value of its final observation. The
    generator turns `advantage.bootstrap` on for this, but a nested `gae` needs it set by hand.

    A turn's `context` holds `observations` and `actions`. Rollout files leave it out, so `generator=replay` cannot use
    them.
    """

    # A default for the advantage: a time limit is no part of the task, so the return of a truncated episode is
    # bootstrapped from the critic's value of its last observation.
    suggests = {"advantage": {"bootstrap": True}}

    may_change = ("timeout", "vector")  # A resumed run may change these.

    env: str = "CartPole-v1"
    """A registered id, or FILE.py:NAME of a class or function that makes one."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for the environment."""
    vector: Literal["sync", "async"] = "sync"
    """Whether the copies of the environment share one process (sync), or each has a process (async)."""
    num_envs: int = option(16, at_least=1)
    """Episodes under way at a time."""
    timeout: float = option(60.0, above=0)
    """Seconds for one step or reset of all copies."""
    group_size: int = option(1, at_least=1)
    max_new_tokens: int = option(1000, at_least=1)
    """Steps after which an episode is truncated, if the environment's own limit has not come first."""
    _envs: ControlWorker | None = field(default=None, init=False, repr=False)

    def check(self, config: Config) -> None:
        reads_text = type(config.model).tokenizer is not Model.tokenizer  # Only text models override this method.
        if reads_text:
            raise RlplugError(
                "generator=gymnasium needs a model that reads observations, such as model=mlp. "
                "Start from experiment=cartpole, and set generator.env."
            )
        if self.top_p < 1 or self.top_k or self.stop:
            raise RlplugError("generator.top_p, top_k and stop apply only to text. Remove them.")
        if self.env.endswith(".py") or ".py:" in self.env:
            check_target(self.env, "generator.env")

    def spaces(self) -> Spaces:
        spaces: Spaces = self._worker().call("spaces")
        return spaces

    def setup(self, runtime: Runtime) -> None:
        # Evaluation uses a shallow copy of this generator. Starting the worker now makes the two share it.
        self._worker()

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        groups = []
        waiting: deque[ControlEpisode] = deque()
        for task in tasks:
            episodes = [ControlEpisode(task, start_seed(task, runtime)) for _ in range(self.group_size)]
            groups.append(episodes)
            waiting.extend(episodes)
        running = self._begin(range(self.num_envs), waiting)
        while running:
            ended = self._step(running, runtime)
            if ended:
                for copy in ended:
                    del running[copy]
                running |= self._begin(ended, waiting)
        return [Group(task, [episode.turn() for episode in group]) for task, group in zip(tasks, groups, strict=True)]

    def _begin(self, free: Sequence[int], waiting: deque[ControlEpisode]) -> dict[int, ControlEpisode]:
        """Gives each free copy of the environment a waiting episode, or lets it idle. Returns those begun, by copy."""
        begun = {}
        seeds: dict[int, int | None] = dict.fromkeys(free)
        for copy in free:
            if waiting:
                begun[copy] = waiting.popleft()
                seeds[copy] = begun[copy].seed
        observations = self._worker().call("reset", seeds)
        for copy, episode in begun.items():
            episode.observations.append(observations[copy])
        return begun

    def _step(self, running: dict[int, ControlEpisode], runtime: Runtime) -> list[int]:
        """One action in each running copy. Returns the copies whose episodes have ended."""
        sampling = self.sampling
        steps = runtime.sample([episode.request(sampling) for episode in running.values()])
        actions = np.concatenate([step.context["actions"] for step in steps])
        observations, rewards, terminated, truncated = self._worker().call("step", list(running), actions)
        ended = []
        for (copy, episode), step in zip(running.items(), steps, strict=True):
            episode.steps.append(step)
            episode.observations.append(observations[copy])
            episode.rewards.append(rewards[copy])
            episode.terminated = bool(terminated[copy])
            # The limit is kept here and not in the worker, which evaluation shares under a limit of its own.
            if terminated[copy] or truncated[copy] or len(episode.steps) == self.max_new_tokens:
                ended.append(copy)
        return ended

    def _worker(self) -> ControlWorker:
        """Starts on first use, since the model asks for the spaces before `setup`."""
        if self._envs is None:
            host = "rlplug_envs.control.host:ControlHost"
            arguments = (self.env, self.env_kwargs, self.num_envs, self.vector)
            self._envs = ControlWorker(f"environment {self.env}", self.timeout, host, *arguments)
        return self._envs
