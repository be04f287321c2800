"""Calls a user's function, in whichever process holds it.

Workers import this file, so it uses relative imports and the standard library alone: see `worker_main.py`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from .targets import explain, load_target


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The function gets those that it names, and the rest only if it takes `**kwargs`."""
    callbacks: tuple[str, ...] = ()
    """Names of keyword arguments that the function may call back. Their calls come back in the outcome."""


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    timed_out: bool = False
    called_back: list[tuple[str, Any, Any]] = field(default_factory=list)
    """The callback's name, and the name and value that it was given."""
    retries: int = 0


class Caller:
    """`WorkerPool` says what the arguments mean."""

    def __init__(self, function: str | Callable[..., Any], options: Mapping[str, Any], inputs: Collection[str]) -> None:
        loaded = load_target(function) if isinstance(function, str) else function
        self._function, self._options = _from_factory(loaded, options, inputs) or (loaded, options)
        self._parameters = inspect.signature(self._function).parameters
        self._names = {name.lower() for name in (*self._parameters, *inspect.signature(loaded).parameters)}
        self._takes_rest = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        self._loop: Any = None

    def describe(self) -> tuple[bool, list[str], list[str]]:
        """Whether the function is async, its parameters, and the options that it seems to have no use for."""
        return _is_async(self._function), list(self._parameters), self._stray_options()

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        """An async function's calls run together, each within `timeout`. The caller must limit any other's time."""
        if _is_async(self._function):
            return self._run_together(calls, timeout)
        outcomes = [Outcome() for _ in calls]
        for call, outcome in zip(calls, outcomes, strict=True):
            try:
                outcome.value = _plain(self._start(call, outcome))
            except (Exception, SystemExit) as error:
                outcome.error = explain(error)
        return outcomes

    def run_plain(self, calls: Sequence[dict[str, Any]], timeout: float) -> list[dict[str, Any]]:
        """`run` on dictionaries. To unpickle the trainer's classes, a worker would have to import rlplug."""
        return [vars(outcome) for outcome in self.run([Call(**call) for call in calls], timeout)]

    def close(self) -> None:
        if self._loop is not None and not self._loop.is_running():
            self._loop.close()

    def _stray_options(self) -> list[str]:
        """A function with `**kwargs` may read any, so there only what looks like a typo counts."""
        unnamed = [name for name in self._options if name.lower() not in self._names]
        return [name for name in unnamed if not self._takes_rest or get_close_matches(name, self._names, cutoff=0.8)]

    def _run_together(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        import asyncio  # It would double the time that a worker takes to start.

        async def one(call: Call) -> Outcome:
            outcome = Outcome()
            try:
                async with asyncio.timeout(timeout or None) as limit:
                    outcome.value = _plain(await self._start(call, outcome))
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                outcome.error = explain(error)
            return Outcome(timed_out=True) if limit.expired() else outcome

        async def together() -> list[Outcome]:
            return await asyncio.gather(*map(one, calls))

        # One loop serves all calls, since a function's clients bind to it. One that still runs is blocked for good.
        if self._loop is None or self._loop.is_running():
            self._loop = asyncio.new_event_loop()
        return list(self._loop.run_until_complete(together()))

    def _start(self, call: Call, outcome: Outcome) -> Any:
        def recorder(callback: str) -> Callable[..., None]:
            def record(*args: Any, **kwargs: Any) -> None:
                name, value = (*args, *kwargs.values())
                outcome.called_back.append((callback, name, _plain(value)))

            return record

        offered = {**call.kwargs, **self._options} | {name: recorder(name) for name in call.callbacks}
        # It gets what it names, whatever the case of a column's header, and the rest only if it takes **kwargs.
        by_lower = {name.lower(): value for name, value in offered.items()}
        named = {
            name: offered.get(name, by_lower[name.lower()]) for name in self._parameters if name.lower() in by_lower
        }
        return self._function(*call.args, **(offered | named if self._takes_rest else named))


def _from_factory(
    function: Callable[..., Any], options: Mapping[str, Any], inputs: Collection[str]
) -> tuple[Callable[..., Any], Mapping[str, Any]] | None:
    """If `function` is a factory: the function that it makes, and the options that are left for that."""
    parameters = inspect.signature(function).parameters.values()
    needs_only_options = all(
        x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        and x.name.lower() not in inputs
        and (x.name in options or x.default is not x.empty)
        for x in parameters
    )
    if not inputs or not needs_only_options or _is_async(function):
        return None
    own = {x.name: options[x.name] for x in parameters if x.name in options}
    made = function(**own)
    return (made, {name: value for name, value in options.items() if name not in own}) if callable(made) else None


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _plain(value: Any) -> Any:
    """Tensors become lists, so that the trainer's process needs no framework to read them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if inspect.isfunction(value):
        return f"<function {value.__qualname__}>"  # It could not be pickled, and the message should name it.
    return value.tolist() if hasattr(value, "tolist") else value
