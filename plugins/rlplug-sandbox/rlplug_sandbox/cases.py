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
    name = (
        (_decoded(task.data.get("metadata") or {}) or {}) if isinstance(task.data.get("metadata"), str | dict) else {}
    )
    function = name.get("func_name") if isinstance(name, dict) else None
    if isinstance(tests, Mapping) and "inputs" in tests:  # APPS and TACO
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        if function := tests.get("fn_name"):  # Some wrap each expected value in a list.
            return [_called(function, x, [y, *(y if isinstance(y, list) and len(y) == 1 else [])]) for x, y in pairs]
        return [Printed(_lines(x), _lines(y)) for x, y in pairs]
    if isinstance(tests, Mapping):  # open-r1
        if (tests.get("language") or "python") != "python":
            raise ValueError(f"they are for {tests['language']}, and only Python is run")
        return _cases(tests["test_cases"], task)
    entry, setup = task.data.get("entry_point") or None, _setup(task)
    cases: list[Case] = []
    for test in [tests] if isinstance(tests, str) else tests:
        if isinstance(test, str):
            checks = entry and any(isinstance(x, ast.FunctionDef) and x.name == "check" for x in ast.parse(test).body)
            if not any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(ast.parse(test))):
                raise ValueError(f"{test!r:.40} asserts nothing")
            cases.append(Asserted(f"{setup}\n{test}\n{f'check({entry})' if checks else ''}", stub_of(task), entry))
        elif called := test.get("fn_name") or (test.get("testtype") == "functional" and function):
            arguments = (
                [json.loads(line) for line in test["input"].splitlines()]
                if isinstance(test["input"], str)
                else test["input"]
            )
            cases.append(_called(called, arguments, [_decoded(test["output"])]))
        elif test.get("testtype") == "functional":
            raise ValueError("functional tests need func_name in the column metadata")
        else:
            cases.append(Printed(_lines(test["input"]), _lines(test["output"])))
    return cases


def _called(function: str, arguments: list[Any], accepted: list[Any]) -> Asserted:
    return Asserted(_CALL.format(json.dumps([list(arguments), accepted]), function))


def _setup(task: Task) -> str:
    """MBPP's."""
    return "\n".join([*_decoded(task.data.get("test_imports") or []), task.data.get("test_setup_code") or ""])


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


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
