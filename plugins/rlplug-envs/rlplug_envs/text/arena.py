"""`generator=textarena`. The games themselves are in a worker: see `arena_host.py`.

A *seat* is a player's number, from 0. One `Episode` plays a whole game. Each seat's turns in it then count as an
episode of their own, in a group that holds only that seat.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import ClassVar, Literal

import numpy as np

from rlplug import Config, Episode, Group, Request, RlplugError, Runtime, Stop, Task, Turn, option
from rlplug.toolkit import CompletionReader, EpisodeGenerator, ProcessLost, SharedWorkerLost, WorkerError, check_target
from rlplug_envs.hosting import EpisodeWorker
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.arena_host import FORFEIT, Result, ToMove
from rlplug_envs.text.chains import refuse_bootstrap, tokenizer_of
from rlplug_envs.text.prompts import with_user_text


@dataclass(kw_only=True)
class TextArena(EpisodeGenerator):
    """TextArena's offline games, for one player or in self-play.

    Each turn has a new prompt: the task's own, and then the seat's observation. A plain id shows the whole history, and
    most ids that end in `-train` show only the rules, the game's messages and the board. The move is the reply without
    its reasoning, and a reply that is cut off is an empty move. A turn's `role` is `player-0`, `player-1` and so on.

    The reward `game` falls on each seat's last turn:

    - If the game ends by its rules, it is TextArena's reward, and at least -1.
    - A seat that repeats an invalid move gets -1, and the last seat that is left wins. `game/forfeited` counts these.
    - At `max_turns` or with a full context, every seat gets -1, so that stalling never pays.
    - If the game raises on a move, that seat fails as `on_failure` says, and the others are unscored.

    A group's games share their seed. Held-out seeds give new starts only in a game of chance. `advantage=remax` is
    refused for several seats, since a task has only one greedy baseline.
    """

    gives_rewards = True  # It scores turns itself, so the tasks need no gold answers.
    locations = ("eval_opponent",)  # A run stores this path as absolute, and notices when the file changes.
    may_change: ClassVar[tuple[str, ...]] = ("timeout",)  # A resumed run may change this.

    env: str = "GuessTheNumber-v0"
    """The game's id in TextArena."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for the game."""
    players: int | None = option(None, at_least=1)
    """By default, the fewest that the game takes."""
    eval_opponent: str | None = None
    """FILE.py:NAME of a function from an observation to a move. In evaluation, it plays all seats but one."""
    max_turns: int = option(100, at_least=1)
    """Completions for each seat in a game. `max_new_tokens` bounds each."""
    grade: Literal["last", "every"] = "last"
    """Which of a seat's turns the run's rewards score."""
    timeout: float = option(60.0, above=0)
    """Seconds for one call of the game or the opponent."""
    _worker: EpisodeWorker | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def worker(self) -> EpisodeWorker:
        assert self._worker is not None, "setup starts the worker"
        return self._worker

    def check(self, config: Config) -> None:
        if find_spec("textarena") is None:
            raise RlplugError("generator=textarena needs TextArena: pip install 'plugins/rlplug-envs[textarena]'")
        refuse_bootstrap(config)
        if self.eval_opponent is not None:
            check_target(self.eval_opponent, "generator.eval_opponent")

    def setup(self, runtime: Runtime) -> None:
        self._reader = CompletionReader(tokenizer_of(runtime))
        self._worker = EpisodeWorker(
            f"game {self.env}",
            self.timeout,
            "rlplug_envs.text.arena_host:ArenaHost",
            *(self.env, self.env_kwargs, self.players, self.eval_opponent),
            threads=False,
            stateless=False,
            env={"PYTHONHASHSEED": "0"},  # Some games draw from a set of words, whose order follows their hashes.
        )
        self._seats: int = self._worker.call_now("players")
        if self._seats == 1 and self.eval_opponent is not None:
            raise RlplugError(f"{self.env} is played alone. Remove generator.eval_opponent, or set generator.players.")
        if self._seats > 1 and runtime.config.needs().greedy:
            raise RlplugError("A task's one greedy baseline cannot serve several seats. Use advantage=grpo or rloo.")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def around(self, runtime: Runtime) -> AbstractAsyncContextManager[object]:
        return self.worker.for_a_rollout()

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        """Returns a group for each task and seat, so that no baseline mixes the first player with the second."""
        if self._meets_opponent(runtime):
            tasks = [task for task in tasks for _ in range(self._seats)]
        groups = []
        for games in super().generate(tasks, runtime):
            for seat in range(self._seats):
                turns = _turns_of_seat(games.turns, seat)
                if turns:  # A game may end before a seat has moved.
                    groups.append(Group(games.task, turns))
        return groups

    async def play(self, episode: Episode, runtime: Runtime) -> None:
        state = await self.worker.call(episode, "reset", start_seed(episode.task, runtime))
        moves = 0
        while isinstance(state, ToMove):
            if self._is_opponents(state.seat, episode, runtime):
                state = await self._opponents_move(state, moves, episode)
            else:
                state = await self._models_move(state, episode, runtime)
            moves += 1
        await self.worker.call(episode, "finish")
        if state is not None:
            self._score(state, episode, runtime)

    def _meets_opponent(self, runtime: Runtime) -> bool:
        return runtime.evaluating and self.eval_opponent is not None

    def _is_opponents(self, seat: int, episode: Episode, runtime: Runtime) -> bool:
        """Against an opponent, `generate` asks for each task once for each seat, and the model takes them in order."""
        return self._meets_opponent(runtime) and seat != episode.number // self.group_size % self._seats

    async def _opponents_move(self, state: ToMove, moves: int, episode: Episode) -> ToMove | Result:
        seed = int(np.random.SeedSequence([episode.seed, moves]).generate_state(1)[0])
        action = await self.worker.call(episode, "ask_opponent", state.observation, seed)
        following: ToMove | Result = await self.worker.call(episode, "move", action)
        return following

    async def _models_move(self, state: ToMove, episode: Episode, runtime: Runtime) -> ToMove | Result | None:
        """The game after the move, or None if the sampler or the game has failed."""
        # The observation holds the seat's whole view, with other seats' words. Each turn is therefore a new root.
        prompt = with_user_text(episode.task.prompt, runtime.quote(state.observation))
        ids = runtime.encode(prompt, episode.task)
        context_length = tokenizer_of(runtime).context_length
        # An opening that does not fit is left to `episode.sample`, which ends the run.
        if episode.turns and context_length and len(ids) + self.max_new_tokens > context_length:
            runtime.count("episode/out_of_context")
            return self._cut_off()
        if len(_turns_of_seat(episode.turns, state.seat)) == self.max_turns:
            runtime.count("episode/out_of_turns")
            return self._cut_off()

        turn = await episode.sample(Request(episode.task, ids, self.sampling, role=_role(state.seat), graded=False))
        turn.episode = episode.number
        if turn.stop is Stop.FAILED:
            return None
        turn.info["prompt"] = with_user_text(episode.task.prompt, state.observation)  # For a judge.
        turn.info["move"] = self._move_in(turn)
        try:
            following: ToMove | Result = await self.worker.try_call(episode, "move", turn.info["move"])
        except SharedWorkerLost:
            raise  # The episode is played again with no others running.
        except WorkerError as error:
            if error.timed_out or isinstance(error, ProcessLost):
                raise RlplugError(f"The game {self.env} failed on task {episode.task.id}: {error}") from error
            # Many games raise on some malformed move, which must neither end a run nor pay.
            episode.failure = f"the game raised on the move {turn.info['move']!r:.80}: {error}"
            turn.rewards["game"] = FORFEIT
            return None
        return following

    def _move_in(self, turn: Turn) -> str:
        """Games take the first move that they find in a text, and may show the text to the other seats.

        So reasoning is left out, and a reply that was cut off before it could settle on a move is empty.
        """
        if turn.truncated:
            return ""
        return (self._reader.after_reasoning(turn) or "").strip()

    def _cut_off(self) -> Result:
        """Every seat loses. If this were a draw or unscored, a seat that is behind would gain by stalling."""
        return Result([FORFEIT] * self._seats, [False] * self._seats)

    def _score(self, result: Result, episode: Episode, runtime: Runtime) -> None:
        for seat in range(self._seats):
            turns = _turns_of_seat(episode.turns, seat)
            if not turns:
                continue
            turns[-1].rewards["game"] = result.rewards[seat]
            for turn in turns:
                turn.graded = self.grade == "every" or turn is turns[-1]
            runtime.log("game/forfeited", result.forfeited[seat])
            if self._seats > 1:
                runtime.log(f"game/{_role(seat)}/reward", result.rewards[seat])


def _role(seat: int) -> str:
    return f"player-{seat}"


def _turns_of_seat(turns: Sequence[Turn], seat: int) -> list[Turn]:
    return [turn for turn in turns if turn.role == _role(seat)]
