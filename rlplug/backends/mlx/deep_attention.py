"""Attention over a deep tree, one run of queries at a time, so that memory grows with the tokens.

A layer's own attention module is called once on the whole tree, for its keys and values, and then on each run. MLX is
lazy, so the first call's scores are never computed, and nor are the keys and values of the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten

from rlplug.backends.mlx.arrays import flat, is_float
from rlplug.backends.mlx.attention import Layout
from rlplug.backends.mlx.modules import holding
from rlplug.backends.prefix_tree import Ints, Tree

PAIRS = {"cpu": 2**21, "gpu": 2**23}
"""The scores of one head that exist at a time."""


class OneRow(Layout):
    """The tree's nodes in order."""

    def __init__(self, tree: Tree, size: int, nodes: Ints | None = None) -> None:
        self.runs = tree.runs(size, nodes)
        super().__init__(tree, [np.concatenate(self.runs)])
        self.table = mx.array(np.stack([np.arange(len(tree.tokens)), tree.ends, tree.positions]), mx.int32)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> "DeferredMask":
        return DeferredMask(self, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values

    def seen(self, x: mx.array) -> mx.array:
        return x.swapaxes(0, 1)[None]


@dataclass(frozen=True)
class DeferredMask:
    layout: OneRow
    window: int | None


class InRuns(nn.Module):
    """An attention module, whose `argument_names` follow that of its input."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        given, call = dict(zip(self.argument_names, args, strict=False)) | kwargs, super().__call__
        if not isinstance(mask := given.get("mask"), DeferredMask):
            return call(x, *args, **kwargs)
        if any(map(is_float, given.values())):
            raise ValueError("its attention takes a further array for each token")
        # The last layers of Gemma 4 have no cache, and are given an earlier layer's keys and values.
        shared, whole = given.get("shared_kv"), _WholeTree(given["cache"])
        result = call(x, **given | {"mask": None, "cache": None if shared else whole})
        weights = flat(self.trainable_parameters())

        def attend(run: Ints, x: mx.array, keys: mx.array, values: mx.array, *trained: mx.array) -> mx.array:
            view = _Run(mask, run, keys, values)
            changes = {"shared_kv": view.stores, "offset": view.offset} if shared else {"cache": view}
            with holding(self, tree_unflatten(list(zip(weights, trained, strict=True)))):
                output = call(
                    x[:, view.nodes], **given | changes | {"mask": view.make_mask(len(run), True, mask.window)}
                )
            return output[0] if isinstance(output, tuple) else output

        parts = [partial(attend, run) for run in mask.layout.runs]
        output = _one_by_one(parts, [x, *(shared or whole.stores), *weights.values()])
        return (output, *result[1:]) if isinstance(result, tuple) else output


class _WholeTree:
    """A cache that takes note of a layer's keys and values."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    @property
    def offset(self) -> Any:
        return self._cache.offset

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> None:
        return None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        self.stores = self._cache.update_and_fetch(keys, values)
        return self.stores


class _Run:
    """The cache of one run of queries. Its keys are a few slices, since ancestors mostly follow each other."""

    def __init__(self, mask: DeferredMask, run: Ints, keys: mx.array, values: mx.array) -> None:
        seen = mask.layout.tree.keys(run, mask.window)
        ranges = np.split(seen, np.flatnonzero(np.diff(seen) != 1) + 1)
        self.nodes, self._ranges = _as_slice(mask.layout.slots[run]), [_as_slice(nodes) for nodes in ranges]
        (table,) = mx.depends([mask.layout.table], [mx.stop_gradient(keys)])  # Or all the masks would be made at once.
        self._queries, self._keys = table[:, mx.array(run)][..., None], self._seen(table, 1)
        self.offset, self.stores = self._queries[2:, :, 0], (self._seen(keys, 2), self._seen(values, 2))

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        (queries, _, query_positions), (keys, key_ends, key_positions) = self._queries, self._keys
        seen = (keys <= queries) & (key_ends > queries)
        return seen if window_size is None else seen & (key_positions > query_positions - window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return self.stores

    def _seen(self, x: mx.array, axis: int) -> mx.array:
        return mx.concatenate([x[(slice(None),) * axis + (nodes,)] for nodes in self._ranges], axis)


def _as_slice(nodes: Ints) -> slice:
    return slice(int(nodes[0]), int(nodes[-1]) + 1)


def _one_by_one(parts: Sequence[Callable[..., mx.array]], inputs: list[mx.array]) -> mx.array:
    """The parts' outputs, joined along the tokens. The backward pass computes each again.

    Each waits for the one before, or MLX would run many at once.
    """
    ends: list[int] = []

    def forward(*inputs: mx.array) -> mx.array:
        outputs: list[mx.array] = []
        for part in parts:
            outputs.append(part(*(mx.depends(list(inputs), outputs[-1:]) if outputs else inputs)))
        ends[:] = np.cumsum([output.shape[1] for output in outputs]).tolist()
        return mx.concatenate(outputs, 1)

    def backward(inputs: Any, cotangent: mx.array, output: mx.array) -> tuple[mx.array, ...]:
        totals = mx.depends([mx.zeros(x.shape) for x in inputs], [cotangent])
        for part, start, end in zip(parts, [0, *ends], ends, strict=False):
            _, gradients = mx.vjp(part, mx.depends(list(inputs), totals), [cotangent[:, start:end]])
            totals = [total + gradient for total, gradient in zip(totals, gradients, strict=True)]
        return tuple(total.astype(x.dtype) for total, x in zip(totals, inputs, strict=True))

    in_parts: Any = mx.custom_function(forward)
    in_parts.vjp(backward)
    return in_parts(*inputs)
