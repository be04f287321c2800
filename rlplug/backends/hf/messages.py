"""The shapes that a chat's messages come in, and that templates want."""

import json
from contextlib import suppress
from typing import Any, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def is_speech(message: dict[str, Any]) -> bool:
    """Words beside a tool call count as reasoning, which templates drop by design."""
    content = message.get("content")
    return isinstance(content, str) and bool(content.strip()) and not message.get("tool_calls")


def called_tools(message: dict[str, Any]) -> list[str]:
    """The names of the tools that it calls."""
    calls = message.get("tool_calls")
    functions = [x.get("function") or x for x in calls if isinstance(x, dict)] if isinstance(calls, list) else []
    return [str(function.get("name") or "") for function in functions if isinstance(function, dict)]


def with_arguments_decoded(message: dict[str, Any]) -> dict[str, Any]:
    def decoded(call: Any) -> Any:
        match call:
            case {"function": dict(function)}:
                return call | {"function": decoded(function)}
            case {"arguments": str(text)} if text.lstrip().startswith("{"):
                with suppress(ValueError):  # A malformed call stays as it was made.
                    return call | {"arguments": json.loads(text)}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(decoded, calls))} if isinstance(calls, list) else message


def in_parts(messages: Messages) -> Messages:
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in messages
    ]
