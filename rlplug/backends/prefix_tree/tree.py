"""The prefix tree: several sequences packed into one row of tokens, in which a shared prefix appears once.

A *node* is an index into that row. Nodes are in depth-first order, so a node's descendants directly follow it. For the
sequences `a b c` and `a b d e`:

    node       0  1  2  3  4
    tokens     a  b  c  d  e
    positions  0  1  2  2  3
    ends       5  5  3  5  5
    paths      [0, 1, 2] and [0, 1, 3, 4]

In attention, a query node `q` sees its ancestors and itself, which are the key nodes `k` with `k <= q < ends[k]`.
A *run* is a stretch of consecutive query nodes that attend together, to only the keys that any of them sees.
In Gemma, an image's tokens also see those after them in the image, so such a query counts as the image's last node.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Bidirectional: TypeAlias = Literal["none", "all", "sliding"]
"""The attention layers in which an image's tokens see each other both ways."""
DEEP = 2048
"""The mean position of its nodes above which a tree counts as deep.

A deep tree's attention masks, about nodes x depth in all, are made again in the backward pass to save memory.
"""


@dataclass(frozen=True)
class Tree:
    tokens: Ints
    """[nodes]."""
    positions: Ints
    """[nodes]: each node's position in its sequences, which is its number of ancestors."""
    ends: Ints
    """[nodes]: one past each node's last descendant."""
    paths: list[Ints]
    """The nodes of each sequence, in the order in which the sequences were given."""
    bidirectional: Bidirectional = "none"

    @staticmethod
    def of(sequences: Sequence[list[int]], bidirectional: Bidirectional = "none") -> "Tree":
        """Builds the tree of these sequences of token ids."""
        most_nodes = sum(len(sequence) for sequence in sequences)
        tokens = np.empty(most_nodes, np.int64)
        positions = np.empty(most_nodes, np.int64)
        ends = np.empty(most_nodes, np.int64)
        path: Ints = np.empty(0, np.int64)
        paths = [path] * len(sequences)
        size = 0
        for index, shared in depth_first(sequences):
            new_nodes = np.arange(size, size + len(sequences[index]) - shared)
            size += len(new_nodes)
            path = np.concatenate([path[:shared], new_nodes])
            paths[index] = path
            tokens[new_nodes] = sequences[index][shared:]
            positions[path] = np.arange(len(path))
            ends[path] = size
        return Tree(tokens[:size], positions[:size], ends[:size], paths, bidirectional)

    @property
    def is_deep(self) -> bool:
        return bool(self.positions.mean() > DEEP)

    def runs(self, size: int, nodes: Ints | None = None) -> list[Ints]:
        """Splits `nodes`, by default all, into nearly equal runs of at most `size`."""
        if nodes is None:
            nodes = np.arange(len(self.tokens))
        return np.array_split(nodes, math.ceil(len(nodes) / size))

    def reach(self, queries: Ints, window: int | None = None) -> Ints:
        """The last node that each query sees, in a layer with this sliding `window`. In text, that is the query."""
        if self.bidirectional == "none" or (self.bidirectional == "sliding" and window is None):
            return queries
        return self._image_ends[queries]

    @cached_property
    def _image_ends(self) -> Ints:
        """[nodes]: the last of the consecutive image tokens that each node is among. For text, the node itself."""
        goes_on = (self.tokens[:-1] < 0) & (np.diff(self.tokens) == 0) & (np.diff(self.positions) == 1)
        last_nodes = np.flatnonzero(~np.append(goes_on, False))
        return last_nodes[np.searchsorted(last_nodes, np.arange(len(self.tokens)))]

    def keys(self, run: Ints, window: int | None = None) -> Ints:
        """The nodes that some query of the run can see, under a sliding `window`, or without one in any layer."""
        queries = run if self.bidirectional == "none" else self._image_ends[run]
        candidates = np.arange(queries[-1] + 1)
        # A node's descendants directly follow it, so only the first query at or after each candidate needs testing.
        next_query = queries[np.searchsorted(queries, candidates)]
        keys = np.flatnonzero(next_query < self.ends[candidates])
        if window is None:
            return keys
        before_window = int(self.positions[run].min()) - window
        return keys[self.positions[keys] > before_window]

    def blocks(self, size: int, nodes: Ints | None = None) -> list[tuple[Ints, Ints]]:
        """Each run with its keys. The total number of keys grows with the square of the depth."""
        return [(run, self.keys(run)) for run in self.runs(size, nodes)]

    def mask(self, queries: Ints, keys: Ints, window: int | None = None) -> NDArray[np.bool_]:
        """[queries, keys]: whether each query sees each key."""
        seen = (keys <= self.reach(queries, window)[:, None]) & (self.ends[keys] > queries[:, None])
        if window is None:
            return seen
        return seen & (self.positions[queries, None] - self.positions[keys] < window)


def depth_first(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Goes through the sequences in sorted order. Yields each one's index, and its common length with the previous."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        current = np.array(sequences[index])
        yield index, common_length(previous, current)
        previous = current


def common_length(first: Ints | Sequence[int], second: Ints | Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
