"""Both ends of the pipe between a solution and its tests. It runs in two sandboxes, on the standard library alone.

The tests run in a process of their own, and call the solution's functions from there. So the solution never sees an
expected value, cannot end the tests early, and is compared by plain data and not by its own `__eq__`.
"""

import ast
import builtins
import importlib
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any

PASSED = "All the assertions hold."
CONTAINERS: tuple[type, ...] = (list, tuple, set, frozenset)
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, kwargs: (function(*args, **kwargs), args),
    "item": lambda container, key: container[key],
    **{function.__name__: function for function in (getattr, setattr, bool, len, iter, next, str)},
}


def pack(value: Any, refer: Callable[[Any], int]) -> Any:
    """As JSON. What is no plain data goes by the number that `refer` gives it."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return {"int": hex(value)}  # Decimal text has a limit on its digits.
    if isinstance(value, bytes | complex):
        return {"bytes": value.hex()} if isinstance(value, bytes) else {"complex": [value.real, value.imag]}
    if isinstance(value, dict):
        return {"dict": [[pack(key, refer), pack(item, refer)] for key, item in value.items()]}
    if kind := next((kind for kind in CONTAINERS if isinstance(value, kind)), None):
        return {kind.__name__: [pack(item, refer) for item in value]}
    return {"object": refer(value)}


def unpack(value: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {unpack(key, resolve): unpack(item, resolve) for key, item in content}
    simple = {"int": lambda x: int(x, 16), "bytes": bytes.fromhex, "complex": lambda x: complex(*x), "object": resolve}
    if kind in simple:
        return simple[kind](content)
    return {each.__name__: each for each in CONTAINERS}[kind](unpack(item, resolve) for item in content)


def _take_the_line() -> tuple[Any, Any]:
    """From the standard streams, so that `print` and `input` do not disturb it."""
    line = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    return line


def serve(preamble: str, source: str) -> None:
    """The solution's end. Its module is the object number 0."""
    heard, said = _take_the_line()
    heard.buffer.peek(1)  # Tests that have not started leave it unscored, so it must not run before they do.
    objects: list[Any] = [sys.modules.setdefault("solution", types.ModuleType("solution"))]
    exec(f"from typing import *\n{preamble}", vars(objects[0]))  # Many signatures take `List` for granted.
    exec(compile(source, "solution.py", "exec"), vars(objects[0]))

    def refer(value: Any) -> int:
        objects.append(value)
        return next(number for number, each in enumerate(objects) if each is value)

    for line in heard:
        name, *arguments = unpack(json.loads(line), objects.__getitem__)
        try:
            answer = pack([None, OPERATIONS[name](*arguments)], refer)
        except Exception as error:
            answer = pack(
                [next(x.__name__ for x in type(error).__mro__ if hasattr(builtins, x.__name__)), str(error)], refer
            )
        said.write(json.dumps(answer) + "\n")


class Remote:
    """One of the solution's objects. It is equal only to itself."""

    line: Any = None
    known: dict[int, "Remote"] = {}

    @classmethod
    def numbered(cls, number: int) -> "Remote":
        return cls.known.setdefault(number, cls())

    def _number(self) -> int:
        for number, each in Remote.known.items():
            if each is self:
                return number
        raise TypeError(f"A test can give the solution only plain data, and not a {type(self).__name__}.")

    def _ask(self, *request: Any) -> Any:
        try:
            Remote.line[1].write(json.dumps(pack([request[0], self, *request[1:]], Remote._number)) + "\n")
            error, value = unpack(json.loads(Remote.line[0].readline()), Remote.numbered)
        except (OSError, ValueError):
            print("The solution ended, or broke the line.", file=sys.stderr, flush=True)
            os._exit(1)  # A test that expects an exception must not take this for it.
        if error is None:
            return value
        kind = getattr(builtins, error, None)
        raise kind(value) if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, after = self._ask("call", args, kwargs)
        for given, changed in zip(args, after, strict=True):  # It may have changed them in place.
            if isinstance(given, list | dict | set) and given != changed:
                given.clear()
                given.extend(changed) if isinstance(given, list) else given.update(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("item", key)

    def __bool__(self) -> bool:
        return bool(self._ask("bool"))

    def __len__(self) -> int:
        return int(self._ask("len"))

    def __iter__(self) -> Any:
        return self._ask("iter")

    def __next__(self) -> Any:
        return self._ask("next")

    def __str__(self) -> str:
        return str(self._ask("str"))


def examine(helpers: str, tests: str, entry_point: str | None) -> None:
    """The tests' end. A name comes from the solution only if it is no helper, built-in or standard module."""
    Remote.line, solution = _take_the_line(), Remote.numbered(0)
    sys.modules["solution"] = solution  # type: ignore[assignment]  # For `from solution import ...`.
    names: dict[str, Any] = {"__name__": "tests", "__solution__": solution}
    exec(compile(helpers, "helpers.py", "exec"), names)
    for name in sorted({node.id for node in ast.walk(ast.parse(tests)) if isinstance(node, ast.Name)}):
        if name == entry_point or not (name in names or hasattr(builtins, name)):
            try:
                found = getattr(solution, name)
            except AttributeError:  # It may be one of the tests' own.
                found = None
            is_module = name in sys.stdlib_module_names and name != entry_point and f"{name}." in tests
            if is_module or found is not None or name == entry_point:
                names[name] = _module(name, found) if is_module else found
    exec(compile(tests, "tests.py", "exec"), names)
    print(PASSED, file=sys.stderr)


def _module(name: str, otherwise: Any) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:  # It is another platform's.
        return otherwise
