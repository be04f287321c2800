"""The text of tool use, in the format of Hermes and Qwen: JSON between <tool_call> tags."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlplug_envs.text.chains import Messages

FORM = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    def text(self) -> str:
        return f"<tool_call>{json.dumps(vars(self))}</tool_call>"


@dataclass(frozen=True)
class Malformed:
    problem: str


def read_calls(reply: str) -> list[ToolCall | Malformed]:
    """The calls in a reply, in order. What the model writes while it thinks is no call."""
    spans = re.finditer(r"<think>.*?(?:</think>|\Z)|<tool_call>(.*?)(</tool_call>|\Z)", reply, re.DOTALL)
    return [_read(span[1], span[2]) for span in spans if span[1] is not None]


def _read(body: str, closing: str) -> ToolCall | Malformed:
    if not closing:
        return Malformed(f"the call is not closed. Write {FORM}")
    try:
        call = json.loads(body, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        return Malformed(f"the call is not valid JSON ({error}). Write {FORM}")
    match call:
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name), **rest} if not rest:
            return ToolCall(name, {})
    return Malformed(f"the call needs a name and an object of arguments. Write {FORM}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is no number")
    return number


def with_instructions(messages: Messages, schemas: Sequence[dict[str, Any]]) -> Messages:
    """For a template that has no place for tools: they are described in the system message."""
    listed = "\n".join(json.dumps(schema["function"]) for schema in schemas)
    text = f"You can call these tools:\n{listed}\nTo call one, write {FORM}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def without_tool_role(messages: Messages) -> Messages:
    """For the same templates: results come from the user. A run of them is one message, so that roles alternate."""
    plain: Messages = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            plain.append(message)
            continue
        earlier = f"{plain.pop()['content']}\n" if before and before["role"] == "tool" else ""
        plain.append({"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"})
    return plain
