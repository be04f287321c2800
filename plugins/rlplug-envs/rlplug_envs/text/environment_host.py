"""The worker's side of `generator=environment`. As in TRL, an instance serves later episodes too."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from types import ModuleType
from typing import Any

from rlplug import RlplugError
from rlplug.toolkit import ToolCall, load_target, seed_globals, separate_global_generators
from rlplug_envs.hosting import then
from rlplug_envs.text.dialogue_host import named_rewards
from rlplug_envs.text.schemas import Schemas, schema_of
from rlplug_envs.text.tool_host import run_tool

LARGEST_ATTRIBUTE = 100_000


class Pool:
    """The instances of one environment."""

    def __init__(self, make: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._make, self._kwargs, self.free = make, kwargs, list[Any]()
        self.free.append(first := self.take())
        # From the class, since reading an instance's properties before its first reset may raise.
        methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if name[0] != "_"]
        tools = [name for name in methods if name not in ("reset", "get_reward")]
        if "reset" not in methods or not tools:
            raise RlplugError(
                f"{type(first).__name__} needs the method reset(**row), and at least one other public method as a tool."
            )
        self.schemas = {name: schema_of(name, getattr(first, name)) for name in tools}

    def take(self) -> Any:
        try:
            return self.free.pop()
        except IndexError:  # Another thread may take the last one between a look and the taking.
            return self._make(**deepcopy(self._kwargs))


class Host:
    def __init__(self, factories: dict[str, tuple[str, dict[str, Any]]]) -> None:
        separate_global_generators()
        modules: dict[str, ModuleType] = {}  # Environments from one file share its globals.
        self._pools = {name: Pool(load_target(env, modules), kwargs) for name, (env, kwargs) in factories.items()}
        self._episodes: dict[int, tuple[Any, Pool]] = {}

    def toolsets(self) -> dict[str, Schemas]:
        return {name: pool.schemas for name, pool in self._pools.items()}

    def reset(self, number: int, name: str, row: dict[str, Any], seed: int) -> Any:
        env = self._pools[name].take()
        seed_globals(seed)
        self._episodes[number] = env, self._pools[name]
        return then(env.reset(**row), _added_text)

    def run(self, number: int, call: ToolCall, seed: int, limit: int) -> Any:
        env, _ = self._episodes[number]
        return run_tool(getattr(env, call.name), call, seed, limit)

    def finish(self, number: int, seed: int) -> Any:
        seed_globals(seed)
        env, pool = self._episodes.pop(number)

        def release(reward: Any) -> tuple[dict[str, float], dict[str, Any]]:
            outcome = named_rewards(reward), _attributes(env)
            pool.free.append(env)
            return outcome

        return then(env.get_reward() if hasattr(env, "get_reward") else None, release)

    def close(self) -> None:
        self._episodes.clear()
        self._pools.clear()


def _added_text(given: Any) -> str:
    if not isinstance(given, str | None):
        raise RlplugError(f"it returned {given!r:.80}. Return text to add to the prompt, or None.")
    return given or ""


def _attributes(env: Any) -> dict[str, Any]:
    """Those that are plain data, for reward functions that take `environments`."""
    found = {}
    for name in (name for name in dir(env) if not name.startswith("__")):
        try:
            value = _plain(getattr(env, name))
            size = len(json.dumps(value, default=str))  # As the rollout files will hold it.
        except Exception:  # A method, a client, or a property that TRL would never read. A reward that does fails.
            continue
        if size <= LARGEST_ATTRIBUTE:
            found[name] = value
    return found


def _plain(value: Any) -> Any:
    """A copy without the user's classes. In JSON, tuples and numeric keys would no longer equal what they did."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if kind := next((kind for kind in (list, tuple, set, frozenset) if isinstance(value, kind)), None):
        return kind(map(_plain, value))
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))
