"""Renders messages with a model's chat template, and checks that all of them reach the model. `tokenizer.py` calls it.

Templates silently drop what they do not expect: a system message, a second call, reasoning, the tools. To find out
what a template does with a conversation, it is rendered with a mark in place of each part (`messages.py`).

A *prefill* is an unfinished last message of the assistant's, which the model continues. The *generation prompt* is
what a template writes after the last message to start the assistant's turn.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from typing import Any, NoReturn

from rlplug.backends.hf.image_processor import ImageProcessor
from rlplug.backends.hf.messages import (
    Dialect,
    Messages,
    Options,
    Part,
    dialects,
    marked,
    with_properties,
)
from rlplug.backends.hf.quoting import MARK
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import TAG
from rlplug.toolkit.call_syntax import properties_of
from rlplug.toolkit.image_tags import texts_between_images

FINISHED_CHAT = {"add_generation_prompt": False, "continue_final_message": False}
WITH_GENERATION_PROMPT = {"add_generation_prompt": True, "continue_final_message": False}
_ALWAYS_READ = {"tools", "chat_template", *FINISHED_CHAT}
"""The options that have an effect even if the template does not name them. Tools have a check of their own."""
_MOST_BEHAVIOURS = 10_000
_FIRST_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z]+\])")
"""Matches a tag at the start of a text, such as `<think>` or `[THINK]`."""
_PRINTED_PART = re.compile(rf"""['"]text['"]: ?['"](?:{MARK}|['"])""")
"""Matches where a template has printed a list of parts as Python or JSON."""
_KNOWS_REASONING = re.compile(r"think|thought|reasoning|tool_plan", re.IGNORECASE)
_SWITCH = re.compile(r"/[a-z_]+\b")
"""Matches a word such as /no_think, which some templates take out of the system message and act on."""


class Refusal(RlplugError):
    """The template cannot render a conversation, or would lose a part of it."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(f"The model's chat template {reason}. {fix}.")


@dataclass(frozen=True)
class Behaviour:
    """What a template does with conversations of one shape, whatever their messages say."""

    dialect: Dialect = Dialect()
    lost: tuple[Part, ...] = ()
    written: tuple[Part, ...] = ()
    """The parts that it keeps, in the order in which it writes them."""
    closing: str = ""
    """What it writes after the last part."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, refuses_lost_text: bool, images: Callable[[], ImageProcessor]) -> None:
        """`images` loads the model's processor, which only a conversation with an image needs."""
        self._images = images
        self._tokenizer = tokenizer
        self._refuses_lost_text = refuses_lost_text
        self._behaviours: dict[int, Behaviour] = {}

    @property
    def source(self) -> str:
        """The template's Jinja. A tokenizer may have several, of which transformers chooses one."""
        template = self._tokenizer.chat_template
        return "\n".join(template.values()) if isinstance(template, dict) else str(template)

    def prompt(self, messages: Messages, options: Options) -> str:
        """The text from which the model samples the next completion."""
        options = for_completion(messages, options)
        text = self.unchecked(messages, options)
        self._check(text, messages, options)
        return text

    def exchange(self, messages: Messages, options: Options) -> str:
        """A finished chat, for a classifier. It may drop the system message and the tools, as it did in training."""
        text = self.render(messages, options | FINISHED_CHAT)
        self._check(text, messages, options | FINISHED_CHAT, for_classifier=True)
        return text

    def unchecked(self, messages: Messages, options: Options) -> str:
        """Like `prompt`, for a caller that checks the result itself."""
        options = for_completion(messages, options)
        if options["continue_final_message"] is True:
            return self._continued(messages, options)
        return self.render(messages, options)

    def render(self, messages: Messages, options: Options) -> str:
        """The template's own text, from the dialect in which it loses least."""
        return self._apply(messages, options, self.behaviour(messages, options).dialect)

    def after_text_of(self, index: int, messages: Messages, options: Options) -> str:
        """All that the template writes after the text of the message with this index."""
        with_mark = list(messages)
        with_mark[index] = messages[index] | {"content": f"{MARK}here"}
        _, found, after = self.render(with_mark, options).rpartition(f"{MARK}here")
        if not found:
            self.refuse(Part("text", index % len(messages)), messages, options)
        return after

    def structure(self) -> str:
        """A short chat with `MARK` for each text, which shows the tokens that the template writes around messages."""
        # Not all templates take a system message, or several turns.
        for roles in (["system", "user", "assistant", "user"], ["user", "assistant", "user"], ["user"]):
            try:
                return self.render([{"role": role, "content": MARK} for role in roles], WITH_GENERATION_PROMPT)
            except Refusal:
                continue
        return ""

    def behaviour(self, messages: Messages, options: Options) -> Behaviour:
        if options["continue_final_message"]:
            options = options | FINISHED_CHAT
        marked_messages, marked_options, parts = marked(messages, options)
        shape = hash(repr((marked_messages, marked_options)))
        if shape not in self._behaviours:
            if len(self._behaviours) >= _MOST_BEHAVIOURS:  # Rows with tools or ids of their own are each a shape.
                self._behaviours.clear()
            self._check_options(options)
            self._behaviours[shape] = self._find_behaviour(marked_messages, marked_options, parts)
        return self._behaviours[shape]

    def refuse(self, part: Part, messages: Messages, options: Options) -> NoReturn:
        """Raises the error for a part that would not reach the model."""
        if part.kind == "parameter":
            name = options["tools"][part.number]["function"]["name"]
            if not part.name:
                raise Refusal(f"drops the parameters from the schema of {name}", "Write them as a JSON schema")
            raise Refusal(
                f"drops the parameter {part.name!r} from the schema of {name}", "Rename it, or use another model"
            )
        if part.kind == "tool":
            name = options["tools"][part.number]["function"]["name"]
            raise Refusal(
                f"ignores tools, and drops the schema of {name}",
                "Use a model whose template takes tools, or describe them in the prompt's text instead",
            )
        message = messages[part.message]
        if part.kind == "text":
            beside = ", beside its tool call" if "tool_calls" in message else ""
            _raise_lost_text("drops", message["role"], message["content"], beside)
        if part.kind == "reasoning":
            raise Refusal(
                f"drops the assistant's reasoning ({message['reasoning_content']!r:.60})",
                "Remove reasoning_content, write it into the content, or use a model whose template has a place for it",
            )
        name = message["tool_calls"][part.number]["function"]["name"]
        if part.kind == "arguments":
            raise Refusal(f"drops the arguments of the tool call to {name}", "Use another model")
        if part.number:
            raise Refusal(
                f"writes only a message's first tool call, and drops the second or a later one, to {name}",
                "Give each call a message of its own, followed by its result",
            )
        raise Refusal(
            f"drops the assistant's tool call to {name}",
            "Use a model whose template writes tool calls, or write them into the message's text",
        )

    def _find_behaviour(self, messages: Messages, options: Options, parts: list[Part]) -> Behaviour:
        candidates = []
        for dialect in dialects(messages, options):
            try:
                text = self._apply(messages, options, dialect)
            except Refusal:
                continue  # If all are refused, so is the real conversation, and that error is reported.
            if dialect.in_parts and _PRINTED_PART.search(text):
                continue
            ends = {part: text.rindex(part.mark) + len(part.mark) for part in parts if part.mark in text}
            lost: list[Part] = []
            for part in parts:
                if part in ends or self._is_stripped_reasoning(part, messages, options):
                    continue
                if part.kind == "parameter" and self._lists_only_names:
                    continue
                if not self._is_named_parameter(part, text, messages, options, dialect):
                    lost.append(part)
            written = tuple(sorted(ends, key=ends.__getitem__))
            candidates.append(Behaviour(dialect, tuple(lost), written, text[max(ends.values(), default=0) :]))
            if not lost:
                break
        return min(candidates, key=lambda behaviour: len(behaviour.lost), default=Behaviour())

    @cached_property
    def _lists_only_names(self) -> bool:
        """Whether the family shows a tool by its name, and so leaves out any tool's parameters by design."""
        parameter = {"type": "string", "description": MARK}
        parameters = {"type": "object", "properties": {MARK: parameter}, "required": [MARK]}
        tool = {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": parameters}}
        try:
            text = self._apply(
                [{"role": "user", "content": "?"}], WITH_GENERATION_PROMPT | {"tools": [tool]}, Dialect()
            )
        except Refusal:
            return False
        return MARK not in text

    def _is_named_parameter(
        self, part: Part, text: str, messages: Messages, options: Options, dialect: Dialect
    ) -> bool:
        """Whether a part is a parameter that `text` names, though without its description, where the mark is."""
        if not part.name:
            return False
        name = re.compile(rf"(?<!\w){re.escape(part.name)}(?!\w)")
        count = len(name.findall(text))
        return count > 0 and count > len(
            name.findall(self._apply(messages, _without_parameter(part, options), dialect))
        )

    def _is_stripped_reasoning(self, part: Part, messages: Messages, options: Options) -> bool:
        """Whether a part is an earlier turn's reasoning, which reasoning models' templates leave out by design."""
        is_last = part.message == len(messages) - 1 and not options["add_generation_prompt"]
        if is_last or part.kind not in ("reasoning", "text"):
            return False
        if part.kind == "reasoning":
            return bool(_KNOWS_REASONING.search(self.source))
        if "tool_calls" not in messages[part.message]:
            return False
        # Text beside a call counts as reasoning in a template that writes it only while the turn is recent.
        alone = [{"role": "user", "content": "?"}, messages[part.message]]
        return Part("text", 1) not in self.behaviour(alone, options | FINISHED_CHAT).lost

    def _check(self, text: str, messages: Messages, options: Options, for_classifier: bool = False) -> None:
        """Raises if the rendered `text` lacks a part of the conversation."""
        optional_roles = ("system", "developer") if for_classifier else ()
        for part in self.behaviour(messages, options).lost:
            if part.kind in ("tool", "parameter"):
                may_be_lost = for_classifier
            elif part.kind in ("text", "reasoning"):
                may_be_lost = not self._refuses_lost_text or messages[part.message]["role"] in optional_roles
            else:
                may_be_lost = False
            if not may_be_lost:
                self.refuse(part, messages, options)
        if not self._refuses_lost_text:
            return

        # A mark can be there while a real text is cut. Templates may trim the assistant's turns, and format a result.
        for message in messages:
            role = message["role"]
            if role in ("assistant", "tool", *optional_roles) or contains(text, message["content"]):
                continue
            if role == "user" or not contains(_SWITCH.sub("", text), _SWITCH.sub("", message["content"])):
                _raise_lost_text("loses text of", role, message["content"])

    def _check_options(self, options: Options) -> None:
        for name in sorted(options.keys() - _ALWAYS_READ):
            variables = _variables(options.get("chat_template") or self.source) - {"messages", *_ALWAYS_READ}
            if name not in variables:
                near = get_close_matches(name, variables, n=1)
                fix = f"Did you mean {near[0]}?" if near else "Remove it."
                raise RlplugError(f"The model's chat template does not read {name!r} of chat_template_kwargs. {fix}")

    def _continued(self, messages: Messages, options: Options) -> str:
        """Renders a chat that ends with a prefill.

        This is the template's own continuation, unless that alters the prefill or gives it a second reasoning block.
        Then it is the prompt for a new completion, followed by the prefill.
        """
        *history, last = messages
        prefill: str = last["content"]
        if "tool_calls" in last:
            raise RlplugError(
                "A prompt ends with the assistant's tool call. Add its result, as a message of the tool's."
            )
        if not history or "reasoning_content" in last:
            return self.render(messages, options)
        try:
            text = self.render(messages, options)
        except Refusal:
            text = ""  # The last line then renders the history alone, and raises if the template refuses that too.
        if text and text.rstrip().endswith(prefill.strip()):
            if not prefill.lstrip().startswith("<think>"):
                return text
            # If the template has put reasoning tags before the prefill's own <think>, its text is not used.
            before_prefill = text.rstrip().removesuffix(prefill.strip()).rstrip()
            if not before_prefill.endswith(("<think>", "</think>")):
                trailing_space = prefill[len(prefill.rstrip()) :]
                return text.rstrip() + trailing_space
        return self._prompt_before(prefill, history, options | WITH_GENERATION_PROMPT) + prefill

    def _prompt_before(self, prefill: str, history: Messages, options: Options) -> str:
        """The rendered history, ready for `prefill` to be appended.

        If the prefill begins with a tag such as `<think>`, and the generation prompt has that tag or its closing one,
        the generation prompt is cut off there, so that the tag appears only once.
        """
        text = self.render(history, options)
        first_tag = _FIRST_TAG.match(prefill)
        if not first_tag:
            return text
        ending = self.after_text_of(-1, history, options)
        opening_tag = first_tag[1]
        closing_tag = f"{opening_tag[0]}/{opening_tag[1:]}"
        found = re.search(f"{re.escape(opening_tag)}|{re.escape(closing_tag)}", ending)
        return text.removesuffix(ending[found.start() :]) if found else text

    def _apply(self, messages: Messages, options: Options, dialect: Dialect) -> str:
        """The template's text, with each image's tag where the template puts that image."""
        tags = [tag[0] for message in messages for tag in TAG.finditer(message["content"])]
        if not tags:
            return self._apply_as_it_is(messages, options, dialect)

        images = self._images()
        if "image" not in self.source and images.inner.chat_template:  # Older models keep this one in another file.
            options = {"chat_template": images.inner.chat_template} | options
        *before, last = self._apply_as_it_is(messages, options, dialect).split(images.marker)
        if len(before) != len(tags):
            roles = " or ".join(dict.fromkeys(each["role"] for each in messages if TAG.search(each["content"])))
            raise Refusal(
                f"writes {len(before)} of the {len(tags)} images in the messages of the {roles}",
                "Put images in the user's messages, or use another model",
            )
        return "".join(text + tag for text, tag in zip(before, tags, strict=True)) + last

    def _apply_as_it_is(self, messages: Messages, options: Options, dialect: Dialect) -> str:
        from jinja2 import TemplateError

        converted = dialect.messages(messages)
        if "developer" not in self.source:  # It is OpenAI's newer name for the system role.
            converted = [each | {"role": "system"} if each["role"] == "developer" else each for each in converted]
        try:
            return str(self._tokenizer.apply_chat_template(converted, tokenize=False, **dialect.options(options)))
        except (TemplateError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:240]
            if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
                raise Refusal(f"refused a prompt ({cause})", "Change the messages or task.system") from error
            raise Refusal(
                f"refused a conversation with tool calls ({cause})", "Change the messages, or use another model"
            ) from error


def for_completion(messages: Messages, options: Options) -> Options:
    """The options for sampling. A chat that ends with the assistant's message is continued, as in TRL."""
    has_prefill = messages[-1]["role"] == "assistant"
    return {"add_generation_prompt": not has_prefill, "continue_final_message": has_prefill} | options


def contains(text: str, content: str) -> bool:
    """Whether `content` is in `text`, though the template may have changed white space or written it as JSON."""
    if content in text:
        return True
    if TAG.search(content):  # A template writes tokens of its own around an image.
        return all(contains(text, piece) for piece in texts_between_images(content))
    text = _without_space(text)
    as_json = json.dumps(content.strip(), ensure_ascii=False)[1:-1]  # Without the quotation marks.
    return _without_space(content) in text or _without_space(as_json) in text


def _without_parameter(part: Part, options: Options) -> Options:
    tools = list(options["tools"])
    others = {name: schema for name, schema in properties_of(tools[part.number]).items() if name != part.name}
    tools[part.number] = with_properties(tools[part.number], others)
    return options | {"tools": tools}


def _without_space(text: str) -> str:
    return "".join(text.split())


def _raise_lost_text(how: str, role: str, content: str, where: str = "") -> NoReturn:
    fix = "Move its text from task.system or the row into task.template" if role == "system" else "Change the message"
    raise Refusal(
        f"{how} the {role} message ({content!r:.60}){where}",
        f"{fix}. If the template is meant to, set model.check_prompts=false",
    )


@cache
def _variables(source: str) -> frozenset[str]:
    """The names that a template takes from outside."""
    from jinja2 import Environment, meta

    without_transformers_tag = re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source)
    parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(without_transformers_tag)
    return frozenset(meta.find_undeclared_variables(parsed) - {"raise_exception", "strftime_now"})
