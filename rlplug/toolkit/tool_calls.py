"""The text of tool use, in the format of Hermes and Qwen: JSON between <tool_call> tags."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Turn

Messages: TypeAlias = list[dict[str, Any]]
FORM = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    def text(self) -> str:
        return f"<tool_call>{json.dumps(vars(self))}</tool_call>"


@dataclass(frozen=True)
class MalformedCall:
    problem: str


def read_calls(reply: str) -> list[ToolCall | MalformedCall]:
    """The calls in a completion, in order. What the model writes while it thinks is no call."""
    spans = re.finditer(r"<think>.*?(?:</think>|\Z)|<tool_call>(.*?)(</tool_call>|\Z)", reply, re.DOTALL)
    return [_read(span[1], span[2]) for span in spans if span[1] is not None]


def tool_calls_of(turn: Turn, tokenizer: Tokenizer) -> list[ToolCall | MalformedCall]:
    """The tags may be special tokens, and a template may open the reasoning itself."""
    thinking = tokenizer.decode(turn.prompt_ids[-16:], special=True).rstrip().endswith("<think>")
    return read_calls("<think>" * thinking + tokenizer.decode(turn.ids, special=True))


def _read(body: str, closing: str) -> ToolCall | MalformedCall:
    if not closing:
        return MalformedCall(f"the call is not closed. Write {FORM}")
    try:
        call = json.loads(body, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        return MalformedCall(f"the call is not valid JSON ({error}). Write {FORM}")
    match call:
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name), **rest} if not rest:
            return ToolCall(name, {})
    return MalformedCall(f"the call needs a name and an object of arguments. Write {FORM}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is no number")
    return number


def with_tool_instructions(messages: Messages, schemas: Sequence[dict[str, Any]]) -> Messages:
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


def template_obstacle(tokenizer: Tokenizer, schemas: Sequence[dict[str, Any]], plain: dict[str, Any]) -> str | None:
    """Why the chat template will not do for these tools. It is tried, since it may ignore them without a word."""
    options: dict[str, Any] = plain | {"tools": list(schemas)}
    asked: Messages = [{"role": "user", "content": "Hello."}]
    if tokenizer.encode(asked, **options) == tokenizer.encode(asked, **plain):
        return "ignores tools"
    call = ToolCall(schemas[0]["function"]["name"], {"x": 1})
    # Some templates insist on an id of nine characters.
    made = {"type": "function", "id": "call00001", "function": vars(call)}
    asked.append({"role": "assistant", "content": "", "tool_calls": [made]})
    asked.append({"role": "tool", "content": "1", "name": call.name, "tool_call_id": made["id"]})
    try:
        written = tokenizer.decode(tokenizer.encode(asked, **options), special=True)
    except RlplugError as error:
        return f"refuses a call of its tools ({error.__cause__})"
    if not any(call in read_calls(f"<tool_call>{piece}") for piece in written.split("<tool_call>")[1:]):
        return "does not call tools as JSON between <tool_call> tags"
    return None
