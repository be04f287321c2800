"""A long prefix is held for all the micro-batches that begin with it, as in AReaL-DTA's depth-first walk.

Each micro-batch adds its gradient to that of the trunk's keys, values and states. MLX keeps no graph between two
gradients, so after the last of them the trunk passes forward once more, and takes the sums back to the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from rlplug.backends.mlx.arrays import Arrays
from rlplug.backends.mlx.frozen_blocks import count_frozen_blocks
from rlplug.backends.mlx.trees import Stores

Differentiate: TypeAlias = Callable[[Callable[[Any], Arrays], float, Any], tuple[dict[str, float], Any]]


@dataclass(frozen=True)
class Trunks:
    """A path of them. Each has all the tokens from the start, and the stores of its own stretch."""

    tokens: list[list[int]]
    stores: list[Stores]

    @property
    def end(self) -> int:
        return len(self.tokens[-1]) if self.tokens else 0

    def first(self, count: int) -> "Trunks":
        return Trunks(self.tokens[:count], self.stores[:count])


NO_TRUNKS = Trunks([], [])


class TrainedTrunks:
    def __init__(self, model: Any, differentiate: Differentiate) -> None:
        self.trunks, self._model, self._differentiate = NO_TRUNKS, model, differentiate
        self._sums: list[Stores] = []
        self._frozen = 0

    def push(self, trunks: Trunks) -> None:
        """`trunks` has one more."""
        self.trunks, self._frozen = trunks, frozen_caches(self._model, len(trunks.stores[-1]))
        self._sums.append(tree_map(lambda x: mx.zeros(x.shape), trunks.stores[-1][self._frozen :]))

    def train(self, scalars_of: Callable[[Trunks], Arrays], factor: float) -> dict[str, float]:
        def scalars(trained: list[Stores]) -> Arrays:
            whole = [stores[: self._frozen] + own for stores, own in zip(self.trunks.stores, trained, strict=True)]
            return scalars_of(Trunks(self.trunks.tokens, whole))

        values, gradients = self._differentiate(scalars, factor, [x[self._frozen :] for x in self.trunks.stores])
        self._sums = tree_map(mx.add, self._sums, gradients)
        mx.eval(self._sums)
        return values

    def pop(self, read: Callable[[list[int], Trunks], Stores]) -> None:
        tokens, sums = self.trunks.tokens[-1], self._sums.pop()
        self.trunks = self.trunks.first(len(self._sums))

        def product(before: Trunks) -> Arrays:
            terms = tree_map(lambda x, total: (x * total).sum(), read(tokens, before)[self._frozen :], sums)
            return {"loss": sum((term for _, term in tree_flatten(terms)), mx.array(0.0))}

        self.train(product, 1.0)


def frozen_caches(model: Any, caches: int) -> int:
    """How many come before the first trained weight. No gradient need go back to those."""
    return count_frozen_blocks(model) if caches == len(model.layers) else 0
