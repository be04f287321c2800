"""The worker's side: an instance of the user's environment for each episode under way."""

import math
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from rlplug import RlplugError, Task
from rlplug.toolkit import load_target, seed_globals, separate_global_generators
from rlplug_envs.hosting import then
from rlplug_envs.text.chains import Messages


class Host:
    """Each method of the user's may be `async`."""

    def __init__(self, env: str, kwargs: dict[str, Any]) -> None:
        separate_global_generators()
        self._make, self._kwargs = load_target(env), kwargs
        self._episodes: dict[int, Any] = {}

    def reset(self, number: int, task: Task, seed: int) -> Any:
        seed_globals(seed)
        env = self._episodes[number] = self._make(**deepcopy(self._kwargs))
        if not hasattr(env, "step"):
            raise RlplugError("it has no method step(reply). Give a class that has one.")
        opening = env.reset(task, seed) if hasattr(env, "reset") else None
        return then(opening, lambda given: None if given is None else _messages(given))

    def step(self, number: int, reply: str, seed: int) -> Any:
        seed_globals(seed)
        return then(self._episodes[number].step(reply), _outcome)

    def finish(self, number: int, seed: int) -> Any:
        seed_globals(seed)
        env = self._episodes.pop(number)
        return then(env.finish(), named_rewards) if hasattr(env, "finish") else {}

    def close(self) -> None:
        self._episodes.clear()  # Those of a failed run. Their finalisers would not run once the process is killed.


def _outcome(result: Any) -> tuple[Messages | None, dict[str, float]]:
    if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[2], bool | np.bool_):
        raise RlplugError(f"it returned {result!r:.80}. Return (response, reward, done), with done a bool.")
    response, reward, done = result
    return None if done else _messages(response), named_rewards(reward)


def _messages(given: Any) -> Messages:
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise RlplugError(f"it gave the model {given!r:.80}. Give text, or a list of messages with role and content.")
    return messages


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def named_rewards(given: Any) -> dict[str, float]:
    named = given if isinstance(given, Mapping) else {"environment": given}
    for value in named.values():
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise RlplugError(f"it gave the reward {given!r:.80}. Give a finite number, None, or a dictionary of them.")
    return {str(name): float(value) for name, value in named.items() if value is not None}
