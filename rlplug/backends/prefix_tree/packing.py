"""From turns to the sequences that a model reads, and from those to micro-batches."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rlplug.backends.prefix_tree.tree import Ints, depth_first
from rlplug.interfaces.types import Turn


def inputs(turn: Turn) -> list[int]:
    """What the model reads to predict a turn. The last sampled token predicts nothing."""
    return turn.prompt_ids + turn.ids[:-1]


def predictors(turns: Sequence[Turn], paths: Sequence[Ints]) -> Ints:
    """The node that predicts each sampled token. This is the one place where targets shift."""
    return np.concatenate([path[len(turn.prompt_ids) - 1 :] for turn, path in zip(turns, paths, strict=True)])


def targets(turns: Sequence[Turn]) -> Ints:
    return np.array([token for turn in turns for token in turn.ids])


def pack(sequences: Sequence[list[int]], max_tokens: int, slack: int = 0) -> list[list[int]]:
    """The sequences' indices, in as few batches as keep each tree within the budget.

    A tree may always be `slack` tokens larger than its longest sequence. The batches are filled evenly, since the
    fullest one sets the peak of memory.
    """
    order = list(depth_first(sequences))

    def fill(budget: int) -> list[list[int]]:
        batches: list[list[int]] = []
        size = longest = 0
        for index, shared in order:
            length = len(sequences[index])
            size, longest = size + length - shared, max(longest, length)
            # Only what shares a prefix gains by going over the budget.
            if not batches or size > max(budget, longest + min(slack, shared)):
                batches.append([])
                size = longest = length
            batches[-1].append(index)
        return batches

    fewest = len(fill(max_tokens))
    return fill(bisect_left(range(max_tokens), True, key=lambda budget: len(fill(budget)) <= fewest))


def by_temperature(turns: Sequence[Turn]) -> list[list[Turn]]:
    """A micro-batch has one temperature, so that turns can share a node's distribution."""
    alike = defaultdict(list)
    for turn in turns:
        alike[turn.sampling.logprob_temperature].append(turn)
    return list(alike.values())


def pack_turns(turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
    """A prompt that nearly fills the budget, or exceeds it, still has room for several of its completions."""
    batches = pack([inputs(turn) for turn in turns], max_tokens, slack=max_tokens // 4)
    return [[turns[index] for index in batch] for batch in batches]
