"""Reads a conversation and its tools from any common layout into one form, `Message`.

The layouts are OpenAI's (old, new and Responses), Anthropic's, Gemini's, ShareGPT, LLaMA-Factory's and ms-swift's. They
differ mostly in their names for the same things, which the tables here list. What cannot be carried over is refused.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Message, ToolCall
from rlplug.toolkit.image_values import is_image, is_image_part, read_image

_ROLE_NAMES: dict[Literal["system", "developer", "user", "assistant", "tool"], tuple[str, ...]] = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "ai", "bot", "chatbot", "chatgpt", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "tool_response", "function_response", "ipython", "environment"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_CALL_ROLES = ("function_call", "tool_call")
"""The content of a message with such a role is a call, written as JSON."""

_ROLE_FIELDS = ("role", "from")
_CONTENT_FIELDS = ("content", "value", "parts", "text", "refusal")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_CALL_FIELDS = ("tool_calls", "function_call")
_LOSS_FIELDS = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_METADATA_FIELDS = (
    *("id", "uuid", "message_id", "parent_id", "type", "status", "phase", "model", "finish_reason", "usage"),
    *("timestamp", "created", "created_at", "lang", "language", "metadata", "annotations", "cache_control"),
)
"""Fields that describe a message, and that no model reads. Numbers and truth values under other names do so too."""
_KNOWN_FIELDS = {
    *(*_ROLE_FIELDS, *_CONTENT_FIELDS, *_REASONING_FIELDS, *_CALL_FIELDS, *_LOSS_FIELDS, *_METADATA_FIELDS),
    *("name", "tool_call_id"),
}

_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_RESULT_PARTS = ("tool_result", "function_call_output")
_REASONING_PARTS = ("reasoning", "thinking")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_messages(messages: Sequence[Any], ignore: Collection[str] = ()) -> list[Message]:
    """Converts a conversation in any common layout. Raises `RlplugError` for a role, part or field that would be lost.

    A call that has a message to itself joins the assistant's message before it. A result that is a part of a message
    becomes a `tool` message. An image becomes its tag in the content: see `read_image` for the forms that it may have.
    `ignore` names the fields of messages to pass over. Converting twice changes nothing.
    """
    converted: list[Message] = []
    for number, message in enumerate(messages, 1):
        may_join = bool(converted) and "reasoning_content" in converted[-1]
        if _is_plain(message) and not may_join:  # Most are, and a data set may have millions.
            converted.append(cast(Message, dict(message)))
            continue
        try:
            _append(converted, message, ignore)
        except RlplugError as error:
            raise RlplugError(f"message {number} {error}") from error
    return converted


def read_tools(tools: Any) -> list[dict[str, Any]]:
    """Converts tools' schemas, or their JSON text, to a list of `{"type": "function", "function": SCHEMA}`."""
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return []
    if isinstance(tools, str):
        return read_tools(_from_json(tools, "the tools are"))
    if isinstance(tools, list | tuple):
        return [tool for item in tools for tool in read_tools(item)]
    if not isinstance(tools, Mapping):
        raise RlplugError(f"a tool is {tools!r:.60}, where a JSON schema with a name is expected.")
    declarations = _first(tools, "functionDeclarations", "function_declarations")
    if declarations is not None:
        return read_tools(declarations)
    if tools.get("type") not in (None, "function", "custom"):
        raise RlplugError(f"a tool has the type {tools['type']!r}, and only functions can be shown to the model.")

    function = tools.get("function") or {key: value for key, value in tools.items() if key != "type"}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RlplugError(f"a tool has no name: {tools!r:.80}.")
    schema = {"parameters" if key == "input_schema" else key: value for key, value in _present(function).items()}
    if isinstance(schema.get("parameters"), str):
        schema["parameters"] = _from_json(schema["parameters"], f"the parameters of {schema['name']} are")
    return [{"type": "function", "function": schema}]


def is_conversation(value: Any) -> bool:
    """Whether a value is meant as a list of messages, in any layout. `read_messages` may still refuse it."""
    if not isinstance(value, list) or not value or not all(isinstance(item, Mapping) for item in value):
        return False
    has_body = any(name in value[0] for name in (*_CONTENT_FIELDS, *_CALL_FIELDS))
    return has_body and isinstance(_first(value[0], *_ROLE_FIELDS), str)


@dataclass
class _Body:
    """What one message of the source holds."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def _is_plain(message: Any) -> bool:
    if not isinstance(message, dict) or len(message) != 2:
        return False
    return isinstance(message.get("content"), str) and message.get("role") in ("user", "assistant", "system")


def _append(converted: list[Message], source: Any, ignore: Collection[str]) -> None:
    """Adds what one message of the source becomes. Errors complete the sentence "message 2 ..."."""
    if not isinstance(source, Mapping):
        raise RlplugError(f"is {source!r:.60}, where an object with a role and content is expected.")
    fields = {name: value for name, value in _present(source).items() if name not in ignore}
    is_item = _first(fields, *_ROLE_FIELDS) is None and fields.get("type") in (
        *_CALL_PARTS,
        *_RESULT_PARTS,
        "reasoning",
    )
    if is_item:  # The Responses API lists beside the messages what the others have as parts.
        fields = {"role": "assistant", "content": [fields]}
    role_name = str(_first(fields, *_ROLE_FIELDS)).strip().lower()
    if role_name not in _ROLES:
        found = "no role" if role_name == "none" else f"the unknown role {_first(fields, *_ROLE_FIELDS)!r}"
        raise RlplugError(f"has {found}. Use system, user, assistant or tool.")
    for name, value in fields.items():
        if name not in _KNOWN_FIELDS and not isinstance(value, int | float) and _adds_to(fields, value):
            raise RlplugError(f"has the field {name!r}, which would not reach the model. Move it into the content.")

    body = _read_body(fields, role_name)
    converted += body.results
    if body.results and not (body.text or body.reasoning or body.calls):
        return
    message = _message(fields, role_name, body)
    previous = converted[-1] if converted else None
    if previous and previous["role"] == message["role"] == "assistant":
        only_reasoned = "reasoning_content" in previous and not previous["content"] and "tool_calls" not in previous
        only_calls = body.calls and not body.text and not body.reasoning
        if (only_calls and (is_item or role_name in _CALL_ROLES)) or (only_reasoned and not body.reasoning):
            _join(previous, message)
            return
    converted.append(message)


def _adds_to(fields: dict[str, Any], value: Any) -> bool:
    """Whether a value holds more than nulls and the message's own texts, which LiteLLM repeats in a further field."""
    if isinstance(value, Mapping):
        return any(_adds_to(fields, item) for item in value.values())
    if isinstance(value, str):
        return value not in ("", _first(fields, *_CONTENT_FIELDS), _first(fields, *_REASONING_FIELDS))
    return value is not None and value != []


def _message(fields: dict[str, Any], role_name: str, body: _Body) -> Message:
    message = Message(role=_ROLES[role_name], content=body.text)
    if (body.reasoning or body.calls) and message["role"] != "assistant":
        raise RlplugError(f"has reasoning or a tool call, but its role is {role_name!r} and not assistant.")
    if body.reasoning:
        message["reasoning_content"] = body.reasoning
    if body.calls:
        message["tool_calls"] = body.calls
    if fields.get("tool_call_id"):
        message["tool_call_id"] = str(fields["tool_call_id"])
    if fields.get("name"):
        message["name"] = str(fields["name"])
    if message["role"] == "assistant" and not _is_trained(fields):
        message["loss"] = False
    return message


def _join(first: Message, second: Message) -> None:
    """Adds the rest of a turn to an assistant's message. As in ms-swift, the first call's `loss` holds for all."""
    follows_call = "tool_calls" in first and "loss" not in second
    if first.get("loss") != second.get("loss") and not follows_call:
        raise RlplugError("is one turn with the message before it, but only one of them trains. Mark both alike.")
    first["content"] += second["content"]
    if "tool_calls" in second:
        first["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]


def _is_trained(fields: dict[str, Any]) -> bool:
    trained = fields.get("masked") is not True  # torchtune's name, which has the opposite sense.
    for name in _LOSS_FIELDS:
        value = fields.get(name, True)
        spelled = str(value).lower()
        if spelled in ("false", "0", "0.0"):
            trained = False
        elif spelled not in ("true", "1", "1.0"):
            raise RlplugError(f"has {name}={value!r:.40}, but a message either trains or does not. Use 1 or 0.")
    return trained


def _read_body(fields: dict[str, Any], role_name: str) -> _Body:
    body = _Body()
    content = _only(fields, _CONTENT_FIELDS)
    if content is None:
        pass
    elif _are_parts(content, in_result=_ROLES[role_name] == "tool" and "parts" not in fields, role_name=role_name):
        for part in content if isinstance(content, list) else [content]:
            _add_part(body, part)
    elif role_name in _CALL_ROLES:
        _add_written_calls(body, content)
    else:
        body.text = _as_text(content)

    reasoning = _only(fields, _REASONING_FIELDS)
    if reasoning and not isinstance(reasoning, bool):
        body.reasoning += _text_of(reasoning)
    body.calls += _read_calls(_only(fields, _CALL_FIELDS))
    return body


def _are_parts(content: Any, in_result: bool, role_name: str) -> bool:
    """Whether content is a list of parts. A tool's result and a call may instead be any JSON value."""
    if role_name in _CALL_ROLES:
        return False
    if not in_result:
        return isinstance(content, list | Mapping)
    if not isinstance(content, list) or not content:
        return False
    if any(map(is_image, content)):
        return all(isinstance(part, str) or is_image(part) or _is_typed_part(part) for part in content)
    return all(map(_is_typed_part, content))


def _is_typed_part(part: Any) -> bool:
    if not isinstance(part, Mapping) or part.get("type") is None:
        return False
    return part["type"] in (*_TEXT_PARTS, *_RESULT_PARTS) or is_image_part(part)


def _add_part(body: _Body, part: Any) -> None:
    if is_image_part(part):
        body.text += _tag(part)
        return
    if not isinstance(part, Mapping):
        body.text += _as_text(part)
        return
    part = _present(part)
    kind = part.get("type")
    call = _first(part, "functionCall", "function_call")
    result = _first(part, "functionResponse", "function_response")
    if call is not None:
        body.calls += _read_calls(call)
    elif isinstance(result, Mapping):
        body.results.append(_result(result.get("response"), result.get("id"), result.get("name")))
    elif kind in _CALL_PARTS:
        body.calls += _read_calls(part.get("value", part))
    elif kind in _RESULT_PARTS:
        body.results.append(_result(_first(part, "content", "output"), _first(part, "tool_use_id", "call_id"), None))
    elif kind in _REASONING_PARTS or part.get("thought") is True:
        body.reasoning += _text_of(
            _first(part, *_REASONING_PARTS, "text", "value") or part.get("content") or part.get("summary")
        )
    elif kind in _TEXT_PARTS or (kind is None and "text" in part):
        body.text += _as_text(_first(part, "text", "value", "content", "refusal"))
    else:
        name = kind or next(iter(part), "empty")
        raise RlplugError(f"has a part of type {name!r}. Only text and images reach the model.")


def _tag(image: Any) -> str:
    try:
        return str(read_image(image))
    except RlplugError as error:
        name = (image.get("type") or next(iter(image))) if isinstance(image, Mapping) else "image"
        raise RlplugError(f"has a part of type {name!r} that cannot be read. {error}") from error


def _result(content: Any, call_id: Any, name: Any) -> Message:
    are_parts = _are_parts(content, in_result=True, role_name="tool")
    message = Message(role="tool", content=_text_of(content) if are_parts else _as_text(content))
    if call_id:
        message["tool_call_id"] = str(call_id)
    if name:
        message["name"] = str(name)
    return message


def _add_written_calls(body: _Body, content: Any) -> None:
    """Reads the content of a `function_call` message. In LLaMA-Factory's, reasoning may come first, and tags."""
    if not isinstance(content, str):
        body.calls += _read_calls(content)
        return
    reasoning = _LEADING_REASONING.match(content)
    if reasoning:
        body.reasoning = reasoning[1].strip("\n")
        content = content[reasoning.end() :]
    is_json = content.lstrip().startswith(("{", "["))
    tagged = [] if is_json else _TAGGED_CALL.findall(content)
    if tagged:
        body.text = _TAGGED_CALL.sub("", content).strip()
    body.calls += _read_calls(tagged or content)


def _read_calls(calls: Any) -> list[ToolCall]:
    """Reads one call or a list of them, as objects or as JSON text."""
    if calls is None:
        return []
    if isinstance(calls, str):
        return _read_calls(_from_json(calls, "has a tool call that is"))
    if isinstance(calls, list | tuple):
        return [call for item in calls for call in _read_calls(item)]
    function = (calls.get("function") or calls) if isinstance(calls, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RlplugError(f"has a tool call without a name: {calls!r:.80}.")
    name = function["name"]
    argument_fields = ("arguments", "parameters", "args", "input")
    for key in _present(function):
        if key not in ("name", "call_id", "index", "caller", *argument_fields, *_METADATA_FIELDS):
            raise RlplugError(f"calls {name} with the field {key!r}. Put a call's values under 'arguments'.")
    arguments = _first(function, *argument_fields) or {}
    if isinstance(arguments, str):
        arguments = _from_json(arguments, f"calls {name} with arguments that are")
    if not isinstance(arguments, Mapping):
        raise RlplugError(f"calls {name} with the arguments {arguments!r:.60}, which must be a JSON object.")

    call = ToolCall(type="function", function={"name": name, "arguments": dict(arguments)})
    call_id = _first(calls, "call_id", "id")
    if call_id:
        call["id"] = str(call_id)
    return [call]


def _text_of(value: Any) -> str:
    """Text, or the text of a list of parts."""
    if not isinstance(value, list):
        return _as_text(value)
    body = _Body()
    for part in value:
        _add_part(body, part)
    return body.reasoning + body.text


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return _tag(value) if is_image(value) else json.dumps(value, ensure_ascii=False, default=_as_json_text)


def _as_json_text(value: Any) -> str:
    return _tag(value) if is_image(value) else str(value)


def _from_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        raise RlplugError(f"{subject} not valid JSON ({error}): {text!r:.80}.") from error


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls. Arrow gives each object in a column the fields of all the others, as nulls."""
    return {name: value for name, value in fields.items() if value is not None}


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    """The value under the first of these names that has one, or None."""
    for name in names:
        if fields.get(name) is not None:
            return fields[name]
    return None


def _only(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The value of a field that has several names, or None. Servers may repeat one value under two of them."""
    filled = [name for name in names if fields.get(name) not in (None, "")]
    filled = [name for name in filled if fields[name] != []] or filled
    for name in filled[1:]:
        if fields[name] != fields[filled[0]]:
            raise RlplugError(f"has both {filled[0]!r} and {name!r}, and only one can reach the model. Keep one.")
    return fields[filled[0]] if filled else None
