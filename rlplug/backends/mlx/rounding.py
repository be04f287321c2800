"""Mixed precision on MLX: the optimiser moves float32 *masters*, and the model computes with a rounded *working copy*.

`backends/rounding.py` explains the rounding. `Transformer` has the working copy.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from rlplug.backends.mlx.arrays import Arrays, flat
from rlplug.backends.rounding import DROPPED, Rounding, noise_terms


def rounded(name: str, weight: mx.array, dtype: mx.Dtype, rounding: Rounding, model_type: str = "") -> mx.array:
    """`weight` in `dtype`, rounded exactly as torch rounds the weight of this name. Gradients pass straight through."""
    # `name` is transformers' name for the weight, and seeds the noise. `model_type` matters only for GPT-2.
    dropped_bits = DROPPED.get(str(dtype).removeprefix("mlx.core."))
    if rounding == "nearest" or dropped_bits is None or weight.dtype == dtype:
        return weight.astype(dtype)
    weight = weight.astype(mx.float32)
    if model_type == "gpt2" and ".c_" in name and name.endswith(".weight"):  # transformers holds these transposed.
        terms = [term.T for term in noise_terms(name, weight.shape[::-1])]
    elif weight.ndim >= 4:  # A tower's convolution, whose input channels come second in transformers.
        outputs, *kernel, inputs = weight.shape
        terms = [np.moveaxis(term, 1, -1) for term in noise_terms(name, [outputs, inputs, *kernel])]
    else:
        terms = noise_terms(name, weight.shape)
    noise = sum(mx.array(term) for term in terms) & dropped_bits
    constant = mx.stop_gradient(weight)
    values = ((constant.view(mx.int32) + noise) & ~dropped_bits).view(mx.float32)
    return (values + (weight - constant)).astype(dtype)  # The difference is zero, and carries the gradient.


class WorkingCopy:
    """The rounded weights that sampling, scoring and training share. A step's new masters are rounded at first use."""

    def __init__(self, dtype: mx.Dtype, rounding: Rounding, names: Mapping[str, str], exempt: set[str]) -> None:
        """`names` has each weight's name in transformers, which seeds its noise. The `exempt` weights stay float32."""
        self._dtype = dtype
        self._rounding = rounding
        self._names = names
        self._exempt = exempt
        self._copies: Arrays = {}
        self._made_from: dict[str, weakref.ref[mx.array]] = {}

    def of(self, model: Any) -> Any:
        """The model's trainable parameters, rounded, as a tree for `model.update`."""
        weights = flat(model.trainable_parameters())
        for name, master in weights.items():
            if master.dtype == self._dtype or name in self._exempt:
                continue
            is_current = name in self._made_from and self._made_from[name]() is master
            if not is_current:
                noise_name = self._names.get(name, name)
                self._copies[name] = rounded(noise_name, master, self._dtype, self._rounding, model.model_type)
                self._made_from[name] = weakref.ref(master)
                mx.eval(self._copies[name])  # One at a time, so that only one weight's noise is in memory.
            weights[name] = self._copies[name]
        return tree_unflatten(list(weights.items()))

    def __deepcopy__(self, memo: Any) -> "WorkingCopy":
        """A deep copy of the network leaves the copies out, and rounds its own masters."""
        return WorkingCopy(self._dtype, self._rounding, self._names, self._exempt)
