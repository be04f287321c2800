"""Samples the next step's groups in a thread, while this step's update runs."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlplug.interfaces.component import blame
from rlplug.interfaces.interrupts import in_background, pending
from rlplug.interfaces.types import Group
from rlplug.training.checkpoints import component_states
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState


class Overlap:
    """The sampler keeps the weights from before the update throughout, so the lag is one step and runs repeat."""

    def __init__(self, runtime: LiveRuntime, state: RunState) -> None:
        self._runtime, self._state = runtime, state
        self._ready: tuple[Future[list[Group]], RunState] | None = None
        self.states_before: dict[str, Any] = {}
        """Unless it is idle: by key, what components held before they began on the next step."""

    @property
    def idle(self) -> bool:
        """Whether the components' state is that of the last step, as a checkpoint needs it."""
        return self._ready is None

    def take(self) -> list[Group] | None:
        """This step's groups, if they were selected during the last. An error in that is this step's."""
        if self._ready is None:
            return None
        (selected, ahead), state, self._ready, self.states_before = self._ready, self._state, None, {}
        state.drawn, state.tokens, state.stopped = ahead.drawn, ahead.tokens, ahead.stopped
        state.samples, state.generated = ahead.samples, ahead.generated
        for name, value in ahead.metrics.take().items():
            state.metrics.mean(name, value)
        return selected.result()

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
        # The update runs the loss alone, so all other components are done with this step.
        done = {key: part for key, part in runtime.config.parts().items() if key.partition(".")[0] != "loss"}
        self.states_before = component_states(done)
        policies = {name: copy.copy(policy) for name, policy in state.policies.items()}  # At their present versions.
        ahead = replace(state, step=state.step + 1, policies=policies, metrics=Metrics(), ahead=True)
        ahead.begin()
        early = replace(runtime, _state=ahead)
        state.guard.updating = threading.current_thread()
        selected = in_background(lambda: select(early))
        yield
        with state.metrics.timer("wait"):
            wait([selected])
        state.guard.updating, self._ready = None, (selected, ahead)
        runtime.tasks = early.tasks
