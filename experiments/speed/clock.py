"""Adds up the seconds that a peer spends in each phase."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from job import Step


class Clock:
    def __init__(self, wait_for_device: Callable[[], object]) -> None:
        self.steps: list[Step] = []
        self._wait = wait_for_device
        self.begin_step()

    def begin_step(self) -> None:
        self.current: Step = defaultdict(float)
        self._start = self._now()

    def end_step(self) -> None:
        seconds = self._now() - self._start
        self.steps.append(self.current | {"step": seconds, "update": seconds - self.current["sample"]})
        self.begin_step()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        start = self._now()
        yield
        self.current["sample"] += self._now() - start

    def _now(self) -> float:
        self._wait()
        return time.perf_counter()
