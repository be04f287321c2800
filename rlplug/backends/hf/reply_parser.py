"""Reads a turn's token ids as reasoning, text and tool calls, for `ChatTokenizer.parse_reply`.

A model's own `response_template` decides which calls a turn holds. The form that is learned from the chat template
reads the others' turns, and gives back the white space around a value, which a `response_template` usually strips.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from rlplug.backends.hf.control_tokens import ControlTokens
from rlplug.backends.hf.quoting import any_of, map_texts
from rlplug.backends.hf.turn_format import TurnFormat
from rlplug.interfaces.replies import MalformedCall, ParsedReply, ToolCall
from rlplug.interfaces.types import Turn
from rlplug.toolkit.call_syntax import HERMES, Calls, parameters_of
from rlplug.toolkit.reasoning import REASONING_TAGS
from rlplug.toolkit.reply_format import ReasoningTags, ReplyFormat

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MARKER_KEYS = ("open", "open_pattern", "close", "close_pattern")


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: Any
    """transformers' tokenizer."""
    format: TurnFormat | None
    """None without a chat template."""
    control: ControlTokens
    end_ids: frozenset[int]

    @property
    def has_response_template(self) -> bool:
        """Whether the model's files say how to parse its calls."""
        return "tool_calls" in self._response_template.get("fields", {})

    def parse(self, turn: Turn, tools: Sequence[dict[str, Any]], hermes: bool) -> ParsedReply:
        form = self.format.reply if self.format else ReplyFormat()
        form = replace(form, reasoning=form.reasoning or self._well_known_reasoning)
        asks_transformers = self.has_response_template and not hermes
        if hermes or not (form.calls or asks_transformers):
            form = replace(form, calls=HERMES)

        has_ended = bool(turn.ids) and turn.ids[-1] in self.end_ids
        text = self._text(turn.ids[:-1] if has_ended else turn.ids)
        prompt = self._decode([token for token in turn.prompt_ids if token >= 0])  # Without its images.
        header, start = self._start_of_reply(prompt)
        reasoning, text = ("", text) if form.reasoning else self._split_off_reasoning(text, header + start)
        reply = form.read(form.open_tag(start) + text, parameters_of(tools))
        if reasoning:
            reply = replace(reply, reasoning=reasoning, content=reply.content.strip())
        closing = self.format.answer_ending.closing.strip() if self.format else ""
        opening = self.format.opening if self.format else ""
        if opening:  # After a tool's result, some templates leave it to the model to open its turn.
            reply = replace(reply, content=reply.content.removeprefix(opening).removeprefix(opening.strip()))
        if closing:
            reply = replace(reply, content=reply.content.rstrip().removesuffix(closing).rstrip())

        if asks_transformers and has_ended:  # It would take a cut-off call for a whole one.
            reply = self._by_transformers(reply, form, self._decode(turn.ids[-1:]), tools)
        return self._as_plain_text(reply)

    def _split_off_reasoning(self, text: str, start: str) -> tuple[str, str]:
        """The reasoning and the rest of a turn, in a family whose tags only its `response_template` knows."""
        markers = dict(self._reasoning_markers)
        if not markers:
            return "", text
        if markers.keys().isdisjoint(("open", "open_pattern")):  # Each turn begins with its reasoning.
            markers["open_pattern"] = r"\A"
        # Without the other fields, a malformed call cannot fail the parser, and the calls stay in the rest.
        fields = {
            "reasoning": markers | {"repeats": True, "join": "\n"},
            "rest": {"repeats": True, "join": "", "content_args": {"strip": False}},
        }
        message = self.tokenizer.parse_response(text, self._response_template | {"fields": fields}, prefix=start)
        if "reasoning" not in message:
            return "", text
        return message["reasoning"], message.get("rest", "")

    def _by_transformers(
        self, reply: ParsedReply, form: ReplyFormat, end_token: str, tools: Sequence[dict[str, Any]]
    ) -> ParsedReply:
        """Has `parse_response` read what follows the reasoning."""
        text = form.without_reasoning(reply.after_reasoning) + end_token
        try:
            message = self.tokenizer.parse_response(text, prefix="", tools=list(tools) or None)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            return reply if reply.calls else replace(reply, calls=[MalformedCall(f"the call is unreadable ({error})")])
        calls: Calls = [_call_of(call) for call in message.get("tool_calls", [])]
        if _same_but_for_white_space(reply.calls, calls):
            return reply
        # A pattern may fail on a right call, as LFM2.5's on a name with a dot. That is no other reading of it.
        other_fields = [str(value) for name, value in message.items() if name not in ("content", "tool_calls")]
        is_in_other_field = any(form.read(value, parameters_of(tools)).calls for value in other_fields)
        if not calls and not is_in_other_field:
            return reply
        return replace(reply, content=message.get("content") or "", calls=calls)

    def _start_of_reply(self, prompt: str) -> tuple[str, str]:
        """The prompt's last header, and what it has of the turn after that: the template's `<think>`, or a prefill."""
        headers = [header for header in self.format.headers if header] if self.format else []
        ends = [(prompt.rindex(header) + len(header), header) for header in headers if header in prompt]
        if ends:
            end, header = max(ends)
            return header, prompt[end:]
        last_line = prompt.rstrip().rpartition("\n")[2]  # In a plain text, an earlier tag may be just an instruction.
        return "", last_line[last_line.rfind("<") :] if last_line.endswith(">") else ""

    def _text(self, ids: list[int]) -> str:
        """The decoded ids. Where ordinary tokens spell a special one, it is quoted, and so is not taken for markup."""
        text = self._decode(ids)
        if len(self._markup.findall(text)) == sum(token in self._markup_ids for token in ids):
            return text
        pieces = []
        for is_markup, run in groupby(ids, key=self._markup_ids.__contains__):
            piece = self._decode(list(run))
            pieces.append(piece if is_markup else self.control.quoting.quote(piece, self._markup))
        return "".join(pieces)

    def _as_plain_text(self, reply: ParsedReply) -> ParsedReply:
        unquote = self.control.quoting.unquote
        calls = []
        for call in reply.calls:
            is_call = isinstance(call, ToolCall)
            calls.append(ToolCall(**map_texts(unquote, vars(call))) if is_call else call)
        reasoning = unquote(self._markup.sub("", reply.reasoning))
        content = unquote(self._markup.sub("", reply.content))
        return ParsedReply(reasoning, content, calls, unquote(reply.after_reasoning))

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @property
    def _response_template(self) -> dict[str, Any]:
        return getattr(self.tokenizer, "response_template", None) or {}

    @property
    def _reasoning_markers(self) -> dict[str, Any]:
        """What opens and closes the reasoning in the `response_template`. Empty if it has none."""
        fields = self._response_template.get("fields", {})
        for name in _REASONING_FIELDS:
            if name in fields:
                return {key: value for key, value in fields[name].items() if key in _MARKER_KEYS}
        return {}

    @property
    def _well_known_reasoning(self) -> ReasoningTags | None:
        """Those markers, if `ReplyFormat` knows them. Unlike transformers, it passes over a tag within an argument."""
        for opening, closing in REASONING_TAGS.items():
            if opening in str(self._reasoning_markers):
                return ReasoningTags(opening, closing)
        return None

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        return any_of(self.control.markup)

    @cached_property
    def _markup_ids(self) -> set[int]:
        return set(self.tokenizer.convert_tokens_to_ids(list(self.control.markup)))


def _same_but_for_white_space(these: Sequence[ToolCall | MalformedCall], those: Calls) -> bool:
    def stripped(calls: Sequence[ToolCall | MalformedCall]) -> str:
        return json.dumps([map_texts(str.strip, vars(call)) for call in calls], sort_keys=True, default=repr)

    return stripped(these) == stripped(those)


def _call_of(call: Any) -> ToolCall | MalformedCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = function.get("arguments", {})
        if isinstance(arguments, dict):
            return ToolCall(function["name"], arguments)
    return MalformedCall("the call needs a name and an object of arguments")
