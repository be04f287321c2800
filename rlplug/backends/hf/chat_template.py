"""Renders messages with a model's chat template, and makes sure that their text gets through.

Templates drop what they do not expect without a word: a list of parts, a system message, a prefill's reasoning.
"""

import inspect
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from rlplug.backends.hf.messages import (
    Messages,
    called_tools,
    in_parts,
    is_speech,
    is_text_part,
    with_arguments_decoded,
)
from rlplug.backends.hf.quoting import MARK
from rlplug.interfaces.errors import RlplugError

logger = logging.getLogger(__name__)
Options: TypeAlias = dict[str, Any]
CLOSED = {"add_generation_prompt": False, "continue_final_message": False}
OPENED = {"add_generation_prompt": True, "continue_final_message": False}
_FIRST_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z]+\])")
_PRINTED_PART = re.compile(rf"""['"]text['"]: ?['"]{MARK}""")


class Refusal(Exception):
    """Why the template cannot render some messages."""


@dataclass(frozen=True)
class Treatment:
    """What a template does with a sequence of roles, whatever the messages say."""

    as_parts: bool = False
    """Whether it reads content only from a list of parts, as some vision models' templates do."""
    dropped: tuple[int, ...] = ()


class ChatTemplate:
    def __init__(self, tokenizer: Any, checked: bool) -> None:
        """Unless `checked`, the result is the template's own, and a loss of text is only a warning."""
        self._tokenizer, self._checked = tokenizer, checked
        self._treatments: dict[object, Treatment] = {}
        self._warned: set[str] = set()

    def prompt(self, messages: Messages, options: Options) -> str:
        """Ready for the completion."""
        if not messages:
            raise RlplugError("A prompt has no messages. Give it a user's message.")
        return self._text(messages, _for_reply(messages, options))

    def exchange(self, messages: Messages) -> str:
        """A finished chat, for a classifier. Many of those were trained without a system message."""
        return self._text(messages, CLOSED, ignored=("system",))

    def opening_and_reply(self, messages: Messages, options: Options) -> tuple[str, str]:
        """The prompt for the last message, which is the assistant's, and that prompt with the message, closed.

        The template's own rendering counts where it keeps the history and the message's text, and gives that no
        second reasoning block.
        """
        *history, reply = self.flattened(messages)
        opening = self._text(history, options | OPENED)
        try:
            whole, content = self._render([*history, reply], options | CLOSED), reply.get("content") or ""
            tail = self._render([*history[:-1], history[-1] | {"content": MARK}], options | OPENED).rpartition(MARK)[2]
            stem = opening.removesuffix(tail)
            added = whole[len(stem) :]
            thinks_twice = added.count("<think>") > content.count("<think>") > 0
            if not all(name in added for name in called_tools(reply)):
                raise Refusal("it does not write the assistant's tool calls")
            if whole.startswith(stem) and (not is_speech(reply) or (_contains(added, content) and not thinks_twice)):
                return opening, whole
            marked = self._render([*history, {"role": "assistant", "content": MARK}], options | CLOSED)
            if reply.get("tool_calls") or MARK not in marked:
                raise Refusal("it does not write the assistant's message after the prompt for it")
            return opening, self._opening(history, content, options | OPENED) + content + marked.rpartition(MARK)[2]
        except Refusal as error:
            raise _refused(error) from error

    def unchecked(self, messages: Messages, options: Options) -> str:
        """Like `prompt`, for a caller that checks the result itself."""
        try:
            return self._render(self.flattened(messages), _for_reply(messages, options))
        except Refusal as error:
            raise _refused(error) from error

    def structure(self) -> str:
        """What it writes around the messages of a short chat."""
        chat = [{"role": role, "content": MARK} for role in ("system", "user", "assistant", "user")]
        for start in (0, 1, 3):  # Not all templates take a system message, or several turns.
            try:
                return self._render(chat[start:], OPENED)
            except Refusal:
                continue
        return ""

    def flattened(self, messages: Messages) -> Messages:
        """With each list of parts as one text. A tool's result may be any JSON, which templates print themselves."""
        flat = list(messages)
        for index, message in enumerate(messages):
            if isinstance(content := message.get("content"), list | tuple | dict):
                parts = [content] if isinstance(content, dict) else content
                if message["role"] != "tool" or (parts and all(map(is_text_part, parts))):
                    flat[index] = message | {"content": self._text_of(parts, message["role"])}
        return flat

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _text(self, messages: Messages, options: Options, ignored: tuple[str, ...] = ()) -> str:
        try:
            if self._checked:
                return self._whole(messages, options, ignored)
            text = self._apply(messages, options)
        except Refusal as error:
            raise _refused(error) from error
        try:
            intact = self._whole(messages, options, ignored) == text
        except (Refusal, RlplugError):
            intact = False
        if not intact:
            self.warn_once("The chat template loses or alters the text of a prompt, and model.check_prompts is off.")
        return text

    def _whole(self, messages: Messages, options: Options, ignored: tuple[str, ...]) -> str:
        """Templates may trim the assistant's earlier turns, and format a tool's result. All else must be there."""
        flat = self.flattened(messages)
        text = (
            self._continued(flat, options) if options["continue_final_message"] is True else self._render(flat, options)
        )
        dropped = self._treatment(flat, options).dropped
        for index, message in enumerate(flat):
            role, content = message["role"], message.get("content")
            if not all(name in text for name in called_tools(message)):
                self.warn_once("The model's chat template drops tool calls. Write them in the messages' text.")
            if role in ignored or not isinstance(content, str):
                continue
            if index in dropped:
                _lost("drops", role, content)
            if role not in ("assistant", "tool") and content not in text and not _contains(text, content):
                if role != "system" or not _contains_most(text, content):
                    _lost("loses text of", role, content)
                # Some read switches there, such as /no_think.
                self.warn_once("The model's chat template rewrites the system message. Check the prompt that it gives.")
        return text

    def _continued(self, messages: Messages, options: Options) -> str:
        """The template's own continuation, unless that alters the prefill or gives it a second reasoning block."""
        *history, last = messages
        prefill = last.get("content")
        if not history or not isinstance(prefill, str) or any(last[key] for key in last.keys() - {"role", "content"}):
            return self._render(messages, options)
        try:
            text = self._render(messages, options)
        except Refusal:
            text = ""  # If more than the prefill is at fault, the history is refused below.
        if text and text.rstrip().endswith(prefill.strip()):
            if not prefill.lstrip().startswith("<think>"):
                return text
            before = text.rstrip().removesuffix(prefill.strip()).rstrip()
            if not before.endswith(("<think>", "</think>")):
                return text.rstrip() + prefill[len(prefill.rstrip()) :]
        return self._opening(history, prefill, options | OPENED) + prefill

    def _opening(self, history: Messages, prefill: str, options: Options) -> str:
        """The prompt for a completion, without a reasoning block that both it and the prefill would begin."""
        text = self._render(history, options)
        tail = self._render([*history[:-1], history[-1] | {"content": MARK}], options).rpartition(MARK)[2]
        if (tag := _FIRST_TAG.match(prefill)) and text.endswith(tail):
            either = f"{re.escape(tag[1])}|{re.escape(tag[1][0] + '/' + tag[1][1:])}"
            if begun := re.search(either, tail):
                return text.removesuffix(tail[begun.start() :])
        return text

    def _render(self, messages: Messages, options: Options) -> str:
        as_parts = self._treatment(messages, options).as_parts
        return self._with_calls(in_parts(messages) if as_parts else messages, options)

    def _with_calls(self, messages: Messages, options: Options) -> str:
        """OpenAI writes a call's arguments as JSON text. Most templates would encode that again, and a few need it."""
        if (decoded := list(map(with_arguments_decoded, messages))) != messages:
            with suppress(Refusal):  # If they are not the cause, it comes again below.
                return self._apply(decoded, options)
        return self._apply(messages, options)

    def _treatment(self, messages: Messages, options: Options) -> Treatment:
        """Found once for each sequence of roles, with marks in place of the texts: "1" would be found in any prompt."""
        spoken = [is_speech(message) for message in messages]
        key = *(message["role"] for message in messages), *spoken, *options
        if key not in self._treatments:
            self._warn_of_unread(options)
            marks = {index: f"{MARK}{index}x" for index, speaks in enumerate(spoken) if speaks}
            marked = [each | {"content": marks[i]} if i in marks else each for i, each in enumerate(messages)]
            ending, found = CLOSED if messages[-1]["role"] == "assistant" else OPENED, []
            for as_parts in (False, True):
                try:
                    text = self._with_calls(in_parts(marked) if as_parts else marked, options | ending)
                except Refusal:
                    continue  # Rendering the real messages reports it.
                if not (as_parts and _PRINTED_PART.search(text)):
                    found.append(Treatment(as_parts, tuple(index for index, mark in marks.items() if mark not in text)))
                if found and not found[-1].dropped:
                    break
            self._treatments[key] = min(found, key=lambda each: len(each.dropped), default=Treatment())
        return self._treatments[key]

    def _warn_of_unread(self, options: Options) -> None:
        source = str(self._tokenizer.chat_template)
        for name in sorted(options.keys() - inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()):
            if not re.search(rf"\b{re.escape(name)}\b", source):
                self.warn_once(f"The model's chat template does not read {name!r}. Check task.chat_template_kwargs.")

    def _apply(self, messages: Messages, options: Options) -> str:
        from jinja2 import TemplateError

        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(f"{str(error).strip().partition(chr(10))[0]:.240}") from error

    def _text_of(self, parts: Any, role: str) -> str:
        texts = []
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(part, str) or is_text_part(part):
                texts.append(part if isinstance(part, str) else part["text"])
            elif isinstance(kind, str) and "text" not in kind:
                self.warn_once(f"A message has a part of type {kind!r:.40}. Only text reaches the model.")
            else:
                raise RlplugError(
                    f"A {role} message has the part {part!r:.60}, which holds no text. "
                    """Write it as {"type": "text", "text": "..."}."""
                )
        if role == "user" and not texts:
            raise RlplugError("A user message has no text among its parts, and only text reaches the model. Add some.")
        return "".join(texts)


def _refused(error: Refusal) -> RlplugError:
    return RlplugError(f"The model's chat template refused a prompt ({error}). Change the messages or task.system.")


def _lost(how: str, role: str, content: str) -> NoReturn:
    fix = "Set task.system='' and put its text in task.template" if role == "system" else "Change the message"
    raise RlplugError(
        f"The model's chat template {how} the {role} message ({content!r:.60}). "
        f"{fix}. To train without that text, set model.check_prompts=false."
    ) from Refusal(f"it {how} the {role} message")


def _for_reply(messages: Messages, options: Options) -> Options:
    """A chat that ends with the assistant's words is continued, as in TRL."""
    unfinished = messages[-1]["role"] == "assistant"
    return {"add_generation_prompt": not unfinished, "continue_final_message": unfinished} | options


def _contains(text: str, content: str) -> bool:
    """Templates may change white space, or write the content as JSON."""
    packed = "".join(text.split())
    spellings = content, json.dumps(content.strip(), ensure_ascii=False)[1:-1]
    return any("".join(spelling.split()) in packed for spelling in spellings)


def _contains_most(text: str, content: str) -> bool:
    words = [word for word in content.split() if not word.startswith("/")]
    return sum(word not in text for word in words) <= max(len(words) // 10, len(words) > 2)
