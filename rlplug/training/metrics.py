"""Collects one step's metrics. `runtime.log` and `runtime.count` write here, and `api/steps.py` takes the result."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

logger = logging.getLogger(__name__)


def recordable(measured: Mapping[str, float]) -> dict[str, float]:
    """The finite values, in their order. Each of the others is named in a warning."""
    finite = {}
    for name, value in measured.items():
        if math.isfinite(value):
            finite[name] = value
        else:
            logger.warning("The metric '%s' is %s, so it is not recorded.", name, value)
    return finite


class Metrics:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def mean(self, name: str, value: float, weight: float = 1.0) -> None:
        """Adds a value to the weighted mean called `name`."""
        self._sums[name] += float(value) * weight
        self._weights[name] += weight

    def count(self, name: str, amount: float = 1) -> None:
        """Adds an amount to the sum called `name`."""
        self._sums[name] += float(amount)

    def add(self, other: "Metrics") -> None:
        """Adds all that `other` holds, as if it had been logged here."""
        for name, total in other._sums.items():
            self._sums[name] += total
        for name, weight in other._weights.items():
            self._weights[name] += weight

    def discard(self, name: str) -> None:
        self._sums.pop(name, None)

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Adds the seconds that the block takes to `time/NAME`."""
        start = time.perf_counter()
        yield
        self.count(f"time/{name}", time.perf_counter() - start)

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {"sums": dict(self._sums), "weights": dict(self._weights)}

    def load_state_dict(self, state: dict[str, dict[str, float]]) -> None:
        self._sums = defaultdict(float, state["sums"])
        self._weights = defaultdict(float, state["weights"])

    def take(self) -> dict[str, float]:
        """Returns all that was logged since the last call. A sum has no weights, so it is divided by 1."""
        sums, self._sums = self._sums, defaultdict(float)  # Swapped first, since another thread may be logging.
        weights, self._weights = self._weights, defaultdict(float)
        return {name: total / (weights.get(name) or 1) for name, total in sums.copy().items()}
