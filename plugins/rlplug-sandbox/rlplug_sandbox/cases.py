"""Reads a task's tests, in the layouts of the common data sets."""

import ast
import base64
import io
import json
import pickle
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from rlplug import RlplugError, Task

KEYS = ("verification_info", "input_output", "test_cases", "tests", "public_test_cases", "test_list", "test")
KEYS += ("reward_model.ground_truth",)  # type: ignore[assignment]
_CALL = """
def plain(x):
    if isinstance(x, dict):
        return {{str(key): plain(item) for key, item in x.items()}}
    return [plain(item) for item in x] if isinstance(x, (list, tuple)) else x
owner = __solution__.Solution() if hasattr(__solution__, "Solution") else __solution__
import json
arguments, accepted = json.loads({!r})
assert plain(getattr(owner, {!r})(*arguments)) in accepted
"""
_LEETCODE = """
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
del pow
globals().pop({!r}, None)
sys.setrecursionlimit(50_000)
"""
"""What the harnesses of APPS and LiveCodeBench give a function, but never the one that it is asked to write."""


@dataclass(frozen=True)
class Printed:
    """What a program must print for an input."""

    stdin: str
    expected: str


@dataclass(frozen=True)
class Asserted:
    """Python that must run through, with the solution's names."""

    tests: str
    helpers: str = ""
    entry_point: str | None = None
    preamble: str = ""
    """Runs before the solution, in its module."""


Case: TypeAlias = Printed | Asserted


def read_cases(task: Task, key: str | None) -> list[Case]:
    found = next((name for name in ([key] if key else KEYS) if _cell(task.data, name)), None)
    if found is None:
        return []
    try:
        tests = _decoded(_cell(task.data, found))
        if found == "public_test_cases" and key is None:  # LiveCodeBench
            tests = [*tests, *_decoded(task.data.get("private_test_cases") or [])]
        return _cases(tests, task)
    except (LookupError, TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise RlplugError(
            f"Task {task.id}: '{found}' holds no tests that can be read ({type(error).__name__}: {error!s:.100}). "
            """Give a list of assertions, or of {"input": ..., "output": ...}."""
        ) from error


def stub_of(task: Task) -> str:
    """HumanEval's prompt: imports, helpers and the function's head, on which solutions and tests both rely."""
    text = task.prompt if isinstance(task.prompt, str) else str(task.prompt[-1].get("content"))
    with suppress(SyntaxError, ValueError):
        defines = any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in ast.parse(text).body)
        return text if task.data.get("entry_point") and defines else ""
    return ""


def _cases(tests: Any, task: Task) -> list[Case]:
    metadata = _decoded(task.data.get("metadata"))
    function = metadata.get("func_name") if isinstance(metadata, dict) else None
    if isinstance(tests, Mapping) and "inputs" in tests:  # APPS and TACO
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        if function := tests.get("fn_name"):
            return [_called(function, x, y) for x, y in pairs]
        return [Printed(_lines(x), _lines(y)) for x, y in pairs]
    if isinstance(tests, Mapping):  # open-r1
        if (tests.get("language") or "python") != "python":
            raise ValueError(f"they are for {tests['language']}, and only Python is run")
        return _cases(tests["test_cases"], task)
    entry, setup = task.data.get("entry_point") or None, _setup(task)
    cases: list[Case] = []
    for test in [tests] if isinstance(tests, str) else tests:
        if isinstance(test, str):
            tree = ast.parse(test)
            if not any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(tree)):
                raise ValueError(f"{test!r:.40} asserts nothing")
            cases.append(Asserted("\n".join([setup, test, *_starts(tree, entry)]), stub_of(task), entry))
        elif called := test.get("fn_name") or (test.get("testtype") == "functional" and function):
            cases.append(_called(called, test["input"], test["output"]))
        elif test.get("testtype") == "functional":
            raise ValueError("functional tests need func_name in the column metadata")
        else:
            cases.append(Printed(_lines(test["input"]), _lines(test["output"])))
    return cases


def _starts(tests: ast.Module, entry_point: str | None) -> list[str]:
    """The calls that the tests leave to their harness: HumanEval's `check`, and functions written for pytest."""
    functions = [node for node in tests.body if isinstance(node, ast.FunctionDef)]
    calls = [f"check({entry_point})" for x in functions if x.name == "check" and entry_point]
    calls += [f"{x.name}()" for x in functions if x.name.startswith("test") and not x.args.args]
    made = {ast.unparse(node) for node in tests.body if isinstance(node, ast.Expr)}
    return [call for call in calls if call not in made]


def _called(function: str, arguments: Any, expected: Any) -> Asserted:
    if isinstance(arguments, str):  # LiveCodeBench has each argument as a line of JSON, and the result as JSON.
        arguments, accepted = [json.loads(x) for x in arguments.split("\n") if x.strip()], [_decoded(expected)]
    else:  # Some of APPS and TACO wrap the result in a list.
        accepted = [expected, *(expected if isinstance(expected, list) and len(expected) == 1 else [])]
    call = _CALL.format(json.dumps([list(arguments), accepted]), function)
    return Asserted(call, preamble=_LEETCODE.format(function))


def _setup(task: Task) -> str:
    """MBPP's."""
    return "\n".join([*_decoded(task.data.get("test_imports") or []), task.data.get("test_setup_code") or ""])


def _lines(value: Any) -> str:
    """Codeforces' tests end their lines as Windows does, and on Linux `input()` would keep the carriage return."""
    text = "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return text.replace("\r\n", "\n")


def _cell(data: Any, key: str) -> Any:
    outer, _, inner = key.partition(".")
    if not isinstance(data, Mapping):
        return None
    if key in data or not inner:
        return next((value for name, value in data.items() if name.strip().casefold() == key.casefold()), None)
    return _cell(_decoded(_cell(data, outer)), inner)


def _decoded(value: Any) -> Any:
    """What a text spells in JSON, as pandas writes it, or packed as LiveCodeBench's private tests are."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value.strip())
    with suppress(ValueError, zlib.error, pickle.UnpicklingError):
        return json.loads(_OnlyData(io.BytesIO(zlib.decompress(base64.b64decode(value, validate=True)))).load())
    return value


class _OnlyData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("it holds code")
