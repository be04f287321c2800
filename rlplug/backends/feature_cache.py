"""Keeps a vision tower's output for each image, so that sampling, scoring, the reference and training share one run.

The step's own images stay, up to a share of the host's memory. Those of earlier steps stay within a small budget, so
that evaluations and further epochs of a small data set cost no tower.
"""

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from rlplug.backends.memory.devices import host_memory
from rlplug.interfaces.images import Image

KEPT_BYTES = 2**29
"""The most that stays from one step to the next."""
STEP_SHARE = 1 / 4
"""The share of the host's free memory that a step may fill. An evaluation may go through thousands of images."""


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Features = TypeVar("Features", bound=Sized)


class FeatureCache(Generic[Features]):
    """Evicts the least recently used image first. Threads may share it, as they do under `trainer.overlap`."""

    def __init__(self, kept_bytes: float = KEPT_BYTES, step_bytes: float | None = None) -> None:
        self._kept_bytes = kept_bytes
        self._step_bytes = step_bytes or max(STEP_SHARE * host_memory().free, kept_bytes)
        self._features: dict[str, Features] = {}
        """By the image's hash, the least recently used first."""
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, image: Image, compute: Callable[[Image], Features]) -> Features:
        with self._lock:
            features = self._features.pop(image.hash, None)
            if features is None:
                features = compute(image)
                self.nbytes += features.nbytes
            self._features[image.hash] = features
            self._shrink_to(self._step_bytes)
            return features

    def put(self, image: Image, features: Features) -> None:
        self.get(image, lambda _: features)

    def __contains__(self, digest: str) -> bool:
        return digest in self._features

    def end_step(self) -> None:
        with self._lock:
            self._shrink_to(self._kept_bytes)

    def clear(self) -> None:
        with self._lock:
            self._shrink_to(0)

    def _shrink_to(self, size: float) -> None:
        while self.nbytes > size:
            oldest = next(iter(self._features))
            self.nbytes -= self._features.pop(oldest).nbytes

    def __reduce__(self) -> tuple[type, tuple[float, float]]:
        """A copy starts empty, since it belongs to a copy of the weights."""
        return FeatureCache, (self._kept_bytes, self._step_bytes)
