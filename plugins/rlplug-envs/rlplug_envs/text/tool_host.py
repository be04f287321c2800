"""The worker's side: the user's tool functions."""

import asyncio
import inspect
import json
from types import ModuleType
from typing import Any

from rlplug.toolkit import load_target
from rlplug_envs.hosting import seed_globals
from rlplug_envs.text.schemas import schema_of
from rlplug_envs.text.tool_calls import ToolCall


class Host:
    def __init__(self, targets: list[str]) -> None:
        modules: dict[str, ModuleType] = {}  # Tools from one file share its globals.
        self._functions = {target.rpartition(":")[2]: load_target(target, modules) for target in targets}
        self._schemas = {name: schema_of(name, function) for name, function in self._functions.items()}
        self._loop = asyncio.new_event_loop()  # One for all calls, since a function's clients bind to it.

    def schemas(self) -> dict[str, dict[str, Any]]:
        return self._schemas

    def run(self, call: ToolCall, seed: int, limit: int) -> tuple[str, bool]:
        """The result or the error as text, and whether it is the result. At most `limit` characters are sent."""
        seed_globals(seed)
        try:
            result = self._functions[call.name](**call.arguments)
            if inspect.isawaitable(result):
                result = self._loop.run_until_complete(result)
            return (result if isinstance(result, str) else _text(result))[:limit], True
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # The model's arguments may be the cause, so the model hears of it.
            return f"{type(error).__name__}: {error}"[:limit], False

    def close(self) -> None:
        self._loop.close()


def _text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
