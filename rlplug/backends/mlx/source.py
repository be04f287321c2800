"""Records the files that a model came from, and converts its weights back to their layout for `export.py`.

mlx-lm's `sanitize` renames, splits, stacks, transposes and shifts a checkpoint's weights. Apart from the shift, that is
a permutation, whose inverse is its transpose. So its vector-Jacobian product undoes it, for any architecture.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from rlplug.backends.lora import is_in_tower
from rlplug.backends.mlx.arrays import Arrays
from rlplug.backends.mlx.names import Names, within_block
from rlplug.runs.safetensors_bytes import stored_tensors

QUANTISATION = re.compile(r"(\.(scales|biases|qzeros|g_idx|weight_shape|(weight|input)_scale\w*)|_proj_scales)$")
"""The names of stored tensors that only describe how a weight is quantised."""
PACKED = re.compile(r"\.(qweight|weight_packed)$")
"""The names of stored tensors that pack several quantised weights into each element."""
MARKER = 3
"""An arbitrary value for test tensors. After `sanitize` and its inverse, a moved one is unchanged, an unused one 0."""


@dataclass(frozen=True)
class Source:
    """What loading found out about a model. Clones of a network share it."""

    folder: Path
    config: dict[str, Any]
    """The language model's config, as mlx-lm got it."""
    names: Names
    exempt: set[str]
    """The weights that stay float32 in every precision."""
    sanitize: Callable[[Arrays], Arrays]
    """mlx-lm's conversion from the files' tensors to the model's weights."""

    def __deepcopy__(self, memo: Any) -> "Source":
        return self


class Rearrangement:
    """What `sanitize` did to make a model's `weights`. An instance serves one call of `check` or of `undo`.

    A weight was either only *renamed*, or *moved*: split, stacked, transposed or shifted. A ValueError says why that
    cannot be undone.
    """

    def __init__(self, source: Source, weights: Arrays) -> None:
        self._sanitize = source.sanitize
        self._zeros = {name: mx.zeros(shape) for name, shape in _dequantised_shapes(source.folder, weights).items()}
        self._shifts = self._sanitize(dict(self._zeros))  # On zeros, the result is just the constants that it adds.
        made = {(name, shift.shape) for name, shift in self._shifts.items()}
        wanted = {(name, weight.shape) for name, weight in weights.items()}
        if made != wanted:
            name, _ = min(made ^ wanted)
            raise ValueError(f"its files have no tensor that stands for {name}")

        # `sanitize` returns a tensor that it only renames as the same object.
        stored_name_by_id = {id(zeros): name for name, zeros in self._zeros.items()}
        self._renamed: dict[str, str] = {}
        """From a weight's name in the model to that in the files."""
        self._moved: list[str] = []
        for name, shift in self._shifts.items():
            if id(shift) in stored_name_by_id:
                self._renamed[name] = stored_name_by_id[id(shift)]
            else:
                self._moved.append(name)
        self._others = sorted(self._zeros.keys() - self._renamed.values())
        """The stored tensors that were moved, or not used at all."""

        self._round_trip: Arrays = {}
        """Each of `_others`, filled with `MARKER`, after `sanitize` and its inverse. The arrays are lazy."""
        if self._moved:
            markers = {name: zeros + MARKER for name, zeros in self._zeros.items()}
            self._round_trip = self._undo_moves(self._sanitize(markers))

    def check(self) -> None:
        """Raises if `undo` would. To save time, one tensor of each kind stands for those of all blocks and experts."""
        first_of_kind: dict[str, str] = {}
        for name in self._round_trip:
            first_of_kind.setdefault(re.sub(r"\d+", "", name), name)
        for name in first_of_kind.values():
            self._is_used(name)

    def is_shifted(self, name: str) -> bool:
        """Whether mlx-lm has added a constant to this weight, as it does to some norms."""
        return name not in self._renamed and self._shifts[name].ndim == 1 and bool(self._shifts[name].any())

    def undo(self, weights: Arrays) -> tuple[Arrays, list[str]]:
        """The files' tensors, as float32 if they were moved, and the names of those that the model does not use."""
        tensors = {stored: weights[name] for name, stored in self._renamed.items()}
        if self._moved:
            for name, tensor in self._undo_moves(weights).items():
                if self._is_used(name):
                    tensors[name] = tensor
        return tensors, [name for name in self._others if name not in tensors]

    def _undo_moves(self, weights: Arrays) -> Arrays:
        """Applies the inverse of `sanitize`, as a vector-Jacobian product. Returns a tensor for each of `_others`."""

        def move(*tensors: mx.array) -> list[mx.array]:
            sanitized = self._sanitize(self._zeros | dict(zip(self._others, tensors, strict=True)))
            return [sanitized[name] for name in self._moved]

        unshifted = [weights[name].astype(mx.float32) - self._shifts[name] for name in self._moved]
        _, tensors = mx.vjp(move, [self._zeros[name] for name in self._others], unshifted)
        return dict(zip(self._others, tensors, strict=True))

    def _is_used(self, name: str) -> bool:
        """Whether the model uses a stored tensor. Raises if `sanitize` does more than move it."""
        returned = self._round_trip.pop(name)  # Popped to free it, since it is as large as the weight.
        lowest, highest = mx.stack([returned.min(), returned.max()]).tolist()
        if lowest != highest or lowest not in (0, MARKER):
            raise ValueError(f"mlx-lm does more to {name} than rearrange it")
        return lowest == MARKER


def _dequantised_shapes(folder: Path, weights: Arrays) -> dict[str, tuple[int, ...]]:
    """The names and shapes that the files' tensors would have if they were not quantised."""
    unpacked = {(is_in_tower(name), within_block(name)): weight.shape for name, weight in weights.items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in stored_tensors(folder.glob("model*.safetensors")).items():
        if name.endswith("_proj_blocks"):  # MXFP4, which has two weights in a byte.
            experts, outputs, groups, size = tensor.shape
            shapes[name.removesuffix("_blocks")] = experts, 2 * groups * size, outputs
        elif PACKED.search(name) or tensor.dtype == "U32":
            name = PACKED.sub(".weight", name)
            shapes[name] = unpacked.get((is_in_tower(name), within_block(name)), tensor.shape)
        elif not QUANTISATION.search(name):
            shapes[name] = tensor.shape
    return shapes
