"""The base of generators whose episodes wait for tools, environments or agents.

A *rollout* is one call of `generate`, which plays `group_size` episodes for each of its tasks. Episodes may run their
tools in one *shared worker* process (`async_worker.py`), so a crash there interrupts all of them.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rlplug.interfaces.bounds import option
from rlplug.interfaces.episodes import Episode, EpisodeLimits
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Generator
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.secrets import mask_message
from rlplug.interfaces.types import Group, Task
from rlplug.toolkit.async_worker import SharedWorkerLost
from rlplug.toolkit.retries import Unavailable

logger = logging.getLogger(__name__)
MOST_TASKS_WITHOUT_A_TURN = 32
"""A run that has been working ends if more than this many tasks in a row fail before their first turn."""


@dataclass(kw_only=True)
class EpisodeGenerator(Generator):
    """A generator of multi-turn episodes: define `play`. Each is a coroutine, so a slow one holds up no other."""

    # A resumed run may change these options.
    may_change: ClassVar[tuple[str, ...]] = ("concurrency", "episode_timeout", "batch_wait")

    concurrency: int = option(256, at_least=1)
    """Episodes under way at a time."""
    episode_timeout: float = option(600.0, above=0)
    """Seconds for an episode, not counting the time in which it waits for the model."""
    batch_wait: float = option(0.5, at_least=0)
    """The seconds for which a batch waits for episodes that are still busy.

    Which turns share a batch can change the rounding, and so now and then a token. With `inf`, a deterministic
    environment always resumes exactly.
    """
    on_failure: Literal["lowest", "unscored"] = "lowest"
    """If an episode fails or runs out of time, whether it ranks last in its group or gets no score."""
    _tasks_without_a_turn: int | None = field(default=None, init=False, repr=False, compare=False)
    """The tasks that have failed since a rollout last had a turn. None before the first rollout."""

    @abstractmethod
    async def play(self, episode: Episode, runtime: Runtime) -> None:
        """Awaits `episode.sample` for each turn. Set `episode.failure` to fail it alone; raising ends the run.

        After `Unavailable`, which says that a service is down, the episode is first played once more.
        """

    def around(self, runtime: Runtime) -> AbstractAsyncContextManager[object]:
        """A context manager that stays open while a rollout's episodes play, to hold a server or a client."""
        return nullcontext()

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        episodes = runtime.episodes([task for task in tasks for _ in range(self.group_size)])
        lost, interrupted = self._play_all(episodes, self.concurrency, runtime, is_replay=False)
        if interrupted:
            logger.warning("A service was down. %d episodes are played again.", len(interrupted))
            lost += self._replay(interrupted, episodes, self.concurrency, runtime)
        if lost:
            # They are played again singly, so that only the episode which crashes or blocks the worker fails.
            logger.warning(
                "A worker process ended or got stuck. Its %d episodes are played again one at a time.", len(lost)
            )
            self._replay(lost, episodes, 1, runtime)
        self._stop_if_no_episode_reaches_the_model(episodes, runtime)
        for episode in episodes:
            runtime.log("episode/turns", len(episode.turns))
        self._record_failures(episodes, runtime)
        groups = []
        for start in range(0, len(episodes), self.group_size):
            members = episodes[start : start + self.group_size]
            turns = [turn for episode in members for turn in episode.turns]
            if runtime.evaluating and not turns and members[0].failure:
                raise RlplugError(
                    f"Evaluation would leave out task {members[0].task.id}, which never got as far as the model: "
                    f"{members[0].failure}. Mend that, or remove the task from the data."
                )
            groups.append(Group(members[0].task, turns))
        return groups

    def _replay(self, numbers: list[int], episodes: list[Episode], concurrency: int, runtime: Runtime) -> list[int]:
        """Replaces some of `episodes` by new attempts. Returns the numbers of those whose worker was lost."""
        for number in numbers:
            episodes[number] = episodes[number].again()
        lost, _ = self._play_all([episodes[number] for number in sorted(numbers)], concurrency, runtime, is_replay=True)
        return lost

    def _play_all(
        self, episodes: list[Episode], concurrency: int, runtime: Runtime, is_replay: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the numbers of the episodes whose shared worker was lost, and of those that met an outage."""
        lost = []
        interrupted = []

        async def play(episode: Episode) -> None:
            try:
                await self.play(episode, runtime)
            except SharedWorkerLost as error:
                episode.failure = str(error)
                lost.append(episode.number)
            except Unavailable as error:
                if is_replay:
                    raise RlplugError(
                        f"A service is down, on task {episode.task.id}: {error}. Then continue with resume=true."
                    ) from error
                interrupted.append(episode.number)

        timeout = None if math.isinf(self.episode_timeout) else self.episode_timeout
        open_while_playing = self.around(runtime)
        runtime.play(episodes, play, EpisodeLimits(concurrency, timeout, self.batch_wait), open_while_playing)
        return lost, interrupted

    def _stop_if_no_episode_reaches_the_model(self, episodes: Sequence[Episode], runtime: Runtime) -> None:
        """Raises if every episode failed before its first turn.

        A rollout may consist of a single faulty task. So a run that has been working goes on until more than
        `MOST_TASKS_WITHOUT_A_TURN` tasks in a row have failed in this way.
        """
        if any(episode.turns for episode in episodes):
            self._tasks_without_a_turn = 0
            return
        failed = [episode for episode in episodes if episode.failure]
        if not failed:
            return
        has_worked = self._tasks_without_a_turn is not None or runtime.step > 1
        self._tasks_without_a_turn = (self._tasks_without_a_turn or 0) + len(episodes) // self.group_size
        if not has_worked or self._tasks_without_a_turn > MOST_TASKS_WITHOUT_A_TURN:
            first = failed[0]
            raise RlplugError(f"No episode got as far as the model. On task {first.task.id}: {first.failure}")

    def _record_failures(self, episodes: Sequence[Episode], runtime: Runtime) -> None:
        failed = [episode for episode in episodes if episode.failure]
        for episode in failed:
            runtime.count("episode/failed")
            if not episode.turns:
                continue
            for turn in episode.turns:
                turn.graded = False  # The rewards skip the turn.
            last = episode.turns[-1]
            last.info["failure"] = mask_message(str(episode.failure))
            if self.on_failure == "lowest":
                last.at_fault = True  # The episode ranks last in its group.
            else:
                last.reward_failed = True  # The episode is left unscored.
        if failed:
            first = failed[0]
            logger.warning(
                "%d of %d episodes failed. On task %s: %s", len(failed), len(episodes), first.task.id, first.failure
            )
