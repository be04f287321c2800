"""Reads one cell of a row: nested values, and lists or objects that a table holds as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rlplug import Prompt, RlplugError
from rlplug.toolkit import Row

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_SHAREGPT = re.compile(r"""\s*\[\s*\{\s*["'](from|value)["']\s*:""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY = re.compile(rf"""({_STRING}|\}})(\s+(?=['"{{]))?|\b(?:array|np\.\w+)(?=\()|,\s*dtype=object(?=\))""")


def lookup(columns: Any, key: str, into_text: bool = True) -> Any:
    """A column's value, whatever the case of its name. A dot reaches into an object, also one written as text."""
    if not isinstance(columns, dict):
        return None
    if key in columns:
        return columns[key]
    folded = key.casefold()
    for name, value in columns.items():
        if str(name).strip().casefold() == folded:
            return value
    outer, dot, inner = key.partition(".")
    if not dot:
        return None
    value = lookup(columns, outer)
    return lookup(decoded(value) if into_text and isinstance(value, str) else value, inner, into_text)


def decoded(text: str) -> Any:
    """The list or object that a text spells in JSON, or as pandas writes one. Otherwise None."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # NumPy puts no commas between an array's items, and Python would join the texts into one.
    python = _NUMPY.sub(lambda token: (token[1] or "") + ("," if token[2] else ""), text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of LaTeX's backslashes.
        return ast.literal_eval(python)
    return None


def as_text(value: Any) -> str:
    """A value as a person would write it. A missing one is empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)):f}"  # Not 1e-05.
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def read_prompt(row: Row, key: str, sharegpt: bool = True) -> Prompt:
    value = lookup(row.columns, key)
    if sharegpt and (chat := _from_sharegpt(value)):
        return chat
    if isinstance(value, str) and value.strip():
        if "{" not in value or not _MESSAGES.match(value):
            return value
        if not is_chat(value := decoded(value)):
            raise RlplugError(
                f"{row.place}: '{key}' looks like messages, but is not a JSON list of them with roles and content."
            )
    if is_chat(value):
        # Parquet gives every message the fields of all, as nulls.
        return [{name: item for name, item in message.items() if item is not None} for message in value]
    problem = "is missing or empty" if value is None or isinstance(value, str) else f"is {value!r:.60}"
    raise RlplugError(f"{row.place}: '{key}' {problem}. It must be text, or messages that have a role and content.")


def holds_messages(value: Any) -> bool:
    usual = "{" in value and bool(_MESSAGES.match(value)) if isinstance(value, str) else is_chat(value)
    return usual or bool(_from_sharegpt(value))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def message_text(message: Mapping[str, Any]) -> str:
    """Its content, or the text among its content's parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(as_text(part.get("text") if isinstance(part, dict) else part) for part in content)


def _from_sharegpt(value: Any) -> list[dict[str, Any]]:
    """The messages of a list of objects with `from` and `value`, and none for anything else."""
    turns = decoded(value) if isinstance(value, str) and "{" in value and _SHAREGPT.match(value) else value
    if not isinstance(turns, list) or not all(map(_is_sharegpt_turn, turns)):
        return []
    return [
        {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": as_text(turn["value"])}
        | ({"weight": 0} if turn.get("weight") == 0 else {})
        for turn in turns
    ]


def _is_sharegpt_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )
