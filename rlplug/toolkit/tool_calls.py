"""Conversations in which a model calls tools, for the generators of tools and agents.

Where the chat template can, it shows the tools and the results, and the model calls them in its family's own form.
What the template cannot do is done in the messages' text, in *Hermes' form*: JSON between <tool_call> tags.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, TypeAlias

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image, images_in_text
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.replies import MalformedCall, ParsedReply, ToolCall
from rlplug.interfaces.types import Message, Turn
from rlplug.toolkit.call_syntax import HERMES
from rlplug.toolkit.conversation import read_messages
from rlplug.toolkit.image_tags import images_in, without_images
from rlplug.toolkit.reasoning import CompletionReader, after_reasoning
from rlplug.toolkit.reply_format import ReplyFormat

logger = logging.getLogger(__name__)
Schemas: TypeAlias = Sequence[dict[str, Any]]
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "A tool."}}
_IGNORES_TOOLS = "ignores tools"


@dataclass(frozen=True)
class _Support:
    """What the chat template is used for."""

    tools: bool
    calls: bool
    system: bool = True


@dataclass
class ToolChat:
    """Encodes a conversation with tools for one model, and reads the model's turns in it."""

    tokenizer: Tokenizer
    options: dict[str, Any]
    """The chat template's keywords. Any "tools" among them give way to those that a method is passed."""
    describe_in: Literal["auto", "template", "system"] = "auto"
    """With "template", a template that cannot do it all is refused. With "system", it is not asked to do any of it."""
    _found: list[_Support] = field(default_factory=list, repr=False)
    """Holds the answer of `_support`. Copies with other options share it."""

    def encode(self, messages: list[Message], tools: Schemas) -> list[int]:
        """The ids of a whole prompt. A last message of the assistant's is continued."""
        converted = self._converted(messages)
        if tools and not self._support.tools:
            example = self.tokenizer.call_example() if self._support.calls else None
            described = with_tool_instructions(converted, tools, example)
            if not self._support.system and converted[0]["role"] == "user":
                instructions, question, *rest = described
                described = [question | {"content": f"{instructions['content']}\n\n{question['content']}"}, *rest]
            converted = described
        return self.tokenizer.encode(converted, **self._options(tools))

    def encode_after(self, turn: Turn, history: list[Message], messages: list[Message], tools: Schemas) -> list[int]:
        """The ids of the next prompt: the turn's own, and then `messages`. `history` is what came before the turn."""
        calls = iter(self.parse(turn, tools).calls)
        named = []
        for message in messages:
            call = next(calls, None) if message["role"] == "tool" else None
            if isinstance(call, ToolCall) and "name" not in message:  # Results answer the calls in their order.
                message = message | {"name": call.name}
            named.append(message)
        options = self._options(tools)
        added = self.tokenizer.encode_after(self._converted(history), turn.ids, self._converted(named), **options)
        return turn.prompt_ids + turn.ids + added

    def parse(self, turn: Turn, tools: Schemas) -> ParsedReply:
        """The turn's reasoning, text and calls, which may be malformed."""
        return self.tokenizer.parse_reply(turn, tools, hermes=not self._support.calls)

    def read(self, turn: Turn, tools: Schemas, calls_allowed: bool = True, history: Sequence[Message] = ()) -> Message:
        """The turn as a message. If a call is malformed or not allowed, all calls stay in the content, as text.

        So does the reasoning, if a system or user message in `history` names its tags: that caller will look for them.
        """
        reply = self.parse(turn, tools)
        message = Message(role="assistant", content=reply.after_reasoning if reply.calls else reply.content)
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        calls = [call for call in reply.calls if isinstance(call, ToolCall)]
        if calls_allowed and calls and len(calls) == len(reply.calls):
            message["content"] = reply.content
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls
            ]
        elif reply.reasoning and _names_reasoning_tags(history):
            return Message(role="assistant", content=CompletionReader(self.tokenizer).text(turn))
        return message

    def _converted(self, messages: list[Message]) -> list[Message]:
        messages = read_messages(messages)
        if not self._support.calls:
            return without_tool_role([_with_calls_as_text(message) for message in messages])
        images = images_in([message["content"] for message in messages if message["role"] == "tool"])
        if images and not self._takes_in_a_result(images[0]):
            return _with_images_after_results(messages)
        return messages

    def _takes_in_a_result(self, image: Image) -> bool:
        """Whether the template writes an image that is in a tool's message. Many write only the user's."""
        return _call_obstacle(self.tokenizer, self._options([_PROBE_TOOL]), result_text=str(image)) is None

    def _options(self, tools: Schemas) -> dict[str, Any]:
        return self.options | {"tools": list(tools) if tools and self._support.tools else None}

    @property
    def _support(self) -> _Support:
        if not self._found:
            self._found.append(self._find_support())
        return self._found[0]

    def _find_support(self) -> _Support:
        plain = {name: value for name, value in self.options.items() if name != "tools"}
        if self.describe_in == "system":
            return _Support(tools=False, calls=False, system=_takes_system(self.tokenizer, plain))
        obstacle = template_obstacle(self.tokenizer, [_PROBE_TOOL], plain)
        if obstacle is None:
            return _Support(tools=True, calls=True)
        if self.describe_in == "template":
            raise RlplugError(f"The model's chat template {obstacle}. Set generator.describe_in=system.")
        logger.info("The model's chat template %s. The first message describes any tools instead.", obstacle)
        # DeepSeek's templates write calls and results, and leave the tools to the system message.
        has_own_calls = bool(self.tokenizer.call_example()) and _call_obstacle(self.tokenizer, plain) is None
        calls = has_own_calls and obstacle == _IGNORES_TOOLS
        return _Support(tools=False, calls=calls, system=_takes_system(self.tokenizer, plain))


def tool_calls_of(turn: Turn, tokenizer: Tokenizer, tools: Schemas = ()) -> list[ToolCall | MalformedCall]:
    """The calls in a turn's completion, in order, without those in its reasoning. `tools` give their types."""
    return tokenizer.parse_reply(turn, tools).calls


def read_calls(reply: str) -> list[ToolCall | MalformedCall]:
    """The calls in Hermes' form in a text, without those in its reasoning."""
    return ReplyFormat(calls=HERMES).read(reply, {}).calls


def template_obstacle(tokenizer: Tokenizer, schemas: Schemas, plain: dict[str, Any]) -> str | None:
    """Why the chat template cannot serve these tools, or None if it can. `plain` has the template's other options."""
    messages = [Message(role="user", content="Hello.")]
    tokenizer.encode(messages, **plain)  # An error that has nothing to do with tools is raised as it is.
    try:
        tokenizer.encode(messages, **plain, tools=list(schemas))
    except RlplugError:
        return _IGNORES_TOOLS
    return _call_obstacle(tokenizer, plain | {"tools": list(schemas)})


def _call_obstacle(tokenizer: Tokenizer, options: dict[str, Any], result_text: str = "1") -> str | None:
    if tokenizer.call_example() is None:
        return "writes no tool calls that can be read back"
    messages = [Message(role="user", content="Hello.")]
    result = Message(role="tool", content=result_text, name="probe")
    try:
        tokenizer.encode_after(messages, tokenizer.encode("1")[-1:], [result], **options)
    except RlplugError as error:
        return f"takes no tool's result ({error})"
    return None


def _takes_system(tokenizer: Tokenizer, options: dict[str, Any]) -> bool:
    """Whether a system message reaches the model. Gemma 2's template refuses one."""
    messages = [Message(role="system", content="probe0rule"), Message(role="user", content="Hello.")]
    try:
        ids = tokenizer.encode(messages, **options)
    except RlplugError:
        return False
    return ids != tokenizer.encode(messages[1:], **options)


def with_tool_instructions(messages: list[Message], schemas: Schemas, example: str | None = None) -> list[Message]:
    """Describes the tools in the system message, for a chat template that has no place for them."""
    listed = "\n".join(json.dumps(schema["function"]) for schema in schemas)
    text = f"You can call these tools:\n{listed}\nTo call one, write {example or HERMES.example}"
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [Message(role="system", content=text), *messages]


def without_tool_role(messages: list[Message]) -> list[Message]:
    """Turns tool results into user messages, for a template without tools. Consecutive results are joined."""
    converted: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            content = f"<tool_response>{message['content']}</tool_response>"
            if previous_role == "tool":
                content = f"{converted.pop()['content']}\n{content}"
            converted.append(Message(role="user", content=content))
        else:
            converted.append(message)
        previous_role = message["role"]
    return converted


def _with_images_after_results(messages: list[Message]) -> list[Message]:
    """Moves the images of consecutive tool results to a message of the user's after them."""
    converted: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if not are_results:
            converted += run
            continue
        tags = ""
        for result in run:
            tags += "".join(map(str, images_in_text(result["content"])))
            converted.append(result | {"content": without_images(result["content"], "[image]")})
        if tags:
            converted.append(Message(role="user", content=tags))
    return converted


def _with_calls_as_text(message: Message) -> Message:
    converted = message.copy()
    for call in converted.pop("tool_calls", []):
        converted["content"] += ToolCall(**call["function"]).text()
    return converted


def _names_reasoning_tags(messages: Sequence[Message]) -> bool:
    for message in messages:
        is_instruction = message["role"] in ("system", "developer", "user")
        if is_instruction and after_reasoning(message["content"]) != message["content"]:
            return True
    return False
