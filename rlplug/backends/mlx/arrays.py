"""An mlx-lm model's arrays by name, in memory and in files."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from rlplug.backends.tensor_files import TensorFiles

Arrays = dict[str, mx.array]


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
