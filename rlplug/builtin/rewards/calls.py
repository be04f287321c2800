"""Calls a user's function, in this process or in a worker."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from rlplug.toolkit import Worker, WorkerError, explain, load_target


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    callbacks: tuple[str, ...] = ()
    """Names of keyword arguments that the function may call back. Their calls come back in the outcome."""


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    timed_out: bool = False
    called_back: list[tuple[str, Any, Any]] = field(default_factory=list)


class Caller:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        # One loop for all calls, since a function's clients bind to it; in a thread, since a notebook has its own.
        self._loop = asyncio.new_event_loop() if self.is_async else None

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        """An async function's calls run together, each within `timeout`."""
        outcomes = [Outcome() for _ in calls]
        if self._loop is None:
            for call, outcome in zip(calls, outcomes, strict=True):
                try:
                    outcome.value = _plain(self._start(call, outcome))
                except Exception as error:
                    outcome.error = explain(error)
            return outcomes

        async def together() -> None:
            await asyncio.gather(*(self._await(*pair, timeout) for pair in zip(calls, outcomes, strict=True)))

        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._loop.run_until_complete, together()).result()
        return outcomes

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()

    async def _await(self, call: Call, outcome: Outcome, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout or None) as limit:
                outcome.value = _plain(await self._start(call, outcome))
        except Exception as error:
            outcome.timed_out = limit.expired()
            outcome.error = None if outcome.timed_out else explain(error)

    def _start(self, call: Call, outcome: Outcome) -> Any:
        def recorder(callback: str) -> Callable[..., None]:
            def record(*args: Any, **kwargs: Any) -> None:
                name, value = (*args, *kwargs.values())
                outcome.called_back.append((callback, name, _plain(value)))

            return record

        offered = call.kwargs | {name: recorder(name) for name in call.callbacks}
        # It gets what it names, whatever the case of a column's header, and the rest only if it takes **kwargs.
        by_lower = {name.lower(): value for name, value in offered.items()}
        named = {
            name: offered.get(name, by_lower[name.lower()]) for name in self._parameters if name.lower() in by_lower
        }
        takes_rest = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return self._function(*call.args, **(offered | named if takes_rest else named))


class WorkerCaller:
    """A `Caller` in a worker, which is killed when a call hangs."""

    def __init__(self, target: str, warm_up: Call | None) -> None:
        self.worker = Worker(f"{__name__}:{warmed_up.__name__}", target, warm_up)
        self.is_async = bool(self.worker.call("__getattribute__", "is_async", timeout=60))

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        try:
            # An async function's calls time out one by one in the worker, so it gets longer to report that.
            return list(self.worker.call("run", calls, timeout, timeout=timeout + 5 * self.is_async))
        except WorkerError as error:
            return [Outcome(timed_out=True) if error.timed_out else Outcome(error=str(error))] * len(calls)

    def close(self) -> None:
        self.worker.close()


def warmed_up(target: str, warm_up: Call | None) -> Caller:
    caller = Caller(load_target(target))
    if warm_up is not None:
        caller.run([warm_up], 0)
    return caller


def _plain(value: Any) -> Any:
    """Tensors become lists, so that the trainer's process needs no framework to read them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
