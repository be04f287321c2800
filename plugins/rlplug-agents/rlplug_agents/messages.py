"""A chat request in OpenAI's format, brought into one form, so that equal conversations compare equal."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rlplug import Sampling

Message: TypeAlias = dict[str, Any]
MOST_CHOICES = 128
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
NEUTRAL: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("none",),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}
"""Any other value of these would have to change the sampling, and then the log-probs would not be the policy's."""


class BadRequest(Exception):
    """The agent gets it with the status 400."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[dict[str, Any]]
    may_call: bool
    sampling: Sampling
    choices: int

    @staticmethod
    def of(body: Any, sampling: Sampling, template_options: dict[str, Any]) -> "ChatRequest":
        """The run's temperature and filters hold, whatever the request says."""
        if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
            raise BadRequest("The body must be a JSON object with a list of messages.")
        for name, neutral in NEUTRAL.items():
            if body.get(name) is not None and body[name] not in neutral:
                raise BadRequest(f"{name}={body[name]!r:.80} would alter the samples that train. Leave it out.")
        options = body.get("chat_template_kwargs") or {}
        if not isinstance(options, dict) or template_options | options != template_options:
            raise BadRequest(
                f"chat_template_kwargs={options!r:.80} differ from the run's. Set them as task.chat_template_kwargs."
            )
        stop = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
        if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
            raise BadRequest("stop must be text or a list of texts, none of them empty.")
        asked = _count(body, "max_completion_tokens") or _count(body, "max_tokens") or sampling.max_new_tokens
        if (choices := _count(body, "n") or 1) > MOST_CHOICES:
            raise BadRequest(f"n must be at most {MOST_CHOICES}.")
        own = replace(sampling, max_new_tokens=min(asked, sampling.max_new_tokens), stop=(*sampling.stop, *stop))
        try:
            messages, tools = list(map(normalised, body["messages"])), list(map(_tool, body.get("tools") or []))
        except (LookupError, TypeError, AttributeError) as error:
            raise BadRequest(f"A message or a tool is not in OpenAI's format ({error!r}).") from error
        return ChatRequest(messages, tools, bool(tools) and body.get("tool_choice") != "none", own, choices)


def normalised(message: Message) -> Message:
    """As chat templates take it. Clients drop reasoning from a history, so it is left out."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        if kinds := {part["type"] for part in content} - {"text"}:
            raise BadRequest(f"A message has a part of type {min(kinds)}, and only text reaches the model.")
        content = "".join(part["text"] for part in content)
    # JSON can spell half a character, which no tokenizer takes.
    plain: Message = {"role": ROLES[message["role"]], "content": content.encode(errors="replace").decode()}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [{"id": call.get("id"), "type": "function", "function": _called(call)} for call in calls]
    return plain | ({"tool_call_id": message["tool_call_id"]} if message.get("tool_call_id") else {})


def identity(message: Message) -> str:
    """Agents strip a completion before they put it into the history, and may number its calls anew."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True)


def _called(call: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = call["function"].get("arguments") or {}
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    return {"name": call["function"]["name"], "arguments": arguments}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    described = {key: value for key, value in tool["function"].items() if key in ("description", "parameters")}
    return {"type": "function", "function": {"name": tool["function"]["name"], **described}}


def _count(body: dict[str, Any], name: str) -> int | None:
    if (value := body.get(name)) is not None and (type(value) is not int or value < 1):
        raise BadRequest(f"{name} must be a whole number, 1 or more.")
    return value
