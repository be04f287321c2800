"""The worker's side of `generator=environment`. As in TRL, an instance serves later episodes too."""

import inspect
import json
from copy import deepcopy
from typing import Any

from rlplug import RlplugError
from rlplug.toolkit import ToolCall, load_target, seed_globals, separate_global_generators
from rlplug_envs.hosting import then
from rlplug_envs.text.dialogue_host import named_rewards
from rlplug_envs.text.schemas import schema_of
from rlplug_envs.text.tool_host import run_tool

LARGEST_ATTRIBUTE = 100_000


class Host:
    def __init__(self, env: str, kwargs: dict[str, Any]) -> None:
        separate_global_generators()
        self._make, self._kwargs = load_target(env), kwargs
        self._free, self._episodes = [first := self._make(**deepcopy(kwargs))], dict[int, Any]()
        # From the class, since reading an instance's properties before its first reset may raise.
        methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if name[0] != "_"]
        tools = [name for name in methods if name not in ("reset", "get_reward")]
        if "reset" not in methods or not tools:
            raise RlplugError("it needs the method reset(**row), and at least one other public method as a tool.")
        self._schemas = {name: schema_of(name, getattr(first, name)) for name in tools}

    def schemas(self) -> dict[str, dict[str, Any]]:
        return self._schemas

    def reset(self, number: int, row: dict[str, Any], seed: int) -> Any:
        try:
            env = self._free.pop()
        except IndexError:  # Another thread may take the last one between a look and the taking.
            env = self._make(**deepcopy(self._kwargs))
        seed_globals(seed)
        self._episodes[number] = env
        return then(env.reset(**row), _added_text)

    def run(self, number: int, call: ToolCall, seed: int, limit: int) -> Any:
        return run_tool(getattr(self._episodes[number], call.name), call, seed, limit)

    def finish(self, number: int, seed: int) -> Any:
        seed_globals(seed)
        env = self._episodes.pop(number)

        def release(reward: Any) -> tuple[dict[str, float], dict[str, Any]]:
            outcome = named_rewards(reward), _attributes(env)
            self._free.append(env)
            return outcome

        return then(env.get_reward() if hasattr(env, "get_reward") else None, release)

    def close(self) -> None:
        self._episodes.clear()
        self._free.clear()


def _added_text(given: Any) -> str:
    if not isinstance(given, str | None):
        raise RlplugError(f"it returned {given!r:.80}. Return text to add to the prompt, or None.")
    return given or ""


def _attributes(env: Any) -> dict[str, Any]:
    """Those that JSON holds, for reward functions that take `environments`."""
    found = {}
    for name in (name for name in dir(env) if not name.startswith("__")):
        try:
            text = json.dumps(getattr(env, name), default=lambda value: value.tolist())
        except (AttributeError, TypeError, ValueError):  # A method, a client or the like.
            continue
        if len(text) <= LARGEST_ATTRIBUTE:
            found[name] = json.loads(text)
    return found
