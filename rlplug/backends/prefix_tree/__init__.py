"""The prefix tree: sequences packed into one row, in which a shared prefix appears once."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlplug import Turn

Ints: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Nodes are tokens in depth-first order, so a node's descendants directly follow it."""

    tokens: Ints
    positions: Ints
    ends: Ints
    """One past each node's last descendant."""
    paths: list[Ints]
    """The nodes of each sequence."""

    @staticmethod
    def of(sequences: Sequence[list[int]]) -> "Tree":
        most = sum(map(len, sequences))
        tokens, positions, ends = (np.empty(most, np.int64) for _ in range(3))
        paths, path, size = [tokens[:0]] * len(sequences), tokens[:0], 0
        for index, shared in _depth_first(sequences):
            new = np.arange(size, size + len(sequences[index]) - shared)
            size += len(new)
            paths[index] = path = np.concatenate([path[:shared], new])
            tokens[new], positions[path], ends[path] = sequences[index][shared:], np.arange(len(path)), size
        return Tree(tokens[:size], positions[:size], ends[:size], paths)

    def blocks(self, size: int) -> list[tuple[Ints, Ints]]:
        """Runs of queries, each with the only keys that it can see: its first node's ancestors, and itself."""
        runs = np.array_split(np.arange(len(self.tokens)), -(-len(self.tokens) // size))
        return [(run, np.concatenate([np.flatnonzero(self.ends[: run[0]] > run[0]), run])) for run in runs]

    def mask(self, queries: Ints, keys: Ints, window: int | None = None) -> NDArray[np.bool_]:
        """Whether each query sees each key."""
        seen = (keys <= queries[:, None]) & (self.ends[keys] > queries[:, None])
        return seen if window is None else seen & (self.positions[queries, None] - self.positions[keys] < window)


def inputs(turn: Turn) -> list[int]:
    """What the model reads to predict a turn. The last sampled token predicts nothing."""
    return turn.prompt_ids + turn.ids[:-1]


def predictors(turns: Sequence[Turn], paths: Sequence[Ints]) -> Ints:
    """The node that predicts each sampled token. This is the one place where targets shift."""
    return np.concatenate([path[len(turn.prompt_ids) - 1 :] for turn, path in zip(turns, paths, strict=True)])


def targets(turns: Sequence[Turn]) -> Ints:
    return np.array([token for turn in turns for token in turn.ids])


def pack(sequences: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
    """The sequences' indices, in as few batches as keep each tree within the budget.

    They are filled evenly, since the fullest one sets the peak of memory.
    """
    order = list(_depth_first(sequences))

    def fill(budget: int) -> list[list[int]]:
        batches: list[list[int]] = []
        size = 0
        for index, shared in order:
            size += len(sequences[index]) - shared
            if not batches or size > budget:
                batches.append([])
                size = len(sequences[index])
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
    return [[turns[index] for index in batch] for batch in pack([inputs(turn) for turn in turns], max_tokens)]


def _depth_first(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, with the length of the prefix that it shares with the one before."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        current = np.array(sequences[index])
        length = min(len(previous), len(current))
        yield index, int(np.argmax(np.append(previous[:length] != current[:length], True)))
        previous = current
