"""Attention over a prefix tree on MLX, for `trees.py`.

A *node* is a token of the tree, and a *run* is a stretch of queries that attend together (`prefix_tree/tree.py`).

An mlx-lm model asks its cache objects for three things, so a tree can be plugged in as a cache:

- `offset`: the positions for the rotary embedding.
- `make_mask`: the attention mask.
- `update_and_fetch`: given the new keys and values, all those to attend to.

A `Layout` arranges the nodes as a batch of rows. A node's *slot* is its index among the batch's tokens, row by row. It
has nothing to do with the slots of the KV cache.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends.mlx.arrays import concatenated
from rlplug.backends.prefix_tree import Ints, Tree

BLOCK = {"cpu": 32, "gpu": 128}
"""The most queries in a run of `Blocks`. Short runs waste less on masked pairs, and long ones suit a GPU."""


def device_kind() -> str:
    return "cpu" if mx.default_device() == mx.cpu else "gpu"


class TokenRope(nn.Module):
    """A mixin for a rotary embedding, which lets `offset` be a position for each token, [rows, tokens].

    With Qwen's images it is three positions, [3, rows, tokens], and the attribute `axes` says which turns each pair.
    """

    def __call__(self, x: mx.array, offset: Any = 0, **options: Any) -> Any:
        if not isinstance(offset, mx.array) or offset.ndim < 2:
            return super().__call__(x, offset=offset, **options)
        if offset.ndim == 3:
            by_time, by_height, by_width = (self(x, offset=positions, **options) for positions in offset)
            # A pair is a dimension of each half of the rotated part. All three agree on the rest of the head.
            axes = mx.array(np.pad(np.tile(self.axes, 2), (0, x.shape[-1] - 2 * len(self.axes))))
            return mx.where(axes == 0, by_time, mx.where(axes == 1, by_height, by_width))
        # MLX takes one offset for each row, so each token becomes a row.
        rows, heads, length, size = x.shape
        tokens = x.transpose(0, 2, 1, 3).reshape(rows * length, heads, 1, size)
        rotated = super().__call__(tokens, offset=offset.flatten(), **options)
        return rotated.reshape(rows, length, heads, size).transpose(0, 2, 1, 3)


def ropes_of(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith((".rope", ".rotary_emb"))]


class Layout:
    """Nodes of a tree, as the batch that a model reads.

    If it has all the nodes, it is itself every attention layer's cache. Otherwise each layer needs a `ContinuedCache`.
    """

    def __init__(self, tree: Tree, runs: list[Ints], rotary: Ints | None = None) -> None:
        """Each run becomes a row. `rotary`, [3, nodes], has the rotary positions if images make them no depths."""
        self.tree = tree
        self.nodes = stacked(runs)
        """[rows, tokens]: the node in each slot."""
        row_length = self.nodes.shape[1]
        real_slots = np.concatenate([row * row_length + np.arange(len(run)) for row, run in enumerate(runs)])
        self._real_slots = mx.array(real_slots)
        """The slots that are not padding."""
        self.slots = np.zeros(len(tree.tokens), np.int64)
        """The slot of each node of the tree. It is meaningless for a node that is in no run."""
        self.slots[np.concatenate(runs)] = real_slots
        self.offset: Any = mx.array((tree.positions if rotary is None else rotary)[..., self.nodes], mx.int32)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> Any:
        raise NotImplementedError

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        raise NotImplementedError

    def by_node(self, x: mx.array) -> mx.array:
        """From [rows, heads, tokens, size] to [nodes, heads, size], for the nodes of this layout."""
        return x.transpose(0, 2, 1, 3).flatten(0, 1)[self._real_slots]

    def for_attention(self, x: mx.array) -> mx.array:
        """From the whole tree's keys or values, [nodes, heads, size], to each row's, [rows, heads, keys, size]."""
        raise NotImplementedError


class Blocks(Layout):
    """Each run is a row, for which the keys of its ancestors and itself are gathered. It suits a shallow tree."""

    def __init__(self, tree: Tree, size: int, nodes: Ints | None = None, rotary: Ints | None = None) -> None:
        blocks = tree.blocks(size, nodes)
        super().__init__(tree, [run for run, _ in blocks], rotary)
        self._keys = stacked([keys for _, keys in blocks])
        """[rows, keys]: the nodes that each row attends to."""
        key_counts = np.array([len(keys) for _, keys in blocks])
        self._is_real_key = np.arange(self._keys.shape[1]) < key_counts[:, None]
        self._key_slots = mx.array(self.slots[self._keys])
        self._key_nodes = mx.array(self._keys)
        self.masks: dict[int | None, mx.array] = {}
        """The masks made so far, by the size of the sliding window. Each is [rows, 1, tokens, keys]."""

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        if window_size not in self.masks:
            rows = zip(self.nodes, self._keys, strict=True)
            seen = np.stack([self.tree.mask(queries, keys, window_size) for queries, keys in rows])
            self.masks[window_size] = mx.array((seen & self._is_real_key[:, None])[:, None])
        return self.masks[window_size]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return _gather(keys, self._key_slots), _gather(values, self._key_slots)

    def for_attention(self, x: mx.array) -> mx.array:
        return x[self._key_nodes].transpose(0, 2, 1, 3)


class ContinuedCache:
    """One attention layer's cache, for a tree of which some nodes were read earlier, in another forward pass.

    Those nodes are a prefix that micro-batches share (`trunks.py`), or tokens that are already in the KV cache.
    """

    def __init__(self, layout: Layout, carried: list[mx.array], order: mx.array | None = None) -> None:
        """`order` puts the earlier nodes, followed by the new ones, into the tree's order. None if they are in it."""
        self._layout = layout
        self._order = order
        self.offset = layout.offset
        self.make_mask = layout.make_mask
        self.carried = carried
        """The earlier nodes' keys and values, each [nodes, heads, size]. It is empty if there are no such nodes."""
        self.stores: list[mx.array] = []
        """The new nodes' keys and values, after the forward pass."""

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        self.stores = [self._layout.by_node(x) for x in new]
        whole = self.stores
        if self.carried:
            whole = concatenated([self.carried, self.stores])
        if self._order is not None:
            whole = [x[self._order] for x in whole]
        return [self._layout.for_attention(x) for x in whole]


def _gather(x: mx.array, slots: mx.array) -> mx.array:
    """From [rows, heads, tokens, size], the tokens at `slots`, [rows, keys], as [rows, heads, keys, size]."""
    return x.transpose(0, 2, 1, 3).flatten(0, 1)[slots].transpose(0, 2, 1, 3)


def stacked(rows: list[Ints], width: int | None = None) -> Ints:
    """The rows as one array. A short row is padded with its last entry, to `width` or else to the longest."""
    width = width or max(len(row) for row in rows)
    return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])
