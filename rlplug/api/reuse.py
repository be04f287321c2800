"""Lets one component object serve several runs, each of which starts it as its owner made it.

A run works on the object itself, so that its owner can read its state afterwards. What the run has changed is undone
when the next one begins.
"""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from rlplug.interfaces.component import Component, components, is_section, options_of
from rlplug.interfaces.settings import Config

_UNDO = "_changed_by_last_run"
"""The attribute that holds, for each attribute that a run changed, its value before and after."""


class _Absent:
    """Stands for an attribute that an object does not have. A class is itself also in a deep copy."""


@contextmanager
def as_given(config: Config, undo: bool = True) -> Iterator[None]:
    """Without `undo`, as in an evaluation, the objects keep what they have learnt until the next run."""
    parts = list({id(part): part for part in components(config).values()}.values())
    before = []
    for part in parts:
        original = _take_original(part)
        if undo:
            _restore(part, original)
        before.append(_snapshot(part) | ({} if undo else original))
    try:
        yield
    finally:
        for part, was in zip(parts, before, strict=True):
            now = vars(part)
            pairs = {name: (was.get(name, _Absent), now.get(name, _Absent)) for name in was | now}
            now[_UNDO] = {name: pair for name, pair in pairs.items() if not _equal(*pair)}


def _take_original(part: Component) -> dict[str, Any]:
    """The earlier value of each attribute that runs have changed, unless its owner has set it since."""
    changes = vars(part).pop(_UNDO, {})
    return {name: before for name, (before, after) in changes.items() if vars(part).get(name, _Absent) is after}


def _restore(part: Component, original: dict[str, Any]) -> None:
    for name, value in original.items():
        if value is _Absent:
            del vars(part)[name]
        else:
            vars(part)[name] = value


def _snapshot(part: Component) -> dict[str, Any]:
    """Its attributes, with a copy of each that is working state and so may change in place."""
    shared = {f.name for f in options_of(part)}
    if part.kind == "tracker":  # A list that it was handed is where its owner wants reports. It changes no result.
        shared |= vars(part).keys() - {f.name for f in fields(part)}
    has_state = type(part).state_dict is not Component.state_dict
    return {name: value if name in shared else _copied(value, has_state, part) for name, value in vars(part).items()}


def _copied(value: Any, has_state: bool, owner: Component) -> Any:
    """Plain data is copied. Any other object may be a model or a client, and is copied only if it may be state."""
    if isinstance(value, Component) or inspect.isroutine(value):
        return value
    if isinstance(value, dict):
        other = copy.copy(value)
        for key, item in value.items():
            other[key] = _copied(item, has_state, owner)
        return other
    if type(value) is list:
        return [_copied(item, has_state, owner) for item in value]
    if isinstance(value, set | deque | np.ndarray):
        return copy.copy(value)
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    if has_state or (is_dataclass(value) and is_section(type(value))):
        try:
            return copy.deepcopy(value, {id(owner): owner})
        except (TypeError, RuntimeError, ValueError):  # It holds a lock or a process, so it is a resource and no state.
            return value
    return value


def _equal(before: Any, after: Any) -> bool:
    """Where `==` has no plain answer, as for arrays in a list, the value counts as changed."""
    if before is after:
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, np.ndarray):
        return np.array_equal(before, after)
    try:
        return (before == after) is True
    except (ValueError, RuntimeError):
        return False
