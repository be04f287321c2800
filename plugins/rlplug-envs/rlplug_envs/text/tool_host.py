"""The worker's side: the user's tool functions."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from rlplug.toolkit import ToolCall, load_target, seed_globals, separate_global_generators
from rlplug_envs.text.schemas import ONLY_TOOLSET, Schemas, schema_of

TOLD = (Exception, SystemExit, asyncio.CancelledError)
"""The model's arguments may be the cause of these, so the model hears of them."""


class Host:
    def __init__(self, targets: list[str]) -> None:
        separate_global_generators()
        modules: dict[str, ModuleType] = {}  # Tools from one file share its globals.
        self._functions = {target.rpartition(":")[2]: load_target(target, modules) for target in targets}
        self._schemas = {name: schema_of(name, function) for name, function in self._functions.items()}

    def toolsets(self) -> dict[str, Schemas]:
        return {ONLY_TOOLSET: self._schemas}

    def run(self, episode: int, call: ToolCall, seed: int, limit: int) -> Any:
        return run_tool(self._functions[call.name], call, seed, limit)

    def close(self) -> None:
        pass


def run_tool(function: Callable[..., Any], call: ToolCall, seed: int, limit: int) -> Any:
    """The result or the error as text, and whether it is the result. At most `limit` characters are sent."""

    def succeeded(result: Any) -> tuple[str, bool]:
        return (result if isinstance(result, str) else _text(result))[:limit], True

    def failed(error: BaseException) -> tuple[str, bool]:
        return f"{type(error).__name__}: {error}"[:limit], False

    async def later(result: Awaitable[Any]) -> tuple[str, bool]:
        try:
            return succeeded(await result)
        except TOLD as error:
            return failed(error)

    seed_globals(seed)
    try:
        result = function(**call.arguments)
        return later(result) if inspect.isawaitable(result) else succeeded(result)
    except TOLD as error:
        return failed(error)


def _text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
