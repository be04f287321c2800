"""`backends/rounding.py` on MLX, and the working copy of a model's trained weights."""

import weakref
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from rlplug.backends.mlx.arrays import Arrays, flat
from rlplug.backends.rounding import DROPPED, Rounding, noise_terms


def rounded(name: str, weight: mx.array, dtype: mx.Dtype, rounding: Rounding, model_type: str = "") -> mx.array:
    """A weight in `dtype`, with the values that torch gives the one of this name. Gradients pass straight through."""
    dropped = DROPPED.get(str(dtype).removeprefix("mlx.core."))
    if rounding == "nearest" or dropped is None or weight.dtype == dtype:
        return weight.astype(dtype)
    weight = weight.astype(mx.float32)
    if model_type == "gpt2" and ".c_" in name and name.endswith(".weight"):  # transformers holds these transposed.
        terms = [term.T for term in noise_terms(name, weight.shape[::-1])]
    else:
        terms = noise_terms(name, weight.shape)
    constant, noise = mx.stop_gradient(weight), sum(map(mx.array, terms)) & dropped
    values = ((constant.view(mx.int32) + noise) & ~dropped).view(mx.float32)
    return (values + (weight - constant)).astype(dtype)


class WorkingCopy:
    """Sampling, scoring and training share it. An optimiser step makes new masters, which are rounded at first use."""

    def __init__(self, dtype: mx.Dtype, rounding: Rounding, names: Mapping[str, str], exempt: set[str]) -> None:
        """`names` has each weight's name in transformers. The `exempt` ones stay float32."""
        self._dtype, self._rounding, self._names, self._exempt = dtype, rounding, names, exempt
        self._copies: Arrays = {}
        self._made_from: dict[str, weakref.ref[mx.array]] = {}

    def of(self, model: Any) -> Any:
        """To take the place of the model's trainable parameters."""
        weights = flat(model.trainable_parameters())
        for name, master in weights.items():
            if master.dtype != self._dtype and name not in self._exempt:
                if name not in self._made_from or self._made_from[name]() is not master:
                    known_as = self._names.get(name, name)
                    self._copies[name] = rounded(known_as, master, self._dtype, self._rounding, model.model_type)
                    self._made_from[name] = weakref.ref(master)
                    mx.eval(self._copies[name])  # One at a time, so that only one weight's noise exists.
                weights[name] = self._copies[name]
        return tree_unflatten(list(weights.items()))

    def __deepcopy__(self, memo: Any) -> "WorkingCopy":
        return WorkingCopy(self._dtype, self._rounding, self._names, self._exempt)
