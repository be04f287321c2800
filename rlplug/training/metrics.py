"""Collects one step's numbers."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Metrics:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def mean(self, name: str, value: float, weight: float = 1.0) -> None:
        self._sums[name] += float(value) * weight
        self._weights[name] += weight

    def count(self, name: str, amount: float = 1) -> None:
        self._sums[name] += float(amount)

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.count(f"time/{name}", time.perf_counter() - start)

    def take(self) -> dict[str, float]:
        """All that was logged since the last call."""
        taken = {name: total / (self._weights.get(name) or 1) for name, total in self._sums.items()}
        self._sums.clear()
        self._weights.clear()
        return taken
