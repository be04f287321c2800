"""Measures how long the trainer and the sampler wait for each other in an asynchronous run, and says what to change."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum

from rlplug.training.metrics import Metrics

logger = logging.getLogger(__name__)
NOTABLE_SHARE = 0.1
"""The share of the time from which waiting is worth a change."""
ADVICE_AFTER = 10
"""The step after which the advice is first given. It is repeated at the end."""


class Cause(Enum):
    """What the trainer waits for. The value is the advice."""

    SAMPLER = "The sampler needs more devices. If those that it has are not busy, raise trainer.max_lag."
    LONG_COMPLETIONS = "The longest completions outlast the lag: raise trainer.max_lag."
    WHOLE_ROLLOUTS = "The sampler needs more devices, unless each rollout mostly waits for its last few episodes."
    REWARDS = "The rewards are the slowest part: give them more workers."


class Balance:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sampling = 0
        """How many rollouts are being generated."""
        self._step_began = self._idle_since = time.perf_counter()
        self._sampler_idle = 0.0
        self._trainer_idle: dict[Cause, float] = defaultdict(float)
        self._steps = 0
        self._total_seconds = 0.0
        self._total_sampler_idle = 0.0
        self._total_trainer_idle: dict[Cause, float] = defaultdict(float)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Surrounds each rollout's generation, in any thread."""
        self._count_sampling(+1)
        try:
            yield
        finally:
            self._count_sampling(-1)

    def trainer_waited(self, cause: Cause, seconds: float) -> None:
        self._trainer_idle[cause] += seconds

    def end_step(self, metrics: Metrics) -> None:
        """Logs each side's share of the time since the last call."""
        now = self._count_sampling(0)
        with self._lock:
            sampler_idle, self._sampler_idle = self._sampler_idle, 0.0
        trainer_idle, self._trainer_idle = self._trainer_idle, defaultdict(float)
        seconds, self._step_began = now - self._step_began, now
        metrics.count("time/wait", sum(trainer_idle.values()))
        self._steps += 1
        if self._steps == 1:  # The first step fills the pipeline, which says nothing of the balance.
            return
        metrics.mean("time/trainer_idle_share", sum(trainer_idle.values()) / seconds)
        metrics.mean("time/sampler_idle_share", min(sampler_idle / seconds, 1.0))
        self._total_seconds += seconds
        self._total_sampler_idle += sampler_idle
        for cause, waited in trainer_idle.items():
            self._total_trainer_idle[cause] += waited
        if self._steps == ADVICE_AFTER:
            self._advise()

    def conclude(self) -> None:
        if self._total_seconds and self._steps != ADVICE_AFTER:
            self._advise()

    def _advise(self) -> None:
        trainer_shares = {cause: idle / self._total_seconds for cause, idle in self._total_trainer_idle.items()}
        logger.info("%s", advice(trainer_shares, self._total_sampler_idle / self._total_seconds))

    def _count_sampling(self, change: int) -> float:
        with self._lock:
            now = time.perf_counter()
            if not self._sampling:
                self._sampler_idle += now - self._idle_since
            self._idle_since = now
            self._sampling += change
            return now


def advice(trainer_shares: Mapping[Cause, float], sampler_share: float) -> str:
    """From the shares of the time in which the trainer waited for each cause, and in which the sampler had no work."""
    trainer_share = sum(trainer_shares.values())
    fact = f"The trainer waited {trainer_share:.0%} of the time, and the sampler {sampler_share:.0%}."
    if trainer_share >= NOTABLE_SHARE:
        return f"{fact} {max(trainer_shares, key=trainer_shares.__getitem__).value}"
    if sampler_share >= NOTABLE_SHARE:
        return f"{fact} The trainer needs more devices, and the sampler could spare some."
    return f"{fact} The sampler keeps up, so only more devices for the trainer would speed the run up."
