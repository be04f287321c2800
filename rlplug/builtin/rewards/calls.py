"""Loads a user's function and calls it, in whichever process this runs."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from rlplug import RlplugError, unknown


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


def load(target: str) -> Callable[..., Any]:
    """From `FILE.py:NAME` or `module:NAME`."""
    source, _, name = target.rpartition(":")
    if source.endswith(".py"):
        file = Path(source).expanduser().resolve()
        sys.path.append(str(file.parent))  # For the modules beside it.
        spec = spec_from_file_location(f"rlplug_user_{file.stem}", file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = import_module(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise unknown(f"function in {source}:", name, (key for key, item in vars(module).items() if callable(item)))
    return function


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


def explain(error: BaseException) -> str:
    """The error, and the line of the user's code that it came from."""
    if isinstance(error, RlplugError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__ and f.filename[0] != "<"]
    own = [
        frame for frame in frames if "site-packages" not in frame.filename and "rlplug/builtin" not in frame.filename
    ]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def _plain(value: Any) -> Any:
    """Tensors become lists, so that the trainer's process needs no framework to read them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
