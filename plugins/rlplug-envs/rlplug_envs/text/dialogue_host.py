"""The worker's side: an instance of the user's environment for each episode under way."""

import math
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from rlplug import RlplugError, Task
from rlplug.toolkit import load_target
from rlplug_envs.hosting import seed_globals
from rlplug_envs.text.chains import Messages


class Host:
    def __init__(self, env: str, kwargs: dict[str, Any]) -> None:
        self._make, self._kwargs = load_target(env), kwargs
        self._episodes: dict[int, Any] = {}

    def reset(self, number: int, task: Task, seed: int) -> Messages | None:
        seed_globals(seed)
        env = self._episodes[number] = self._make(**deepcopy(self._kwargs))
        if not hasattr(env, "step"):
            raise RlplugError("it has no method step(reply). Give a class that has one.")
        opening = env.reset(task, seed) if hasattr(env, "reset") else None
        return None if opening is None else _messages(opening)

    def step(self, number: int, reply: str, seed: int) -> tuple[Messages | None, dict[str, float]]:
        seed_globals(seed)
        result = self._episodes[number].step(reply)
        if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[2], bool | np.bool_):
            raise RlplugError(f"it returned {result!r:.80}. Return (response, reward, done), with done a bool.")
        response, reward, done = result
        return None if done else _messages(response), _rewards(reward)

    def finish(self, number: int) -> dict[str, float]:
        env = self._episodes.pop(number)
        return _rewards(env.finish()) if hasattr(env, "finish") else {}

    def close(self) -> None:
        self._episodes.clear()  # Those of a failed run. Their finalisers would not run once the process is killed.


def _messages(given: Any) -> Messages:
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise RlplugError(f"it gave the model {given!r:.80}. Give text, or a list of messages with role and content.")
    return messages


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _rewards(given: Any) -> dict[str, float]:
    named = given if isinstance(given, Mapping) else {"environment": given}
    for value in named.values():
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise RlplugError(f"it gave the reward {given!r:.80}. Give a finite number, None, or a dictionary of them.")
    return {str(name): float(value) for name, value in named.items() if value is not None}
