"""The array functions that a loss may use, and the padding of turns into arrays."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.types import Array, Floats, Turn


class ArrayNamespace(ABC):
    """`xp`: the same values and gradients on every back end. Arithmetic, comparisons and indexing are operators."""

    def __init__(self, library: Any) -> None:
        self._library = library

    @abstractmethod
    def asarray(self, values: NDArray[Any]) -> Array:
        """A constant on the back end's device. Floats become float32."""

    @abstractmethod
    def stop_gradient(self, x: Array) -> Array: ...

    @abstractmethod
    def sum(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array: ...

    def cumsum(self, x: Array, axis: int) -> Array:
        return self._library.cumsum(x, axis)

    def where(self, condition: Array, x: Array | float, y: Array | float) -> Array:
        return self._library.where(condition, x, y)

    def exp(self, x: Array) -> Array:
        return self._library.exp(x)

    def log(self, x: Array) -> Array:
        return self._library.log(x)

    def sqrt(self, x: Array) -> Array:
        return self._library.sqrt(x)

    def abs(self, x: Array) -> Array:
        return self._library.abs(x)

    def tanh(self, x: Array) -> Array:
        return self._library.tanh(x)

    def sigmoid(self, x: Array) -> Array:
        return self._library.sigmoid(x)

    def softplus(self, x: Array) -> Array:
        return self._library.logaddexp(x, self._library.zeros_like(x))

    def logaddexp(self, x: Array, y: Array) -> Array:
        return self._library.logaddexp(x, y)

    # At a tie torch splits the gradient and MLX gives it to the second argument. Here it goes to the first.
    # `y != y` lets a NaN in either argument through.
    def minimum(self, x: Array | float, y: Array | float) -> Array:
        return self.where((y < x) | (y != y), y, x)

    def maximum(self, x: Array | float, y: Array | float) -> Array:
        return self.where((y > x) | (y != y), y, x)

    def clip(self, x: Array, low: Array | float, high: Array | float) -> Array:
        return self.minimum(self.maximum(x, low), high)


class Padding:
    """Lays turns out as [turns, tokens]. The mask comes from lengths, never from a pad id."""

    def __init__(self, turns: Sequence[Turn], xp: ArrayNamespace) -> None:
        lengths = np.array([len(turn.ids) for turn in turns])
        self._xp = xp
        self._real = np.arange(lengths.max()) < lengths[:, None]
        self._index = xp.asarray(np.cumsum(self._real).reshape(self._real.shape) - 1)
        self.real = xp.asarray(self._real)
        self.lengths = xp.asarray(lengths[:, None].astype(np.float32))
        self.tokens = int(lengths.sum())

    def constant(self, rows: Iterable[float | Floats]) -> Array:
        """From a number for each turn, or an array whose first axis is its tokens."""
        rows = list(rows)
        padded = np.zeros(self._real.shape + np.shape(rows[0])[1:], np.float32)
        for row, real, values in zip(padded, self._real, rows, strict=True):
            row[real] = values
        return self._xp.asarray(padded)

    def padded(self, flat: Array) -> Array:
        """From the back end's array of all turns' tokens end to end, keeping its gradient."""
        return self._xp.where(self.real if flat.ndim == 1 else self.real[..., None], flat[self._index], 0.0)

    def total(self, padded: Array) -> Array:
        return self._xp.sum(self._xp.where(self.real, padded, 0.0))
