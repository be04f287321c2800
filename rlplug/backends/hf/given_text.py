"""Encodes completions that the data gives, so that each trains in the context that the model would sample it in.

No template needs `{% generation %}` markers. Each of the assistant's messages is rendered as the last of its
conversation, since a template may rewrite earlier ones, as Qwen3's drops their reasoning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rlplug.backends.hf.chat_template import ChatTemplate
from rlplug.backends.hf.messages import Messages
from rlplug.backends.hf.quoting import any_of
from rlplug.backends.prefix_tree.tree import common_length
from rlplug.interfaces.errors import RlplugError

Encoded: TypeAlias = tuple[list[int], list[int]]
"""The ids before a turn, and its own."""


@dataclass(frozen=True)
class Ends:
    """A tokenizer's end tokens."""

    usual: int | None
    texts: dict[int, str]

    def closed(self, ids: list[int]) -> list[int]:
        if ids and ids[-1] in self.texts:
            return ids
        if self.usual is None:
            raise RlplugError("The model has no end token to close a completion with. Set its tokenizer's eos_token.")
        return [*ids, self.usual]


def plain_turn(prompt: str, completion: str, encode: Callable[[str], list[int]], ends: Ends) -> Encoded:
    """A token that spans both texts counts as the completion's. Nothing predicts the very first."""
    whole = ends.closed(encode(prompt + completion))
    start = max(min(common_length(encode(prompt), whole), len(whole) - 1), 1)
    return whole[:start], whole[start:]


@dataclass(frozen=True)
class ChatTurns:
    template: ChatTemplate
    options: dict[str, Any]
    ids: Callable[[str], list[int]]
    quote: Callable[[str], str]
    ends: Ends

    def of(self, prompt: Messages, completion: Messages) -> list[Encoded]:
        """A message with `"weight": 0` is only context. A first one of the assistant's continues a prefill."""
        messages, prefill = [*prompt, *map(self._without_end_tokens, completion)], None
        if prompt[-1]["role"] == completion[0]["role"] == "assistant":
            prefill, first = self.template.prompt(prompt, self.options), messages.pop(len(prompt))
            joined = (prompt[-1].get("content") or "") + (first.get("content") or "")
            messages[len(prompt) - 1] = first | {"content": joined}
        turns = []
        for place in range(len(prompt) - (prefill is not None), len(messages)):
            if messages[place]["role"] == "assistant" and messages[place].get("weight") != 0:
                opening, text = self.template.opening_and_reply(messages[: place + 1], self.options)
                turns.append(self._turn(prefill if prefill and place < len(prompt) else opening, text))
        return turns

    def _turn(self, opening: str, text: str) -> Encoded:
        """What a template writes after the end token is never sampled."""
        whole = self.ids(text)
        start = common_length(self.ids(opening), whole)
        end = next((place for place in range(start, len(whole)) if whole[place] in self.ends.texts), len(whole))
        return whole[:start], self.ends.closed(whole[start : end + 1])

    def _without_end_tokens(self, message: dict[str, Any]) -> dict[str, Any]:
        """The template adds the one that ends the message. Any that its text spells out earlier stays text."""
        if message["role"] != "assistant" or not isinstance(content := message.get("content"), str):
            return message
        for text in self.ends.texts.values():
            content = content.rstrip().removesuffix(text) if content.rstrip().endswith(text) else content
        return message | {
            "content": any_of(filter(None, self.ends.texts.values())).sub(lambda token: self.quote(token[0]), content)
        }
