"""The base of rewards that call a function which may raise or hang."""

import logging
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplug import Reward, RlplugError, Runtime, Turn, option
from rlplug.builtin.rewards.calls import Call, Caller, Outcome, WorkerCaller
from rlplug.toolkit import explain, load_target, name_tasks

logger = logging.getLogger(__name__)
MAX_TIMEOUTS_IN_A_ROW = 16
TIMED_OUT = object()


@dataclass
class TimedReward(Reward, ABC):
    may_change = ("timeout",)

    timeout: float = option(120.0, at_least=0)
    """Seconds for one call. With 0 there is no limit, and no worker process."""
    _runner: WorkerCaller | Caller | None = field(default=None, init=False, repr=False)
    _unscored_in_a_row: int = field(default=0, init=False, repr=False)

    @abstractmethod
    def target(self) -> str | Callable[..., Any]:
        """A function's place, to run it in a worker process, or the function, to run it here."""

    def warm_up(self) -> Call | None:
        """A call made before the clock starts."""
        return None

    def setup(self, runtime: Runtime) -> None:
        self._started()

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None

    def call(self, calls: Sequence[Call], turns: Sequence[Sequence[Turn]], runtime: Runtime) -> list[Any]:
        """The value of each call, about the turns beside it, or TIMED_OUT. An exception ends the run."""
        batches = [calls] if self._started().is_async else [[call] for call in calls]
        outcomes = (outcome for batch in batches for outcome in self._run(batch))
        return [self._value(outcome, about, runtime) for outcome, about in zip(outcomes, turns, strict=True)]

    def called_back(self, callback: str, name: str, value: Any, turns: Sequence[Turn], runtime: Runtime) -> None:
        """Handles one use of a callback that a call offered."""

    def _value(self, outcome: Outcome, turns: Sequence[Turn], runtime: Runtime) -> Any:
        if outcome.error is not None:
            message = f"The reward '{self.label}' failed on {name_tasks(turns)}: {outcome.error}"
            if all(turn.task.answer is None for turn in turns):
                message += "\nIt was given no answers. If it needs them, name their column in task.answer_key."
            raise RlplugError(message)
        for callback, name, value in outcome.called_back:
            self.called_back(callback, name, value, turns, runtime)
        before = self._unscored_in_a_row
        self._unscored_in_a_row = before + len(turns) if outcome.timed_out else 0
        if outcome.timed_out:
            what = f"The reward '{self.label}' took over {self.timeout:g} s on {name_tasks(turns)}"
            if before >= MAX_TIMEOUTS_IN_A_ROW:
                raise RlplugError(f"{what}, again and again. Mend it, or raise {self.config_key}.timeout.")
            logger.warning("%s, and gives no score there.", what)
            runtime.count(f"reward/{self.label}/timeouts")
            for turn in turns:
                turn.reward_failed = True
        return TIMED_OUT if outcome.timed_out else outcome.value

    def _started(self) -> WorkerCaller | Caller:
        if self._runner is None or (isinstance(self._runner, WorkerCaller) and not self._runner.worker.alive):
            target = self.target()
            try:
                if isinstance(target, str) and self.timeout:
                    self._runner = WorkerCaller(target, self.warm_up())
                else:
                    self._runner = Caller(load_target(target) if isinstance(target, str) else target)
            except Exception as error:
                raise RlplugError(f"The reward '{self.label}' cannot load {target}: {explain(error)}") from error
        return self._runner

    def _run(self, calls: Sequence[Call]) -> list[Outcome]:
        runner, on_main_thread = self._started(), threading.current_thread() is threading.main_thread()
        if isinstance(runner, WorkerCaller) or runner.is_async or not on_main_thread:
            return runner.run(calls, self.timeout)
        # A function object stays in this process, where only a signal can interrupt it.
        previous = signal.signal(signal.SIGALRM, _expire)
        try:
            signal.setitimer(signal.ITIMER_REAL, self.timeout)
            return runner.run(calls, self.timeout)
        except _Expired:
            return [Outcome(timed_out=True)]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)


class _Expired(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def _expire(*_: object) -> None:
    raise _Expired
