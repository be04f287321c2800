"""What evaluation says about memory: how well an episode's last question is answered, with and without its own."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rlplug import Group, Request, RlplugError, Runtime, Stop, Turn
from rlplug_memory.episodes import recalled
from rlplug_memory.reward import bleu
from rlplug_memory.vocabulary import ANSWER


def turn_reward(groups: Sequence[Group]) -> float:
    """The mean over turns, whereas the core's reward sums an episode's."""
    rewards = [turn.reward for group in groups for turn in group.turns if turn.reward is not None]
    if not rewards:
        raise RlplugError("No reward applies to any evaluated turn. Use reward=memory_similarity.")
    return float(np.mean(rewards))


def log_recall(groups: Sequence[Group], runtime: Runtime) -> None:
    by_strategy = defaultdict(list)
    for group in groups:
        by_strategy[group.turns[0].info["strategy"]].append([episode[-1] for episode in group.episodes()])
    for strategy, tasks in by_strategy.items():
        _log("", strategy, [turn for turns in tasks for turn in turns], runtime)
        if len(tasks) > 1:
            _log("_shuffled", strategy, with_shuffled_memory(tasks, runtime), runtime)
    for turn in (turn for group in groups for turn in group.turns):
        if turn.reward is not None:
            runtime.log("turn_reward", turn.reward)


def with_shuffled_memory(tasks: Sequence[Sequence[Turn]], runtime: Runtime) -> list[Turn]:
    """Answers each turn's query again, from the memory of another task's turn."""
    order = runtime.rng("shuffle").permutation(len(tasks))
    turns, donors = ([turn for index in indices for turn in tasks[index]] for indices in (order, np.roll(order, 1)))
    pairs = list(zip(turns, donors, strict=True))
    again = runtime.sample([Request(t.task, t.prompt_ids, t.sampling, context=donor.context) for t, donor in pairs])
    for turn, (original, _) in zip(again, pairs, strict=True):
        turn.info = original.info
    return [turn for turn in again if turn.stop is not Stop.FAILED]


def _log(suffix: str, strategy: str, turns: Sequence[Turn], runtime: Runtime) -> None:
    for turn in turns:
        runtime.log(f"recall{suffix}", recalled(turn))
        runtime.log(f"recall{suffix}/{strategy}", recalled(turn))
        runtime.log(f"bleu{suffix}", bleu([ANSWER, *turn.ids], [turn.info["reference"]]))
