"""Samples the next step's groups in a thread, while this step's update runs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rlplug.interfaces.component import blame
from rlplug.interfaces.interrupts import in_background, pending
from rlplug.interfaces.types import Group
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState


class Overlap:
    """The sampler keeps the weights from before the update throughout, so the lag is one step and runs repeat."""

    def __init__(self, runtime: LiveRuntime, state: RunState) -> None:
        self._runtime, self._state = runtime, state
        self._ready: tuple[list[Group], RunState] | None = None

    @property
    def idle(self) -> bool:
        """Whether the components' state is that of the last step, as a checkpoint needs it."""
        return self._ready is None

    def take(self) -> list[Group] | None:
        """This step's groups, if they were selected during the last."""
        if self._ready is None:
            return None
        (groups, ahead), state, self._ready = self._ready, self._state, None
        state.drawn, state.tokens, state.stopped = ahead.drawn, ahead.tokens, ahead.stopped
        state.samples, state.generated = ahead.samples, ahead.generated
        for name, value in ahead.metrics.take().items():
            state.metrics.mean(name, value)
        return groups

    @contextmanager
    def selecting(self, select: Callable[[LiveRuntime], list[Group]]) -> Iterator[None]:
        runtime, state, trainer = self._runtime, self._state, self._runtime.config.trainer
        # Nothing is under way across a checkpoint, so it need not hold half a step.
        saving = trainer.checkpoint_every and state.step % trainer.checkpoint_every == 0
        if not trainer.overlap or saving or state.is_over(trainer) or pending():
            yield
            return
        with blame(runtime.config.sampler), state.metrics.timer("refresh"):
            runtime.config.sampler.refresh(runtime)
        policies = {name: copy.copy(policy) for name, policy in state.policies.items()}  # At their present versions.
        ahead = replace(state, step=state.step + 1, policies=policies, metrics=Metrics(), ahead=True)
        ahead.begin()
        early = replace(runtime, _state=ahead)
        selected = in_background(lambda: select(early))
        yield
        with state.metrics.timer("wait"):
            self._ready = selected.result(), ahead
        runtime.tasks = early.tasks
