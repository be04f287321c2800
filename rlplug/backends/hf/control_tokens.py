"""Decides which of the tokens that a message spells out stay text, by the means of `quoting.py`.

A *control token* opens or closes a turn, as `<|im_end|>` does. One within a message would end the message early.
A *format tag*, such as `<think>`, is one that a prompt may name to ask for a format, so the model gets it as its token.
"""

import re
from collections.abc import Collection
from typing import Any

from rlplug.backends.hf.messages import Message, Messages
from rlplug.backends.hf.quoting import Quoting, any_of, map_texts
from rlplug.interfaces.errors import RlplugError
from rlplug.toolkit.reasoning import REASONING_TAGS

_FORMAT_TAG = re.compile(r"</?(?:think|answer|tools?|tool_\w+)>|\[/?THINK\]")


class ControlTokens:
    def __init__(self, tokenizer: Any, structure: str, end_ids: Collection[int], vision_ids: Collection[int]) -> None:
        """`structure` is a chat as the template renders it. `vision_ids` stand for or around an image."""
        added = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._ends = {added[token_id] for token_id in end_ids if token_id in added}
        control = set(self._ends)
        for token_id, token in added.items():
            is_tag_of_template = token.startswith(("<", "[")) and token in structure
            if token_id in (tokenizer.bos_token_id, tokenizer.pad_token_id, *vision_ids) or is_tag_of_template:
                control.add(token)
        control = {token for token in control if not _FORMAT_TAG.fullmatch(token)}

        self.quoting = Quoting(self.special | control)
        self._all = any_of(self.special | control)
        self._control = any_of(control)
        reasoning_tags = " ".join([*REASONING_TAGS, *REASONING_TAGS.values()])
        self._control_outside_reasoning = any_of(token for token in control if token.lower() not in reasoning_tags)
        self.markup = {token for token in self.special | control if not _FORMAT_TAG.fullmatch(token)}
        """The tokens that are never part of a reply's text."""

    def quoted(self, messages: Messages, has_prefill: bool = False) -> Messages:
        """The messages with their control tokens as text. A prefill stays as it is, since it may need them."""
        finished = messages[:-1] if has_prefill else messages
        return [self._quoted(message) for message in finished] + messages[len(finished) :]

    def quoted_value(self, value: Any) -> Any:
        """A tool's schema, arguments or result, with all special tokens as text."""
        return map_texts(lambda text: self.quoting.quote(text, self._all), value)

    def refuse_formatted(self, messages: Messages) -> None:
        """Refuses a user's message that is a whole prompt already, with the template's own tokens."""
        for message in messages:
            if message["role"] != "user" or not self._control.match(message["content"].lstrip()):
                continue
            tokens = self._control.findall(message["content"])
            if len(tokens) > 1 and tokens[-1] not in self._ends:
                raise RlplugError(
                    f"A user's message is formatted with the chat template already ({message['content']!r:.60}). "
                    "Give such prompts as text, and set task.chat=false."
                )

    def _quoted(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "tool":
            return message | {"content": self.quoted_value(content)}
        if message["role"] != "assistant":
            return message | {"content": self.quoting.quote(content, self._control)}

        for token in self._ends:  # The template adds the end token itself.
            if content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        quoted = message | {"content": self.quoting.quote(content, self._control_outside_reasoning)}
        if "reasoning_content" in message:
            quoted["reasoning_content"] = self.quoting.quote(message["reasoning_content"], self._control)
        if "tool_calls" in message:
            quoted["tool_calls"] = self.quoted_value(message["tool_calls"])
        return quoted
