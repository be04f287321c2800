"""The run's policies and critics, guarded so that nothing reads or saves weights which an update is changing."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.learners import Critic, Learner, Policy
from rlplug.interfaces.networks import Network, Objective
from rlplug.interfaces.types import Floats, Turn


@dataclass
class WeightsGuard:
    """Records whether an update is changing the weights, or has left them half changed. A run's learners share one."""

    owner: threading.Thread | None = None
    """In asynchronous training, the thread that changes the weights while others generate and reward turns."""
    torn: bool = False
    """Whether an optimiser step or an edit began and did not finish. Such half-updated weights must not be saved."""

    @property
    def is_free(self) -> bool:
        """Whether this thread may use the weights."""
        return self.owner in (None, threading.current_thread())

    def check_access(self) -> None:
        """Raises `RlplugError` if another thread may be updating the weights."""
        if not self.is_free:
            raise RlplugError(
                "A component uses a policy, a critic or a teacher while it generates or rewards turns, and an update "
                "may be changing the weights then. Set trainer.max_lag=0 and trainer.overlap=false."
            )


@dataclass
class GuardedLearner(Learner):
    """A learner that consults the guard before each pass, and tells it of each change of its weights."""

    _guard: WeightsGuard = field(kw_only=True)

    def outputs(self, network: Network, turns: Sequence[Turn]) -> dict[str, dict[Turn, Floats]]:
        self._guard.check_access()
        return super().outputs(network, turns)

    def update(
        self,
        turns: Sequence[Turn],
        objective: Callable[[Sequence[Turn]], Objective],
        source: str,
        together: Sequence[Sequence[Turn]] | None = None,
    ) -> dict[str, float]:
        self._guard.check_access()
        return super().update(turns, objective, source, together)

    def project_gradient(
        self, turns: Sequence[Turn], objective: Callable[[Sequence[Turn]], Objective], size: int = 4096, seed: int = 0
    ) -> Floats:
        self._guard.check_access()
        return super().project_gradient(turns, objective, size, seed)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        self._guard.check_access()
        was_torn = self._guard.torn  # A frozen copy moves within its policy's step.
        # A step can fail halfway, as when memory runs out for AdamW's moments. `torn` then stays set.
        self._guard.torn = True
        yield
        self._guard.torn = was_torn


@dataclass
class GuardedPolicy(GuardedLearner, Policy):
    """The class of a run's policies."""


@dataclass
class GuardedCritic(GuardedLearner, Critic):
    """The class of a run's critics."""
