"""The prefix tree: sequences packed into one row, in which a shared prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
DEEP = 2048
"""The mean number of a node's ancestors above which a tree's masks, which grow with their product, are not kept."""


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
        for index, shared in depth_first(sequences):
            new = np.arange(size, size + len(sequences[index]) - shared)
            size += len(new)
            paths[index] = path = np.concatenate([path[:shared], new])
            tokens[new], positions[path], ends[path] = sequences[index][shared:], np.arange(len(path)), size
        return Tree(tokens[:size], positions[:size], ends[:size], paths)

    @property
    def is_deep(self) -> bool:
        return bool(self.positions.mean() > DEEP)

    def runs(self, size: int, nodes: Ints | None = None) -> list[Ints]:
        """All the nodes or some, in order, in nearly equal parts of at most `size`."""
        nodes = np.arange(len(self.tokens)) if nodes is None else nodes
        return np.array_split(nodes, -(-len(nodes) // size))

    def keys(self, run: Ints, window: int | None = None) -> Ints:
        """The only nodes that a run of queries can see: their ancestors, and themselves."""
        earlier = np.arange(run[-1] + 1)
        keys = np.flatnonzero(run[np.searchsorted(run, earlier)] < self.ends[earlier])
        return keys if window is None else keys[self.positions[keys] > self.positions[run].min() - window]

    def blocks(self, size: int, nodes: Ints | None = None) -> list[tuple[Ints, Ints]]:
        """Each run with its keys. In a deep tree those grow with the square of the depth."""
        return [(run, self.keys(run)) for run in self.runs(size, nodes)]

    def mask(self, queries: Ints, keys: Ints, window: int | None = None) -> NDArray[np.bool_]:
        """Whether each query sees each key."""
        seen = (keys <= queries[:, None]) & (self.ends[keys] > queries[:, None])
        return seen if window is None else seen & (self.positions[queries, None] - self.positions[keys] < window)


def depth_first(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, with the length of the prefix that it shares with the one before."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        current = np.array(sequences[index])
        yield index, common_length(previous, current)
        previous = current


def common_length(first: Ints | Sequence[int], second: Ints | Sequence[int]) -> int:
    """Of the prefix that they share."""
    length = min(len(first), len(second))
    return int(np.argmax(np.append(np.not_equal(first[:length], second[:length]), True)))
