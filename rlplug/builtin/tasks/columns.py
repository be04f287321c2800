"""Finds the prompt and the answer among a row's columns."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from rlplug import Prompt, RlplugError
from rlplug.builtin.answers import NUMBER, after_hashes
from rlplug.toolkit import Row, boxed_answer

PROMPT_KEYS = ("prompt", "question", "problem", "input")
ANSWER_KEYS = ("answer", "reward_model.ground_truth", "ground_truth", "solution", "label")


def find_key(rows: Sequence[Row], given: str | None, usual: Sequence[str], option: str, required: bool) -> str | None:
    for key in [given] if given else usual:
        if any(lookup(row.columns, key) is not None for row in rows):
            return key
    if not given and not required:
        return None
    present = ", ".join(dict.fromkeys(name for row in rows for name in row.columns))
    raise RlplugError(
        f"{rows[0].place.rpartition(', ')[0]}: no column is named {' or '.join([given] if given else usual)}. "
        f"The columns are: {present:.300}. Set {option} to one of them."
    )


def lookup(columns: Any, key: str) -> Any:
    """A column's value, whatever the case of its name. A dot reaches into a nested object."""
    if not isinstance(columns, Mapping):
        return None
    if key in columns:
        return columns[key]
    for name, value in columns.items():
        if name.strip().casefold() == key.casefold():
            return value
    outer, dot, inner = key.partition(".")
    return lookup(lookup(columns, outer), inner) if dot else None


def read_prompt(row: Row, key: str) -> Prompt:
    value = lookup(row.columns, key)
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", value):
        try:  # Messages in a table's cell.
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise RlplugError(f"{row.place}: '{key}' looks like messages, but is not JSON. Save it as JSON.") from error
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(_is_message(message) for message in value):
        # Parquet gives every message the fields of all, as nulls.
        return [{name: item for name, item in message.items() if item is not None} for message in value]
    problem = "is missing or empty" if value is None or isinstance(value, str) else f"is {value!r:.60}"
    raise RlplugError(f"{row.place}: '{key}' {problem}. It must be text, or messages that have a role and content.")


def read_answers(row: Row, key: str | None) -> list[str]:
    """Each item of a list is a right answer."""
    value = lookup(row.columns, key) if key else None
    return [answer for item in (value if isinstance(value, list) else [value]) if (answer := _final(item))]


def _final(value: Any) -> str | None:
    """The last box of a MATH solution, or what follows GSM8K's `####` on the last line, or the whole cell."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"  # Not 1e-05.
    if not isinstance(value, str):
        return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)
    _, hashes, final = value.strip().rpartition("\n")[2].rpartition("####")
    if boxed_answer(value) or not hashes:
        return boxed_answer(value) or value.strip()
    return after_hashes(hashes + final) if NUMBER.fullmatch(final.strip().removeprefix("$")) else final.strip()


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )
