"""Attention over a prefix tree, plugged in through mlx-lm's cache objects, which supply positions, keys and masks."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends.prefix_tree import Ints, Tree

BLOCK = {"cpu": 32, "gpu": 128}
"""Queries that share their keys. Fewer waste less on masked pairs, and more suit a GPU."""


def device_kind() -> str:
    return "cpu" if mx.default_device() == mx.cpu else "gpu"


class TokenRope(nn.Module):
    """A layer's own rotary embedding, given a position for each token. MLX takes one a row, so each gets a row."""

    def __call__(self, x: mx.array, offset: Any = 0, **options: Any) -> Any:
        if not isinstance(offset, mx.array) or offset.ndim < 2:
            return super().__call__(x, offset=offset, **options)
        rows, heads, length, size = x.shape
        tokens = x.transpose(0, 2, 1, 3).reshape(rows * length, heads, 1, size)
        turned = super().__call__(tokens, offset=offset.flatten(), **options)
        return turned.reshape(rows, length, heads, size).transpose(0, 2, 1, 3)


class Layout:
    """A tree's nodes, or some of them, as the rows that a model reads.

    To attention layers it is the cache, though it keeps no state. With only some nodes, `Continued` is.
    """

    def __init__(self, tree: Tree, runs: list[Ints]) -> None:
        self.tree, self.nodes = tree, stacked(runs)
        slots = np.concatenate([row * self.nodes.shape[1] + np.arange(len(run)) for row, run in enumerate(runs)])
        self.slots = np.zeros(len(tree.tokens), np.int64)
        """Where each node is among the rows' tokens."""
        self.slots[np.concatenate(runs)], self._real = slots, mx.array(slots)
        self.offset = mx.array(tree.positions[self.nodes], mx.int32)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> Any:
        raise NotImplementedError

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        raise NotImplementedError

    def by_node(self, x: mx.array) -> mx.array:
        """From the rows' [rows, heads, tokens, size] to [nodes, heads, size]."""
        return x.transpose(0, 2, 1, 3).flatten(0, 1)[self._real]

    def seen(self, x: mx.array) -> mx.array:
        """From [nodes, heads, size] of the whole tree, the keys or values that attention takes."""
        raise NotImplementedError


class Blocks(Layout):
    """Each of the tree's blocks is a row, whose keys are gathered from its ancestors and itself."""

    def __init__(self, tree: Tree, size: int, nodes: Ints | None = None) -> None:
        runs, keys = zip(*tree.blocks(size, nodes), strict=True)
        super().__init__(tree, list(runs))
        self._keys = stacked(list(keys))
        self._is_real = np.arange(self._keys.shape[1]) < np.array([len(row) for row in keys])[:, None]
        self._gathered, self._key_nodes = mx.array(self.slots[self._keys]), mx.array(self._keys)
        self.masks: dict[int | None, mx.array] = {}
        """By window."""

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        if window_size not in self.masks:
            masks = np.stack([self.tree.mask(*rows, window_size) for rows in zip(self.nodes, self._keys, strict=True)])
            self.masks[window_size] = mx.array((masks & self._is_real[:, None])[:, None])
        return self.masks[window_size]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return _gather(keys, self._gathered), _gather(values, self._gathered)

    def seen(self, x: mx.array) -> mx.array:
        return x[self._key_nodes].transpose(0, 2, 1, 3)


class Continued:
    """One layer's cache, for a tree of which some nodes were read earlier."""

    def __init__(self, layout: Layout, carried: list[mx.array], order: mx.array | None = None) -> None:
        """`order` puts the earlier nodes and the new ones, end to end, in the tree's order."""
        self._layout, self._order = layout, order
        self.offset, self.make_mask = layout.offset, layout.make_mask
        self.carried = carried
        """The earlier nodes' keys and values, if there are any."""
        self.stores: list[mx.array] = []
        """The new nodes'."""

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        whole = self.stores = [self._layout.by_node(x) for x in new]
        if self.carried:
            whole = [mx.concatenate(list(parts)) for parts in zip(self.carried, whole, strict=True)]
        return [self._layout.seen(x if self._order is None else x[self._order]) for x in whole]


def _gather(x: mx.array, slots: mx.array) -> mx.array:
    """From [rows, heads, tokens, size], the tokens at `slots` [other rows, other tokens], in the same layout."""
    return x.transpose(0, 2, 1, 3).flatten(0, 1)[slots].transpose(0, 2, 1, 3)


def stacked(rows: list[Ints], width: int | None = None) -> Ints:
    """Short rows repeat their last entry."""
    return np.stack([np.pad(row, (0, (width or max(map(len, rows))) - len(row)), "edge") for row in rows])
