"""Finds the prompt and the answer among a row's columns."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rlplug import Prompt, RlplugError, Row, boxed_answer
from rlplug.builtin.answers import after_hashes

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
        f"{rows[0].place}: no column is named {' or '.join([given] if given else usual)}. "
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
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(_is_message(message) for message in value):
        # Parquet gives every message the fields of all, as nulls.
        return [{name: item for name, item in message.items() if item is not None} for message in value]
    problem = "is empty" if value is None or isinstance(value, str) else f"is {value!r:.60}"
    raise RlplugError(f"{row.place}: '{key}' {problem}. It must be text, or messages that have a role and content.")


def read_answer(row: Row, key: str | None) -> str | None:
    """The final answer: the last box of a MATH solution, or what follows GSM8K's `####`, or the whole cell."""
    value = lookup(row.columns, key) if key else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, str):
        return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)
    return boxed_answer(value) or after_hashes(value) or value.strip() or None


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )
