"""Puts messages into the dialect that a chat template reads, and marks their parts. `chat_template.py` uses it.

A conversation has one form, `Message`. Templates differ in small ways in what they expect, and a `Dialect` lists them.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, TypeAlias

from rlplug.backends.hf.quoting import MARK
from rlplug.interfaces.images import HASH_DIGITS, TAG
from rlplug.toolkit.call_syntax import properties_of
from rlplug.toolkit.image_tags import texts_between_images

Message: TypeAlias = dict[str, Any]
Messages: TypeAlias = list[Message]
Options: TypeAlias = dict[str, Any]
"""Keywords of transformers' `apply_chat_template`."""

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_ANY_IMAGE = f"<image:{0:0{HASH_DIGITS}}>"


@dataclass(frozen=True)
class Dialect:
    in_parts: bool = False
    """Content is a list of parts, as some vision models' templates need."""
    json_arguments: bool = False
    """A call's arguments are JSON text, as in OpenAI's API."""
    short_ids: bool = False
    """A call's id has nine characters, whatever the data gave."""
    full_schemas: bool = False
    """Each tool has a description, if only an empty one, and its parameters are the `properties` of an object."""

    def messages(self, messages: Messages) -> Messages:
        return [self._message(message) for message in _with_call_ids(messages, renumber=self.short_ids)]

    def options(self, options: Options) -> Options:
        if not self.full_schemas:
            return options
        return options | {"tools": [_with_full_schema(tool) for tool in options["tools"]]}

    def _message(self, message: Message) -> Message:
        converted = {key: value for key, value in message.items() if key != "loss"}
        reasoning = message.get("reasoning_content")
        if reasoning:
            converted |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        if TAG.search(message["content"]):
            converted["content"] = _parts(message["content"])
        elif self.in_parts:
            converted["content"] = [{"type": "text", "text": message["content"]}]
        if self.json_arguments and "tool_calls" in message:
            converted["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        return converted


def _parts(content: str) -> list[dict[str, str]]:
    """A text with images, as the list of parts that vision models' templates read."""
    first, *others = texts_between_images(content)
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def dialects(messages: Messages, options: Options) -> Iterator[Dialect]:
    """The dialects that differ for this conversation, the commonest first."""
    with_calls = (False, True) if any("tool_calls" in message for message in messages) else (False,)
    with_tools = (False, True) if options.get("tools") else (False,)
    for in_parts, full_schemas, short_ids, json_arguments in product((False, True), with_tools, with_calls, with_calls):
        yield Dialect(in_parts, json_arguments, short_ids, full_schemas)


def _with_full_schema(tool: dict[str, Any]) -> dict[str, Any]:
    given = tool["function"].get("parameters") or {}
    is_flat = not given or properties_of(tool) is given
    parameters = {"type": "object", "properties": given} if is_flat else given
    if isinstance(parameters, dict) and "properties" not in parameters:
        parameters = parameters | {"properties": {}}
    return tool | {"function": {"description": "", **tool["function"], "parameters": parameters}}


def with_properties(tool: dict[str, Any], properties: dict[str, Any]) -> dict[str, Any]:
    """A tool that has parameters, with these in their place."""
    given = tool["function"]["parameters"]
    parameters = given | {"properties": properties} if "properties" in given else properties
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_call_ids(messages: Messages, renumber: bool) -> Messages:
    """Gives each call an id, and each result its call's id and name. A result that has neither goes by its order."""
    completed: Messages = []
    unanswered: list[tuple[str | None, dict[str, Any]]] = []  # Each call, after the id that the data gave it.
    count = 0
    for message in messages:
        if "tool_calls" in message:
            if not completed or "tool_calls" not in completed[-1]:  # Several messages of calls may precede the results.
                unanswered = []
            calls = []
            for call in message["tool_calls"]:
                count += 1
                calls.append(call | {"id": call["id"] if "id" in call and not renumber else f"call{count:05}"})
                unanswered.append((call.get("id"), calls[-1]))
            completed.append(message | {"tool_calls": calls})
        elif message["role"] == "tool" and unanswered:
            _, call = unanswered.pop(_index_of_call(message, unanswered))
            completed.append({"name": call["function"]["name"], **message, "tool_call_id": call["id"]})
        else:
            completed.append(message)
    return completed


def _index_of_call(result: Message, calls: Sequence[tuple[str | None, dict[str, Any]]]) -> int:
    ids = [given_id for given_id, _ in calls]
    names = [call["function"]["name"] for _, call in calls]
    if "tool_call_id" in result and result["tool_call_id"] in ids:
        return ids.index(result["tool_call_id"])
    return names.index(result["name"]) if result.get("name") in names else 0


@dataclass(frozen=True)
class Part:
    """Something in a conversation that should reach the model."""

    kind: Literal["text", "reasoning", "call", "arguments", "tool", "parameter"]
    message: int = -1
    """The index of its message."""
    number: int = 0
    """The index of a call in its message, or of a tool."""
    name: str = ""
    """The name of a tool's parameter. Empty for all of them, if they are a list."""

    @property
    def mark(self) -> str:
        """A stand-in that occurs nowhere else. A real text, such as "1", may be anywhere in a prompt."""
        return f"{MARK}{self.kind}{self.message + 1}x{self.number}x{self.name.encode().hex()}x"


def marked(messages: Messages, options: Options) -> tuple[Messages, Options, list[Part]]:
    """The conversation and its tools with a mark in place of each part, and those parts."""
    parts = []

    def mark(part: Part) -> str:
        parts.append(part)
        return part.mark

    marked_messages = []
    for index, message in enumerate(messages):
        changes: Message = {}
        if message["content"].strip():
            # A template may treat a message with images differently, so one stays.
            image = _ANY_IMAGE if TAG.search(message["content"]) else ""
            changes["content"] = image + mark(Part("text", index))
        if message.get("reasoning_content", "").strip():
            changes["reasoning_content"] = mark(Part("reasoning", index))
        for number, call in enumerate(message.get("tool_calls", [])):
            name = mark(Part("call", index, number))
            arguments = {"key": mark(Part("arguments", index, number))} if call["function"]["arguments"] else {}
            changes.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": arguments}})
        marked_messages.append(message | changes)

    tools = []
    for number, tool in enumerate(options.get("tools", [])):
        function = tool["function"] | {"name": mark(Part("tool", number=number))}
        if function.get("parameters") and isinstance(function["parameters"], list):
            function["parameters"] = [{"name": mark(Part("parameter", number=number))}]
        marked_tool = tool | {"function": function}
        properties = {}
        for name, schema in properties_of(tool).items():  # The name stays, since a template may skip certain ones.
            description = {"description": mark(Part("parameter", number=number, name=name))}
            properties[name] = schema | description if isinstance(schema, dict) else schema
        tools.append(with_properties(marked_tool, properties) if properties else marked_tool)
    return marked_messages, options | {"tools": tools} if tools else options, parts
