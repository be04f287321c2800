"""An mlx-lm model's arrays by name, in memory and in files."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

Arrays = dict[str, mx.array]


def flat(tree: Any) -> Arrays:
    return dict(tree_flatten(tree))


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def read(file: Path) -> tuple[Arrays, dict[str, str]]:
    loaded: Any = mx.load(str(file), return_metadata=True)
    mx.eval(loaded[0])  # Loading is lazy, and the file may be pruned.
    return loaded[0], loaded[1]
