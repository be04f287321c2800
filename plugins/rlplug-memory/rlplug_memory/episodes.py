"""From a row to a chain of turns: write the given interaction, then answer each follow-up and write that too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from rlplug import Floats, Request, RlplugError, Sampling, Stop, Task, Turn
from rlplug_memory.memory import Context
from rlplug_memory.rows import COLUMNS, Conversation, Interaction, Strategy
from rlplug_memory.vocabulary import ANSWER, EOS, Vocabulary

Mode: TypeAlias = Literal["standard", "negative", "long_range"]


@dataclass(frozen=True)
class Exchange:
    """An interaction's tokens."""

    task: Task
    """With this query as its prompt and this answer as its answer, for any reward to read."""
    prompt_ids: list[int]
    answer_ids: list[int]
    shortened: bool

    @classmethod
    def of(cls, task: Task, interaction: Interaction, text: Vocabulary, limit: int, room: int = 0) -> "Exchange":
        """Within `limit` tokens: texts lose their ends, and the marks stay.

        The query leaves `room` for a sampled answer, or else up to half for the row's own.
        """
        prompt, answer = text.encode(interaction.query), text.ids(interaction.answer)
        room = room or min(len(answer) + 1, limit // 2)
        prompt_ids = [*prompt[:-1][: limit - room - 1], ANSWER]
        answer_ids = [*answer[: limit - len(prompt_ids) - 1], EOS]
        columns = {name: value for name, value in task.data.items() if name not in COLUMNS}
        own = Task(task.id, interaction.query, interaction.answer, columns)
        return cls(own, prompt_ids, answer_ids, len(prompt) + len(answer) + 1 > len(prompt_ids) + len(answer_ids))


@dataclass(frozen=True)
class Script:
    """A conversation as one strategy plays it."""

    given: Exchange
    follow_ups: list[Exchange]
    strategy: Strategy

    def judge(self, depth: int) -> tuple[Mode, int]:
        """A follow-up's reward mode, and which of the interactions written so far its answer is compared with."""
        if self.strategy == "long_range" and depth == 0:
            return "negative", 0
        if self.strategy == "long_range" and depth == len(self.follow_ups) - 1:
            return "long_range", 0
        return "standard", depth


def as_played(task: Task, strategy: Strategy, follow_ups: int | None) -> Conversation:
    """The row with the follow-ups that are played. Its own strategy, if it has one, comes first."""
    row = Conversation.of(task)
    strategy = row.strategy or strategy
    kept = row.follow_ups[: 1 if strategy == "single_step" else follow_ups]
    if strategy == "long_range" and len(kept) < 2:
        raise RlplugError(
            f"Task {task.id} has one follow-up to play, but long_range needs two. "
            "Give longer rows, raise follow_ups, change the strategy, or drop its stage with '~generator.stages.NAME'."
        )
    return replace(row, follow_ups=kept, strategy=strategy)


def play(
    scripts: Sequence[Script], initial: Floats, sampling: Sampling, answer: Callable[[list[Request]], list[Turn]]
) -> list[list[Turn]]:
    """A chain for each script, from its row of `initial`. All turns of one depth are answered together."""
    chains: list[list[Turn]] = [[] for _ in scripts]
    rows, depth = list(range(len(scripts))), 0
    while rows:
        requests = [_request(scripts[row], initial[row], chains[row], sampling) for row in rows]
        for row, turn in zip(rows, answer(requests), strict=True):
            mode, saved = scripts[row].judge(depth)
            reference = [ANSWER, *scripts[row].follow_ups[depth].answer_ids]
            turn.info |= {"strategy": scripts[row].strategy, "mode": mode}
            turn.info |= {"reference": reference, "saved": turn.context["written"][saved]}
            chains[row].append(turn)
        depth += 1
        rows = [r for r in rows if depth < len(scripts[r].follow_ups) and chains[r][-1].stop is not Stop.FAILED]
    return chains


def teach(scripts: Sequence[Script], initial: Floats) -> list[Turn]:
    """The turns of a model that gives every reference answer. Nothing is sampled, so they have no log-probs."""
    turns: list[Turn] = []
    for script, memory in zip(scripts, initial, strict=True):
        chain: list[Turn] = []
        for exchange in script.follow_ups:
            request, ids = _request(script, memory, chain, Sampling()), exchange.answer_ids
            chain.append(request.reply(ids, np.full(len(ids), np.nan), str(exchange.task.answer), Stop.END))
        turns += chain
    return turns


def recalled(turn: Turn) -> bool:
    """Whether the answer is the reference, token for token."""
    return bool([ANSWER, *turn.ids] == turn.info["reference"])


def _request(script: Script, initial: Floats, chain: list[Turn], sampling: Sampling) -> Request:
    written = [script.given.prompt_ids + script.given.answer_ids, *(turn.prompt_ids + turn.ids for turn in chain)]
    exchange, context = script.follow_ups[len(chain)], Context(initial=initial, written=written)
    return Request(exchange.task, exchange.prompt_ids, sampling, chain[-1] if chain else None, context=context)
