"""Arrays on MLX: `xp`, and a model's by name, in memory and in files."""

import weakref
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from rlplug.backends.tensor_files import TensorFiles
from rlplug.interfaces.arrays import ArrayNamespace

Arrays = dict[str, mx.array]


class MLXNamespace(ArrayNamespace):
    def asarray(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values.astype(np.float32) if values.dtype.kind == "f" else values)

    def stop_gradient(self, x: mx.array) -> mx.array:
        return mx.stop_gradient(x)

    def sum(self, x: mx.array, axis: int | None = None, keepdims: bool = False) -> mx.array:
        return mx.sum(x, axis, keepdims)


class LastSeen:
    """Notices that weights have been replaced, without keeping the old ones alive."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[mx.array]] = []

    def differs_from(self, weights: list[mx.array]) -> bool:
        """These are then the last seen."""
        earlier, self._weights = self._weights, list(map(weakref.ref, weights))
        return [id(weight()) for weight in earlier] != list(map(id, weights))


def flat(tree: Any) -> Arrays:
    return dict(tree_flatten(tree))


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def read(file: Path) -> tuple[Arrays, dict[str, str]]:
    loaded: Any = mx.load(str(file), return_metadata=True)
    mx.eval(loaded[0])  # Loading is lazy, and the file may be pruned.
    return loaded[0], loaded[1]


def read_saved(folder: Path, kind: str) -> tuple[Arrays, dict[str, str]]:
    """From a checkpoint, which sharded ranks of torch may have written."""
    arrays, metadata = read(folder / f"{kind}.safetensors")
    files = TensorFiles(folder, kind, "numpy")
    return arrays | {
        name: mx.array(np.concatenate(files.parts(name))) for name in files.shapes if name not in arrays
    }, metadata
