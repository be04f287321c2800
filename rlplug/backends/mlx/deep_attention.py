"""Attention over a deep tree, one run of queries at a time, so that memory grows only linearly. `trees.py` sets it up.

`prefix_tree/tree.py` explains the tree, when it is deep, and a *run*: consecutive queries that attend together.
`attention.py` explains layouts, slots, and the methods that mlx-lm calls on a cache.

The model reads the whole tree as `OneRow`, whose mask is a `DeferredMask`. An attention module with the mixin `InRuns`
notices that mask. It calls its original forward pass once on the whole tree, for the keys and values, and then once on
each run, for the output. MLX is lazy, so neither the first call's scores nor the later calls' keys are computed.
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
"""The most pairs of a query and a key in one run."""


class OneRow(Layout):
    """All the nodes in one row, to be attended in runs of at most `size`."""

    def __init__(self, tree: Tree, size: int, nodes: Ints | None = None, rotary: Ints | None = None) -> None:
        self.runs = tree.runs(size, nodes)
        super().__init__(tree, [np.concatenate(self.runs)], rotary)
        self.node_table = mx.array(np.stack([np.arange(len(tree.tokens)), tree.ends, tree.positions]), mx.int32)
        """[3, nodes]: each node's index, end and position, from which the device makes the masks."""

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> "DeferredMask":
        return DeferredMask(self, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values

    def for_attention(self, x: mx.array) -> mx.array:
        return x.swapaxes(0, 1)[None]


@dataclass(frozen=True)
class DeferredMask:
    """Stands for the whole tree's mask, which is never made."""

    layout: OneRow
    window: int | None


class InRuns(nn.Module):
    """A mixin for an attention module. Its attribute `argument_names` has the names of the arguments after `x`."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        own_forward = super().__call__
        arguments = dict(zip(self.argument_names, args, strict=False)) | kwargs
        mask = arguments.get("mask")
        if not isinstance(mask, DeferredMask):
            return own_forward(x, *args, **kwargs)
        if any(is_float(argument) for argument in arguments.values()):
            raise ValueError("its attention takes a further array for each token")

        # The last layers of Gemma 4 have no cache, and are given an earlier layer's keys and values.
        shared_kv = arguments.get("shared_kv")
        recorder = _RecordingCache(arguments["cache"])
        whole_result = own_forward(x, **arguments | {"mask": None, "cache": None if shared_kv else recorder})
        keys, values = shared_kv or recorder.stores
        weights = flat(self.trainable_parameters())

        def attend(run: Ints, x: mx.array, keys: mx.array, values: mx.array, *trained: mx.array) -> mx.array:
            """The output for one run. The weights are arguments too, since only arguments get a gradient."""
            cache = _RunCache(mask, run, keys, values)
            run_arguments = arguments | {"mask": cache.make_mask(len(run), window_size=mask.window)}
            if shared_kv:
                run_arguments |= {"shared_kv": cache.stores, "offset": cache.offset}
            else:
                run_arguments |= {"cache": cache}
            with holding(self, tree_unflatten(list(zip(weights, trained, strict=True)))):
                output = own_forward(x[:, cache.query_slots], **run_arguments)
            return output[0] if isinstance(output, tuple) else output

        parts = [partial(attend, run) for run in mask.layout.runs]
        output = _one_by_one(parts, [x, keys, values, *weights.values()])
        if isinstance(whole_result, tuple):  # Some modules also return their keys and values, for later layers.
            return output, *whole_result[1:]
        return output


class _RecordingCache:
    """Wraps a layer's cache, and records the keys and values that it returns."""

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


class _RunCache:
    """The cache for one run of queries. It ignores the keys and values that it is given, and returns the run's."""

    def __init__(self, mask: DeferredMask, run: Ints, keys: mx.array, values: mx.array) -> None:
        """`keys` and `values` are the whole tree's, [1, heads, nodes, size]."""
        layout = mask.layout
        self._reach = partial(layout.tree.reach, run)
        self.query_slots = _as_slice(layout.slots[run])
        # Ancestors mostly follow each other, so the keys are a few slices.
        key_nodes = layout.tree.keys(run, mask.window)
        gaps = np.flatnonzero(np.diff(key_nodes) != 1) + 1
        self._key_slices = [_as_slice(nodes) for nodes in np.split(key_nodes, gaps)]
        # This dependency delays the mask until its run's turn, so that MLX does not make all masks at once.
        (table,) = mx.depends([layout.node_table], [mx.stop_gradient(keys)])
        self._query_table = table[:, mx.array(run)][..., None]  # [3, queries, 1]
        self._key_table = mx.concatenate([table[:, nodes] for nodes in self._key_slices], 1)  # [3, keys]
        self.offset = layout.offset[..., self.query_slots]
        self.stores = self._of_run(keys), self._of_run(values)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        """`Tree.mask`, computed on the device."""
        queries, _, query_positions = self._query_table
        keys, key_ends, key_positions = self._key_table
        seen = (keys <= mx.array(self._reach(window_size), mx.int32)[:, None]) & (key_ends > queries)
        if window_size is None:
            return seen
        return seen & (key_positions > query_positions - window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return self.stores

    def _of_run(self, x: mx.array) -> mx.array:
        return mx.concatenate([x[:, :, nodes] for nodes in self._key_slices], 2)


def _as_slice(consecutive: Ints) -> slice:
    return slice(int(consecutive[0]), int(consecutive[-1]) + 1)


def _one_by_one(parts: Sequence[Callable[..., mx.array]], inputs: list[mx.array]) -> mx.array:
    """Calls each part on `inputs`, and joins the outputs along the tokens. The backward pass computes each part again.

    Each part is made to depend on the one before. Otherwise MLX would run many at once, and hold all their scores.
    """
    lengths: list[int] = []  # The tokens in each part's output. `forward` fills it in for `backward`.

    def forward(*inputs: mx.array) -> mx.array:
        outputs = [parts[0](*inputs)]
        for part in parts[1:]:
            outputs.append(part(*mx.depends(list(inputs), [outputs[-1]])))
        lengths[:] = [output.shape[1] for output in outputs]
        return mx.concatenate(outputs, 1)

    def backward(inputs: Any, d_output: mx.array, output: mx.array) -> tuple[mx.array, ...]:
        totals = mx.depends([mx.zeros(x.shape) for x in inputs], [d_output])  # The gradients add up in float32.
        start = 0
        for part, length in zip(parts, lengths, strict=True):
            _, gradients = mx.vjp(part, mx.depends(list(inputs), totals), [d_output[:, start : start + length]])
            totals = [total + gradient for total, gradient in zip(totals, gradients, strict=True)]
            start += length
        return tuple(total.astype(x.dtype) for total, x in zip(totals, inputs, strict=True))

    in_parts: Any = mx.custom_function(forward)
    in_parts.vjp(backward)
    return in_parts(*inputs)
