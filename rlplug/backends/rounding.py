"""How float32 weights become 16-bit ones, apart from any framework.

An optimiser step of 1e-5 is far below half the gap between two bfloat16 numbers, so rounding to the nearest one gives
back the starting model for many steps. Unbiased rounding gives each weight a fixed random threshold within that gap: it
adds noise to the bits that will be dropped, and drops them. A weight that has moved 1% of the way to its neighbour then
takes that value in 1% of cases, and one that is already a 16-bit number stays as it is.

Below 6e-5, where float16's numbers are evenly spaced, what remains is rounded to the nearest multiple of 6e-8.
"""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.types import Floats

Rounding = Literal["unbiased", "nearest"]
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
"""The name of each precision in torch, MLX and model configs."""
DROPPED = {"bfloat16": 0xFFFF, "float16": 0x1FFF}
"""The bits of a float32 that each type has no room for."""


def noise_terms(name: str, shape: Sequence[int]) -> list[NDArray[np.int32]]:
    """A random vector along each axis, shaped to broadcast. A weight's noise is the low bits of their sum.

    That is uniform, and independent between any two weights, so the error of a matmul has the variance that noise
    drawn for each weight would give. It needs no memory, and depends only on the name and the index. Stored runs
    resume with it, so it must never change.
    """
    terms: list[NDArray[np.int32]] = []
    for axis, size in enumerate(shape):
        if size > 1:  # Frameworks put axes of one element in different places.
            stream = hashlib.shake_128(f"{name}/{len(terms)}".encode()).digest(2 * size)
            along_axis = [size if other == axis else 1 for other in range(len(shape))]
            terms.append(np.frombuffer(stream, "<u2").astype(np.int32).reshape(along_axis))
    return terms or [term[:1].reshape(shape) for term in noise_terms(name, [2])]


def rounded_values(name: str, weight: Floats, dtype: str, rounding: Rounding) -> Floats:
    """As float32, since NumPy has no bfloat16. The frameworks' own versions are held equal to this one."""
    if dtype not in DROPPED:
        return weight
    bits, dropped = np.ascontiguousarray(weight, np.float32).view(np.int32), DROPPED[dtype]
    if rounding == "unbiased":
        bits = (bits + (sum(noise_terms(name, weight.shape)) & dropped)) & ~dropped
    elif dtype == "bfloat16":
        bits = (bits + (dropped >> 1) + ((bits >> 16) & 1)) & ~dropped  # A tie goes to the even neighbour.
    values: Floats = bits.view(np.float32)
    return values.astype(np.float16).astype(np.float32) if dtype == "float16" else values
