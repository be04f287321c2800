"""Single options: from what users type to typed values, and from a config back to plain data."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from rlplug.config.registry import registry
from rlplug.interfaces.bounds import BOUNDS
from rlplug.interfaces.component import Component, options_of, walk
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.keys import join

TYPE = "type"
"""The key under which a section names its component."""
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def convert(value: Any, hint: Any, key: str) -> Any:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return _convert_union(value, args, key)
    if origin is Literal:
        if value not in args:
            raise unknown(f"value of {key}", value, map(str, args))
        return value
    if isinstance(origin, type) and issubclass(origin, Enum):
        names = tuple(origin.__members__)
        return value if isinstance(value, origin) else origin[convert(value, Literal[names], key)]
    if origin in (list, tuple):
        items = list(value) if isinstance(value, list | tuple) else [value]
        hints = args if origin is tuple and args and args[-1] is not ... else (args[:1] or (Any,)) * len(items)
        if len(hints) != len(items):
            raise RlplugError(f"{key} must be a list of {len(hints)}, not {value!r}.")
        return origin(convert(item, item_hint, key) for item, item_hint in zip(items, hints, strict=True))
    if origin is dict:
        if not isinstance(value, Mapping):
            raise RlplugError(f"{key} holds named values, as in {key}.NAME=VALUE, not {value!r}.")
        return {name: convert(item, args[1] if args else Any, join(key, name)) for name, item in value.items()}
    return _convert_scalar(value, origin, key) if origin in _WORDS else value


def _convert_union(value: Any, hints: tuple[Any, ...], key: str) -> Any:
    if type(value) in hints and not isinstance(value, float):
        return value
    errors = []
    classes: list[Any] = [get_origin(hint) for hint in hints]
    containers = [hint for hint, cls in zip(hints, classes, strict=True) if type(value) is cls]
    for hint in containers or hints:
        try:
            if hint is not NoneType:
                return convert(value, hint, key)
        except RlplugError as error:
            errors.append(error)
    raise errors[0]


def _convert_scalar(value: Any, hint: type, key: str) -> Any:
    wrong = RlplugError(f"{key} must be {_WORDS[hint]}, not {value!r}.")
    if isinstance(value, bool) != (hint is bool) or not isinstance(value, int | float | str | Path | np.number):
        raise wrong
    if hint in (str, Path):
        return hint(str(value))
    if hint is bool or type(value) is hint is int:
        return value
    try:
        number = float(str(value))  # YAML reads 1e-5 as text.
    except ValueError:
        raise wrong from None
    if math.isnan(number) or (hint is int and not number.is_integer()):
        raise wrong
    return hint(number)


def check_values(config: Any) -> None:
    """Types and ranges, also of components that were made in Python."""
    for path, section in walk(config):
        cls: type = type(section)
        hints = option_types(cls)
        for f in options_of(section):
            key, value = join(path, f.name), getattr(section, f.name)
            if value is None and f.default is None:
                continue
            convert(value, hints[f.name], key)
            for name, holds in BOUNDS.items():
                if name in f.metadata and value is not None and not holds(value, f.metadata[name]):
                    raise RlplugError(f"{key} must be {name.replace('_', ' ')} {f.metadata[name]}, not {value}.")


@cache
def option_types(cls: type) -> dict[str, Any]:
    """The type of each option. Other annotations may name what is imported only for type checkers."""
    hints: dict[str, Any] = {}
    for f in options_of(cls):
        owner = next(base for base in cls.__mro__ if f.name in vars(base).get("__annotations__", {}))
        alone = type(owner.__name__, (), {"__annotations__": {f.name: f.type}, "__module__": owner.__module__})
        hints |= get_type_hints(alone)
    return hints


def describe(value: Any) -> Any:
    """Plain data from which the same config can be built."""
    if is_dataclass(value) and not isinstance(value, type):
        named = {TYPE: registry().name_of(type(value))} if isinstance(value, Component) and value.kind else {}
        return named | {f.name: describe(getattr(value, f.name)) for f in options_of(value)}
    if isinstance(value, Mapping):
        return {name: describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    source = value if hasattr(value, "__qualname__") else type(value)
    return f"{source.__module__}:{source.__qualname__}"
