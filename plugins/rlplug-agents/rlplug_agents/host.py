"""The worker's side: the user's agent."""

import asyncio
import inspect
from collections.abc import Awaitable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from rlplug import Task
from rlplug.toolkit import load_target, seed_globals, separate_global_generators


class Host:
    def __init__(self, target: str, kwargs: dict[str, Any]) -> None:
        separate_global_generators()
        self._function, self._kwargs = load_target(target), kwargs
        inspect.signature(self._function).bind("task", "base_url", **kwargs)

    def play(self, task: Task, base_url: str, seed: int) -> dict[str, float] | str | None:
        """Its rewards by name, or what it returned in their place.

        An async agent has an event loop of its own, so that one which blocks holds up no other.
        """
        seed_globals(seed)
        result = self._function(task, base_url, **self._kwargs)
        if inspect.isawaitable(result):
            result = asyncio.run(_awaited(result))
        if result is None:
            return None
        named = result if isinstance(result, Mapping) else {"agent": result}
        if not all(isinstance(value, Real | np.bool_) for value in named.values()):
            return f"{result!r:.80}"
        return {str(name): float(value) for name, value in named.items()}


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
