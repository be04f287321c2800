"""The one form of a request and of its answer, and what the modules that translate each API to and from it share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from rlplug import Message, RlplugError, Turn
from rlplug.toolkit import is_image_part, read_image, read_messages, read_tools

Json: TypeAlias = dict[str, Any]
MODEL = "policy"

SET_BY_THE_RUN = (
    *("temperature", "top_p", "top_k", "seed", "truncation"),
    *("reasoning", "reasoning_effort", "thinking", "effort", "verbosity"),
)
"""Agents send these by default, for another model. The run's own settings take their place."""
_BOOKKEEPING = (
    *("model", "stream", "stream_options", "store", "metadata", "user", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    *("service_tier", "speed", "inference_geo", "diagnostics", "storage_routing", "billing_policy"),
    *("server_timeout_minutes", "max_tool_calls"),
)
"""These change neither the prompt nor the completion. The last counts only hosted tools' calls."""
_NEUTRAL_VALUES: dict[str, object] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "top_logprobs": 0,
    "background": False,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "format": {"type": "text"},
    "function_call": "none",
    "resumption": {"type": "disabled"},
}
"""With these values, a field that is not served asks for nothing."""
_TOOL_FLAGS = ("strict", "cache_control", "eager_input_streaming", "defer_loading", "allowed_callers")
"""These address a provider's server, and no model reads them."""


class EpisodeError(Exception):
    """The episode cannot have this completion. What the model wrote in it may be the cause, so the run goes on."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Json]
    most_calls: int | None = None
    """A completion with more tool calls than this comes back as text."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    choices: int = 1
    chat_template_kwargs: Json = field(default_factory=dict)
    previous: Turn | None = None
    """The turn that the request names as the one that it continues."""


@dataclass(frozen=True)
class Reply:
    """One completion, as the agent gets it."""

    turn: Turn
    message: Message
    finish: Literal["end", "length", "tool_calls", "stop"]
    stop_text: str | None
    """Under `stop`, which of the request's stop strings it was."""
    reasoning_tokens: int


class Api(ABC):
    """One provider's format. An instance serves one episode."""

    @abstractmethod
    def read(self, body: Json) -> ChatRequest:
        """Raises `RlplugError` for whatever cannot be honoured."""

    @abstractmethod
    def write(self, body: Json, replies: list[Reply]) -> Json:
        """The answer to the request `body`."""

    @abstractmethod
    def stream(self, body: Json, answer: Json) -> Iterator[str]:
        """A finished answer as server-sent events. Turns are sampled in batches, so no token is ready sooner."""

    def error(self, status: int, message: str, code: str) -> Json:
        """In OpenAI's shape, unless the API has its own."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def refuse_other_fields(body: Json, served: Collection[str] = ()) -> None:
    """Every field of a request is served, set by the run, without effect, or refused."""
    for name, value in body.items():
        if name in served or name in SET_BY_THE_RUN or name in _BOOKKEEPING:
            continue
        if value not in (None, [], {}, _NEUTRAL_VALUES.get(name)):
            raise not_served(name, value)


def not_served(name: str, value: Any) -> RlplugError:
    fix = "Leave it out, and say what you want in the prompt."
    if name in ("format", "response_format"):
        fix = "Remove the output's schema (output_type in openai-agents), and ask for that form in the prompt."
        value = value.get("type") if isinstance(value, dict) else value
    return RlplugError(
        f"{name}={value!r:.80} cannot be honoured: the model samples freely, from the messages and tools alone. {fix}"
    )


def read_conversation(messages: list[Json]) -> list[Message]:
    """The messages as every chat template takes them: one system message first, and results in their calls' order."""
    if not messages:
        raise RlplugError("it has no messages.")
    conversation: list[Message] = []
    for message in read_messages(messages):
        if message["role"] == "developer":
            message["role"] = "system"
        if len(conversation) == 1 and conversation[0]["role"] == message["role"] == "system":
            conversation[0]["content"] += "\n\n" + message["content"]
        else:
            conversation.append(message)
    for index, message in enumerate(conversation):
        if "tool_calls" in message:
            _order_results(conversation, index)
    return conversation


def _order_results(conversation: list[Message], index: int) -> None:
    """Sorts and names the results after the calls at `index`. Most templates show no ids, so only the order tells."""
    names = {call.get("id"): call["function"]["name"] for call in conversation[index]["tool_calls"]}
    end = index + 1
    while end < len(conversation) and conversation[end]["role"] == "tool":
        end += 1
    results = conversation[index + 1 : end]
    if not all("tool_call_id" in result and result["tool_call_id"] in names for result in results):
        return
    for result in results:
        result.setdefault("name", names[result["tool_call_id"]])
    conversation[index + 1 : end] = sorted(results, key=lambda result: list(names).index(result["tool_call_id"]))


def result_text(content: Any) -> Any:
    """A tool's result, with its parts joined. Each is a value of its own, as when an MCP tool returns a list."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if is_image_part(part):
            texts.append(str(read_image(part)))
        elif part["type"] in ("text", "input_text", "output_text"):
            texts.append(part["text"])
        else:
            raise RlplugError(f"a tool's result has a part of type {part['type']!r}. Give only text and images.")
    return "\n".join(texts)


def read_functions(tools: Any, kinds: Sequence[str | None]) -> list[Json]:
    """The tools' schemas, the same in every API. `kinds` are the types under which this API lists a function."""
    for tool in tools or []:
        if tool.get("type") not in kinds:
            raise RlplugError(f"a tool has the type {tool.get('type')!r}. Define it as a function that the agent runs.")
    functions = []
    for tool in read_tools(tools):
        given = tool["function"]
        names = dict.fromkeys(["name", "description", "parameters", *given])
        function = {name: given[name] for name in names if name in given and name not in _TOOL_FLAGS}
        functions.append({"type": "function", "function": function})
    return functions


def most_calls(tool_choice: Any, parallel: bool) -> int | None:
    if tool_choice == "none":
        return 0
    if tool_choice not in (None, "auto"):
        raise not_served("tool_choice", tool_choice)
    return None if parallel else 1


def stop_texts(body: Json, name: str) -> tuple[str, ...]:
    stop = body.get(name) or []
    texts = [stop] if isinstance(stop, str) else stop
    if not isinstance(texts, list) or not all(isinstance(text, str) and text for text in texts):
        raise RlplugError(f"{name} must be a list of texts, none of them empty.")
    return tuple(texts)


def positive_int(body: Json, name: str) -> int | None:
    value = body.get(name)
    if value is not None and (type(value) is not int or value < 1):
        raise RlplugError(f"{name} must be a whole number, 1 or more.")
    return value
