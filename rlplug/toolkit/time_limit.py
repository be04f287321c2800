"""Interrupts users' code on the main thread, where it cannot be killed as a worker can."""

import inspect
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, TypeVar

from rlplug.interfaces.interrupts import SIGNALS, poll

T = TypeVar("T")
LONGEST_SECONDS = 1e6
"""What a longer limit, or an infinite one, is cut to. Timers, locks and sockets overflow not far above it."""
_GRACE_SECONDS = 0.5


class Expired(BaseException):
    """Not an Exception, so that the handlers of the interrupted code let it through."""


def interruptibly(work: Callable[[], T], seconds: float) -> T:
    """The result of `work`. It raises `Expired` after `seconds`, unless they are 0, and ends with the run on a signal.

    That holds even if `work` swallows the exception, as a bare `except:` does.
    """
    with ExitStack() as stack:
        interrupter = _Interrupter(inspect.currentframe(), stack)
        for number in SIGNALS:
            interrupter.follow(number)
        if seconds:
            interrupter.set_alarm(min(seconds, LONGEST_SECONDS))
        try:
            interrupter.working = True
            poll()
            result = work()
        finally:
            interrupter.working = False
    if interrupter.cause is not None:
        raise interrupter.cause
    return result


class _Interrupter:
    def __init__(self, caller: FrameType | None, undo: ExitStack) -> None:
        self.working = False
        self.cause: BaseException | None = None
        self._caller, self._undo = caller, undo

    def follow(self, number: int) -> None:
        """The run's own handler only notes a signal, for the next `poll`. Code that hangs would never get there."""
        if not callable(noting := signal.getsignal(number)):
            return

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                noting(number, frame)
                if self.working:
                    poll()
            except KeyboardInterrupt as interrupt:
                if self.working:
                    self.cause = interrupt
                    self.set_alarm(_GRACE_SECONDS)
                raise

        self._undo.callback(signal.signal, number, signal.signal(number, handle))

    def set_alarm(self, seconds: float) -> None:
        self._undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._ring))
        self._undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, seconds, _GRACE_SECONDS)

    def _ring(self, number: int, frame: FrameType | None) -> None:
        if not self.working or frame is self._caller:
            return
        if self.cause is None:
            self.cause = Expired()
        else:
            # The last exception was swallowed. A tracer raises another at the next line that runs, which is within
            # the `except` clause, and so beyond its reach.
            self._undo.callback(sys.settrace, sys.gettrace())
            while frame is not None and frame is not self._caller:
                frame.f_trace, frame = self._trace, frame.f_back
            sys.settrace(lambda *_: None)
        raise self.cause

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and self.cause is not None:
            raise self.cause
        return self._trace
