"""The run's policies and critics, with what the core must know of their weights."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.learners import Critic, Learner, Policy
from rlplug.interfaces.networks import Network, Objective, Optimizer
from rlplug.interfaces.types import Floats, Turn


@dataclass
class WeightsGuard:
    """Shared by all the learners of a run."""

    updating: threading.Thread | None = None
    """Under `trainer.overlap`, the thread that changes the weights while another selects the next step's groups."""
    torn: bool = False
    """An optimiser's step has begun and not ended, so the weights belong to no version."""

    def check_access(self) -> None:
        if self.updating not in (None, threading.current_thread()):
            raise RlplugError(
                "A component uses a policy or a critic while it selects or rewards turns, and an update is changing "
                "the weights then. Set trainer.overlap=false."
            )

    def watch(self, optimizer: Optimizer) -> None:
        """A step can fail halfway, as when memory runs out for the moments."""
        step = optimizer.step

        def watched(lr: float, gradient_scale: float) -> None:
            self.torn = True
            step(lr, gradient_scale)
            self.torn = False

        optimizer.step = watched  # type: ignore[method-assign]


@dataclass
class _Guarded(Learner):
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


@dataclass
class GuardedPolicy(_Guarded, Policy):
    pass


@dataclass
class GuardedCritic(_Guarded, Critic):
    pass
