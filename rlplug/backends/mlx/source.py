"""The checkpoint that a model came from, and the way back from mlx-lm's arrangement of its weights.

mlx-lm's `sanitize` renames, splits, stacks, transposes and shifts a checkpoint's weights. Apart from the shift, that is
a permutation, whose inverse is its transpose. So its vector-Jacobian product undoes it, for any architecture.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from rlplug.backends.hf.unused_weights import stored_tensors
from rlplug.backends.mlx.arrays import Arrays
from rlplug.backends.mlx.names import Names, within_block

QUANTISATION = re.compile(r"(\.(scales|biases|qzeros|g_idx|weight_shape|(weight|input)_scale\w*)|_proj_scales)$")
PACKED = re.compile(r"\.(qweight|weight_packed)$")


@dataclass(frozen=True)
class Source:
    folder: Path
    config: dict[str, Any]
    """Of the language model."""
    names: Names
    exempt: set[str]
    """The weights that stay float32 in every precision."""
    sanitize: Callable[[Arrays], Arrays]

    def __deepcopy__(self, memo: Any) -> "Source":
        return self


class Rearrangement:
    """From a checkpoint's dequantised tensors to a model's `weights`. It serves one `check` or one `undo`.

    A ValueError says why it cannot be undone.
    """

    def __init__(self, source: Source, weights: Arrays) -> None:
        self._sanitize = source.sanitize
        self._zeros = {name: mx.zeros(shape) for name, shape in _dequantised_shapes(source.folder, weights).items()}
        self._shifts = self._sanitize(dict(self._zeros))
        made, wanted = ({name: x.shape for name, x in arrays.items()} for arrays in (self._shifts, weights))
        if differing := sorted(made.items() ^ wanted.items()):
            raise ValueError(f"its files have no tensor that stands for {differing[0][0]}")
        stored_as = {id(x): name for name, x in self._zeros.items()}
        self._renamed = {name: stored_as[id(x)] for name, x in self._shifts.items() if id(x) in stored_as}
        self._others = sorted(self._zeros.keys() - self._renamed.values())
        self._moved = [name for name in self._shifts if name not in self._renamed]
        # An arbitrary constant comes back as itself where a tensor is only moved, and as zero where it is not used.
        threes = {name: zeros + 3 for name, zeros in self._zeros.items()}
        self._round_trip = self._undo_moves(self._sanitize(threes)) if self._moved else {}

    def check(self) -> None:
        """One tensor of each kind stands for those of the other blocks and experts."""
        for name in {re.sub(r"\d+", "", name): name for name in reversed(self._round_trip)}.values():
            self._is_used(name)

    def is_shifted(self, name: str) -> bool:
        return name not in self._renamed and self._shifts[name].ndim == 1 and bool(self._shifts[name].any())

    def undo(self, weights: Arrays) -> tuple[Arrays, list[str]]:
        """The checkpoint's tensors, as float32 if they were moved, and the names of those that the model lacks."""
        tensors = {stored: weights[name] for name, stored in self._renamed.items()}
        if self._moved:
            tensors |= {name: x for name, x in self._undo_moves(weights).items() if self._is_used(name)}
        return tensors, [name for name in self._others if name not in tensors]

    def _undo_moves(self, weights: Arrays) -> Arrays:
        def move(*tensors: mx.array) -> list[mx.array]:
            sanitized = self._sanitize(self._zeros | dict(zip(self._others, tensors, strict=True)))
            return [sanitized[name] for name in self._moved]

        unshifted = [weights[name].astype(mx.float32) - self._shifts[name] for name in self._moved]
        _, tensors = mx.vjp(move, [self._zeros[name] for name in self._others], unshifted)
        return dict(zip(self._others, tensors, strict=True))

    def _is_used(self, name: str) -> bool:
        returned = self._round_trip.pop(name)  # Once evaluated, it is as large as the weight.
        ends = mx.stack([returned.min(), returned.max()]).tolist()
        if ends not in ([0, 0], [3, 3]):
            raise ValueError(f"mlx-lm does more to {name} than rearrange it")
        return bool(ends == [3, 3])


def _dequantised_shapes(folder: Path, weights: Arrays) -> dict[str, tuple[int, ...]]:
    unpacked = {within_block(name): x.shape for name, x in weights.items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in stored_tensors(folder.glob("model*.safetensors")).items():
        if name.endswith("_proj_blocks"):  # MXFP4, which has two weights in a byte.
            experts, outputs, groups, size = tensor.shape
            shapes[name.removesuffix("_blocks")] = experts, 2 * groups * size, outputs
        elif PACKED.search(name) or tensor.dtype == "U32":
            name = PACKED.sub(".weight", name)
            shapes[name] = unpacked.get(within_block(name), tensor.shape)
        elif not QUANTISATION.search(name):
            shapes[name] = tensor.shape
    return shapes
