"""What a Python object's behaviour depends on beyond its own text: helpers, closures, arguments and attributes."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from rlplug.interfaces.component import Component
from rlplug.runs.hashes import hash_definition

CALLED = ("__call__", "__init__", "__post_init__")
"""Of a class's names with two underscores, those that its author writes."""


def hash_surroundings(value: Any, is_users: Callable[[Any], bool]) -> str:
    """Follows the functions and classes that `is_users`, to the constants that they read.

    Lists, dicts and arrays are left out. Most are logs and caches, which differ between two seeds of one method.
    """
    seen: set[int] = set()

    def described(x: Any) -> str:
        if x is None or isinstance(x, int | float | str | bytes):
            return repr(x)
        if isinstance(x, tuple | frozenset):
            return repr((list if isinstance(x, tuple) else sorted)(map(described, x)))
        if id(x) in seen:
            return ""
        seen.add(id(x))
        return "".join(f"{name}={text};" for name, part in _parts(x, is_users).items() if (text := described(part)))

    return hashlib.sha256(described(value).encode()).hexdigest()[:16]


def _parts(x: Any, is_users: Callable[[Any], bool]) -> Mapping[str, Any]:
    if isinstance(x, partial):
        return {"function": x.func, "arguments": x.args, "keywords": tuple(sorted(x.keywords.items()))}
    if isinstance(x, MethodType):
        return {"function": x.__func__, "self": x.__self__}
    if isinstance(x, property):
        return {"function": x.fget}
    if isinstance(x, FunctionType | type) and not is_users(x):
        return {"name": f"{x.__module__}:{x.__qualname__}"}
    if isinstance(x, FunctionType):
        defaults = x.__defaults__, tuple((x.__kwdefaults__ or {}).items())
        read = {name: x.__globals__[name] for name in sorted(_names(x.__code__)) if name in x.__globals__}
        return {"<text>": hash_definition(x), "<defaults>": defaults} | read | dict(_closure(x))
    if isinstance(x, type):
        own = {name: part for name, part in vars(x).items() if name in CALLED or not name.startswith("__")}
        return own | {"<bases>": x.__bases__}
    if isinstance(x, staticmethod | classmethod) or "__wrapped__" in getattr(x, "__dict__", ()):
        return {"function": x.__wrapped__}
    if not is_users(type(x)):
        return {}
    # A component's fields are in the config, where a sweep varies them.
    options = {field.name for field in dataclasses.fields(x)} if isinstance(x, Component) else set()
    return {"<class>": type(x)} | {name: v for name, v in getattr(x, "__dict__", {}).items() if name not in options}


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
