"""The blocks below an adapter pass once a step: scoring and training take their output from the sampler.

MLX is lazy. So once the first adapted block is given its input, nothing below it is computed, unless a later block
wants it too, as those that share an earlier one's keys do.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from rlplug.backends.mlx.arrays import LastSeen, flat
from rlplug.backends.mlx.attention import Layout
from rlplug.backends.mlx.modules import extended
from rlplug.backends.prefix_tree import Kept

Rows: TypeAlias = NDArray[np.uint8]
"""A hidden state for each token, as bytes, since NumPy has no bfloat16."""


def count_frozen_blocks(model: Any) -> int:
    """How many come before the first trained weight, as under an adapter."""
    counts = [len(tree_flatten(layer.trainable_parameters())) for layer in model.layers]
    if sum(counts) < len(tree_flatten(model.trainable_parameters())):
        return 0
    return next((layer for layer, count in enumerate(counts) if count), 0)


class FrozenBlocks:
    """Their output for the tokens that have been sampled, and for their prompts, up to `budget` bytes."""

    def __init__(self, model: Any, count: int, budget: float) -> None:
        self._model, self._count, self._budget = model, count, budget
        self._dtype = mx.float32
        self._made_from = LastSeen()
        self.drop()

    def drop(self) -> None:
        self._index, self._rows = Kept(recurrent=False), list[Rows]()

    def follow_weights(self) -> None:
        """A plugin may replace a frozen weight, or begin to train one."""
        trained = flat(self._model.trainable_parameters())
        frozen = [weight for name, weight in flat(self._model.parameters()).items() if name not in trained]
        if self._made_from.differs_from(frozen):
            self.drop()

    @contextmanager
    def watching(self) -> Iterator[list[mx.array]]:
        """Gives a list, to which a forward pass adds their output as [tokens, bytes]."""
        seen: list[mx.array] = []

        def note(x: mx.array) -> mx.array:
            self._dtype = x.dtype
            seen.append(x.flatten(0, 1).view(mx.uint8))
            return x

        with self._passing_on(note):
            yield seen

    def add(self, tokens: list[int], rows: Rows) -> None:
        """`rows` are those of the last tokens. They are of use only if the earlier tokens have theirs."""
        known, start = len(self._index.slots(tokens)), len(tokens) - len(rows)
        if start <= known < len(tokens) and (len(self._rows) + len(tokens) - known) * rows[0].nbytes <= self._budget:
            self._index.extend(tokens[:known], tokens[known:])
            self._rows.extend(rows[known - start :].copy())

    @contextmanager
    def skipped(self, layout: Layout) -> Iterator[bool]:
        """Gives whether a forward pass will skip them, which it does if the sampler has read all of its tokens."""
        output = self._output(layout)
        with nullcontext() if output is None else self._passing_on(lambda _: output):
            yield output is not None

    def _output(self, layout: Layout) -> mx.array | None:
        self.follow_weights()
        tree, slots = layout.tree, np.empty(len(layout.tree.tokens), np.int64)
        if count_frozen_blocks(self._model) < self._count:
            return None
        for path in tree.paths:
            if len(own := self._index.slots(tree.tokens[path].tolist())) < len(path):
                return None
            slots[path] = own
        rows = np.stack([self._rows[slot] for slot in slots[layout.nodes].ravel()])
        return mx.array(rows).view(self._dtype).reshape(*layout.nodes.shape, -1)

    @contextmanager
    def _passing_on(self, change: Callable[[mx.array], mx.array]) -> Iterator[None]:
        with extended(block := self._model.layers[self._count], _Entered):
            vars(block)["on_entry"] = change
            try:
                yield
            finally:
                del vars(block)["on_entry"]


def watching(frozen: FrozenBlocks | None) -> AbstractContextManager[list[mx.array]]:
    return frozen.watching() if frozen else nullcontext([])


class _Entered(nn.Module):
    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.on_entry(x), *args, **kwargs)
