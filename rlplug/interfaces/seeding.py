"""All randomness is derived from keys, so a resumed run needs no generator's state."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def derive(*key: int | str) -> int:
    """A 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


@lru_cache(maxsize=64)
def epoch_order(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive(seed, "order", epoch)).permutation(size)
