"""The hosts: objects that hold and call users' environments and tools, in a text generator's worker subprocess.

A *target* names a user's class or function, as FILE.py:NAME or module:NAME.

Each method for an episode takes that episode's number first. Any function of the user's may be `async`, and then the
method returns a coroutine, which the worker awaits.

Error messages here start in lower case, since `hosting.py` prefixes them: "The environment X failed in step: ...".
"""

import asyncio
import inspect
import json
import math
from collections import UserDict
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np

from rlplug import RlplugError, Task
from rlplug.toolkit import (
    ToolCall,
    cut_text,
    is_image_part,
    load_target,
    read_image,
    read_messages,
    seed_globals,
    with_its_images,
    with_own_random_state,
)
from rlplug_envs.text.chains import Messages
from rlplug_envs.text.schemas import ONLY_TOOLSET, Schemas, schema_of

TOOL_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""The model's arguments may be the cause of these, so they go back to the model as text."""
LARGEST_ATTRIBUTE = 100_000
"""In characters of JSON. A larger attribute of an environment is not copied for the reward functions."""
_IMAGE_PART_FIELDS = {"type", "image", "image_url", "source", "data", "mimeType", "detail"}
"""Those of TRL's, OpenAI's, Anthropic's and MCP's parts."""


class DialogueHost:
    """For `generator=dialogue`: a new instance of the user's environment for each episode."""

    def __init__(self, env: str, kwargs: dict[str, Any]) -> None:
        self._make = load_target(env)
        self._kwargs = kwargs
        self._instances: dict[int, Any] = {}

    def reset(self, episode: int, task: Task, seed: int) -> Any:
        """The opening messages, or None."""
        seed_globals(seed)
        env = self._make(**deepcopy(self._kwargs))
        if not hasattr(env, "step"):
            raise RlplugError("it has no method step(reply). Give a class that has one.")
        self._instances[episode] = env
        if not hasattr(env, "reset"):
            return None
        return _convert(env.reset(task, seed), _read_opening)

    def step(self, episode: int, reply: str, seed: int) -> Any:
        """The response, or None if the episode is over, and the rewards by name."""
        seed_globals(seed)
        return _convert(self._instances[episode].step(reply), _read_step)

    def finish(self, episode: int, seed: int) -> Any:
        """The final rewards by name."""
        seed_globals(seed)
        env = self._instances.pop(episode)
        if not hasattr(env, "finish"):
            return {}
        return _convert(env.finish(), _read_rewards)

    def close(self) -> None:
        # Unfinished episodes leave instances behind. Dropping them calls their finalisers before the process is killed.
        self._instances.clear()


class ToolHost:
    """For `generator=tools`: the user's functions."""

    def __init__(self, targets: list[str]) -> None:
        modules: dict[str, ModuleType] = {}  # Tools from one file share its globals.
        # `Tools.check` has refused two functions of the same name.
        self._functions = {target.rpartition(":")[2]: load_target(target, modules) for target in targets}
        self._schemas = {name: schema_of(name, function) for name, function in self._functions.items()}

    def toolsets(self) -> dict[str, Schemas]:
        return {ONLY_TOOLSET: self._schemas}

    def run(self, episode: int, call: ToolCall, seed: int, max_chars: int) -> Any:
        return _run_tool(self._functions[call.name], call, seed, max_chars)

    def close(self) -> None:
        pass


class EnvironmentHost:
    """For `generator=environment`: classes written for TRL. As there, an instance serves later episodes too."""

    def __init__(self, factories: dict[str, tuple[str, dict[str, Any]]]) -> None:
        modules: dict[str, ModuleType] = {}  # Environments from one file share its globals.
        self._pools = {}
        for name, (target, kwargs) in factories.items():
            self._pools[name] = _InstancePool(load_target(target, modules), kwargs)
        self._instances: dict[int, tuple[Any, _InstancePool]] = {}

    def toolsets(self) -> dict[str, Schemas]:
        return {name: pool.schemas for name, pool in self._pools.items()}

    def reset(self, episode: int, name: str, row: dict[str, Any], seed: int) -> Any:
        """The text to add to the prompt."""
        pool = self._pools[name]
        env = pool.take()
        self._instances[episode] = (env, pool)
        seed_globals(seed)
        return _convert(env.reset(**row), _read_added_text)

    def run(self, episode: int, call: ToolCall, seed: int, max_chars: int) -> Any:
        env, _ = self._instances[episode]
        return _run_tool(getattr(env, call.name), call, seed, max_chars)

    def finish(self, episode: int, seed: int) -> Any:
        """The rewards by name, and the instance's attributes."""
        seed_globals(seed)
        env, pool = self._instances.pop(episode)

        def release(reward: Any) -> tuple[dict[str, float], dict[str, Any]]:
            rewards = _read_rewards(reward)
            attributes = _plain_attributes(env)
            pool.free.append(env)
            return rewards, attributes

        reward = env.get_reward() if hasattr(env, "get_reward") else None
        return _convert(reward, release)

    def close(self) -> None:
        self._instances.clear()
        self._pools.clear()


class _InstancePool:
    """The idle instances of one environment, and the schemas of its tools."""

    def __init__(self, make: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._make = make
        self._kwargs = kwargs
        first = make(**deepcopy(kwargs))
        self.free = [first]
        # Methods are listed from the class, since reading an instance's properties before its first reset may raise.
        methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if not name.startswith("_")]
        tools = [name for name in methods if name not in ("reset", "get_reward")]
        if "reset" not in methods or not tools:
            raise RlplugError(
                f"{type(first).__name__} needs the method reset(**row), and at least one other public method as a tool."
            )
        self.schemas = {name: schema_of(name, getattr(first, name)) for name in tools}

    def take(self) -> Any:
        try:
            return self.free.pop()
        except IndexError:  # Not checked beforehand, since another thread may take the last one in between.
            return self._make(**deepcopy(self._kwargs))


def _convert(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert(result)`, or a coroutine that gives that if the result must be awaited first."""
    if not inspect.isawaitable(result):
        return with_its_images(convert(result))

    async def await_and_convert() -> Any:
        return with_its_images(convert(await result))

    return with_own_random_state(await_and_convert())


def _run_tool(function: Callable[..., Any], call: ToolCall, seed: int, max_chars: int) -> Any:
    """The result or the error as text, cut to `max_chars`, and whether the call succeeded."""

    def success(result: Any) -> Any:
        text = _text_of(result)
        if text is None:
            text = json.dumps(result, ensure_ascii=False, default=_json_fallback)
        return with_its_images((cut_text(text, max_chars), True))

    def failure(error: BaseException) -> tuple[str, bool]:
        return f"{type(error).__name__}: {error}"[:max_chars], False

    async def await_result(result: Awaitable[Any]) -> Any:
        try:
            return success(await result)
        except TOOL_ERRORS as error:
            return failure(error)

    seed_globals(seed)
    try:
        result = function(**call.arguments)
        if inspect.isawaitable(result):
            return with_own_random_state(await_result(result))
        return success(result)
    except TOOL_ERRORS as error:
        return failure(error)


def _text_of(given: Any) -> str | None:
    """Text, an image, or a list of parts with an image among them, as text with tags. None for anything else."""
    if isinstance(given, str):
        return given
    parts = given if isinstance(given, list) else [given]
    has_image = any(_is_image(part) for part in parts)
    if not has_image or not all(isinstance(part, str) or _is_image(part) or _is_text_part(part) for part in parts):
        return None
    (message,) = read_messages([{"role": "user", "content": parts}])
    return message["content"]


def _is_image(part: Any) -> bool:
    """A dictionary counts only if it has a type and holds the picture. A search result may just name one."""
    if not isinstance(part, Mapping):
        return is_image_part(part)
    return "type" in part and is_image_part(part) and part.keys() <= _IMAGE_PART_FIELDS


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def _json_fallback(value: Any) -> Any:
    if is_image_part(value):
        return str(read_image(value))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _read_opening(given: Any) -> Messages | None:
    return None if given is None else _read_messages(given)


def _read_step(result: Any) -> tuple[Messages | None, dict[str, float]]:
    if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[2], bool | np.bool_):
        raise RlplugError(f"it returned {result!r:.80}. Return (response, reward, done), with done a bool.")
    response, reward, done = result
    messages = None if done else _read_messages(response)
    return messages, _read_rewards(reward)


def _read_messages(given: Any) -> Messages:
    text = _text_of(given)
    if text is not None:
        return [{"role": "user", "content": text}]
    if not isinstance(given, list) or not given or not all(map(_is_message, given)):
        raise RlplugError(
            f"it gave the model {given!r:.80}. Give text, an image, or a list of messages with role and content."
        )
    return [message | {"content": _text_of(message["content"])} for message in given]


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and _text_of(message.get("content")) is not None


def _read_rewards(given: Any) -> dict[str, float]:
    """From a number, None or a dictionary of them, to numbers by name."""
    named = given if isinstance(given, Mapping) else {"environment": given}
    rewards = {}
    for name, value in named.items():
        if value is None:
            continue
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise RlplugError(f"it gave the reward {given!r:.80}. Give a finite number, None, or a dictionary of them.")
        rewards[str(name)] = float(value)
    return rewards


def _read_added_text(given: Any) -> str:
    text = "" if given is None else _text_of(given)
    if text is None:
        raise RlplugError(f"it returned {given!r:.80}. Return text or an image to add to the prompt, or None.")
    return text


def _plain_attributes(env: Any) -> dict[str, Any]:
    """The instance's attributes and properties that are plain data, for reward functions that take `environments`."""
    attributes = {}
    for name in dir(env):
        if name.startswith("__"):
            continue
        try:
            value = _plain_copy(getattr(env, name))
            size = len(json.dumps(value, default=str))  # As the rollout files will hold it.
        except Exception:  # A method, a client, or a property that raises. A reward function that reads it will fail.
            continue
        if size <= LARGEST_ATTRIBUTE:
            attributes[name] = value
    return attributes


def _plain_copy(value: Any) -> Any:
    """A copy without the user's classes. Tuples, sets and numeric keys stay as they are, unlike in JSON."""
    if isinstance(value, dict):
        copied = {_plain_copy(key): _plain_copy(item) for key, item in value.items()}
        if any(isinstance(key, tuple | frozenset) for key in copied):
            # JSON refuses a dict with such keys. A UserDict reads like one, and the rollout file records it as text.
            return UserDict(copied)
        return copied
    for container in (list, tuple, set, frozenset):
        if isinstance(value, container):
            return container(map(_plain_copy, value))
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))
