"""In a worker, gives each of several calls global generators of its own, so that users' code repeats and resumes."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

_OWN: ContextVar[dict[type, Any]] = ContextVar("generators")
_SEED_SHARED: tuple[Callable[[int], None], ...] = random.seed, np.random.seed


def separate_global_generators() -> None:
    """Call it before users' code is imported, since that may bind the functions by name."""
    for module, cls in ((random, random.Random), (np.random, np.random.RandomState)):
        for name, function in list(vars(module).items()):
            if isinstance(getattr(function, "__self__", None), cls) and not name.startswith("_"):
                setattr(module, name, _dispatching(function, cls, name))


def seed_globals(seed: int) -> None:
    """`random` and `numpy.random`, for the present call."""
    _OWN.set({random.Random: random.Random(seed), np.random.RandomState: np.random.RandomState(seed % 2**32)})
    for seed_shared, value in zip(_SEED_SHARED, (seed, seed % 2**32), strict=True):
        seed_shared(value)  # Some libraries reach past the functions.


def _dispatching(shared: Callable[..., Any], cls: type, name: str) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        own = _OWN.get(None)
        return (shared if own is None else getattr(own[cls], name))(*args, **kwargs)

    return draw
