"""Reads one row into a prompt, answers and completions, for `task=file`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlplug import Message, Prompt, RlplugError
from rlplug.builtin.tasks.cells import as_text, lookup
from rlplug.builtin.tasks.choices import AnswerForm, Choices
from rlplug.builtin.tasks.columns import Columns
from rlplug.builtin.tasks.completions import read_completions, split_after_prompt
from rlplug.builtin.tasks.conversations import (
    Tools,
    contains,
    ends_with_assistant,
    holds_messages,
    is_unfinished,
    lists_tools,
    read_history,
    read_prompt,
    read_row_tools,
    read_system,
    read_template_kwargs,
    text_of,
)
from rlplug.builtin.tasks.gold import read_answers
from rlplug.builtin.tasks.placeholders import images_of_row, question_with_images, with_images
from rlplug.builtin.tasks.table import Table, is_blank
from rlplug.builtin.tasks.template import PromptTemplate
from rlplug.toolkit import Row


@dataclass(slots=True)
class Reading:
    """What one row gives to its task."""

    prompt: Prompt
    answers: list[str]
    completions: list[Prompt]
    tools: Tools
    template_kwargs: dict[str, Any]
    question: Prompt | None
    """The prompt without the template and the system prompt, as `Task.question` has it."""


@dataclass(frozen=True)
class RowReader:
    """The options of `File`, with their defaults resolved for one table."""

    table: Table
    columns: Columns
    template: PromptTemplate | None
    system: str | None
    """The option `task.system`. If it is set, `columns.system` (the system column) is None."""
    chat: bool
    """Whether a text prompt becomes a user's message."""
    last_turn: Literal["prefill", "answer"] | None
    """What an assistant's message that ends a row is: the start of the reply, or an answer to cut from the prompt."""
    answer_from_last_turn: bool
    """Whether that message also becomes the gold answer. It does under "answer", unless `task.answer_key` is set."""
    answer_lists: bool | None
    """Whether text such as `["4", "four"]` is several answers. None: only in CSV and TSV, with quoted items."""
    answer_form: AnswerForm | None
    """How the answer's column names one of the choices. None if there are none."""
    plain_numbers: dict[str, str]
    """For answers such as "12,5", the number as rewards read it."""
    completions_repeat_prompt: bool
    """Whether each completion is a whole text with its prompt in it."""

    def is_marked_bad(self, row: Row) -> bool:
        """Whether the row says that its completion is not one to imitate."""
        if self.columns.verdict is None or not self.columns.completions:
            return False
        return as_text(lookup(row.columns, self.columns.verdict)).strip().lower() == "false"

    def read(self, row: Row) -> Reading:
        columns = self.columns
        tools = read_row_tools(self.table, row, columns.tools) if columns.tools else []
        template_kwargs = read_template_kwargs(row, columns.template_kwargs) if columns.template_kwargs else {}
        choices = columns.choices.read(row) if columns.choices else None

        prompt: Prompt | None = None
        completions: list[Prompt] = []
        if columns.completions:
            prompt, completions = self._read_completions(row, tools)
        images = images_of_row(row, columns.images) if columns.images else []
        is_whole_text = prompt == "" and not any(images)  # A plain language-modelling row, and not a caption.
        if prompt is None:  # No completion column contains the prompt.
            prompt = self._read_prompt(row, tools)

        answers = self._read_answers(row, choices)
        if self.answer_form and choices and choices.texts and answers and list(columns.completions) == [columns.answer]:
            completions = [answers[0]]  # The letter, and not an index.
        if ends_with_assistant(prompt):
            assert not isinstance(prompt, str)
            prompt, answers = self._settle_last_turn(row, prompt, answers)

        question = None
        if is_whole_text:
            self._check_whole_text(row)
        else:
            question = self._own_question(prompt, row, choices, tools)
            prompt = self._complete(prompt, row, choices, tools)
        if columns.images:
            prompt, completions = with_images(row, images, prompt, completions)
            question = None if question is None else question_with_images(row, images, question)
        if isinstance(prompt, str):
            self._check_plain_text(row, tools, template_kwargs)
        elif completions and row.textual and not ends_with_assistant(prompt):
            completions = [_without_typed_space(completion) for completion in completions]
        if columns.reasoning:
            completions = self._with_reasoning(row, columns.reasoning, prompt, completions[0])
        if tools and not isinstance(prompt, str) and prompt[0]["role"] == "system":
            tools = [] if lists_tools(prompt[0]["content"], tools) else tools
        return Reading(prompt, answers, completions, tools, template_kwargs, question)

    def keys_by_use(self) -> dict[str, list[str]]:
        columns = self.columns
        prompt_keys = [*columns.passages, columns.prompt, columns.conversation, columns.input]
        if self.template and not self.template.has_prompt_slot:
            prompt_keys.remove(columns.prompt)
        if self.template:
            prompt_keys += self.template.columns
        keys: dict[str, list[str | None]] = {
            "prompt": prompt_keys,
            "images": [key for key in columns.images if self.table.first_cell(key) is not None],
            "choices": list(columns.choices.keys) if columns.choices else [],
            "earlier turns": [columns.history],
            "completions": list(columns.completions),
            "reasoning": [columns.reasoning],
            "system prompt": [columns.system],
            "tools": [columns.tools],
            "chat template's variables": [columns.template_kwargs],
            "answer": [] if self.answer_from_last_turn else [columns.answer],
        }
        return {use: [key for key in dict.fromkeys(found) if key] for use, found in keys.items()}

    def unused_columns(self) -> list[str]:
        used = {self.columns.verdict} if self.columns.completions else set()
        for keys in self.keys_by_use().values():
            for key in keys:
                # Of columns that are spelled alike, such as "Answer" and "answer", the first is read.
                used.update(self.table.columns_read_by(key)[:1])
        return [name for name in self.table.column_names if name not in used]

    def notes(self) -> list[str]:
        """Lines that tell the user which column serves for what, and which are unused."""
        table = self.table
        keys_by_use = self.keys_by_use()
        uses = [f"the {use} from {' and '.join(map(repr, keys))}" for use, keys in keys_by_use.items() if keys]
        if len(self.columns.completions) == 2 and not keys_by_use["prompt"]:
            uses.append("the prompt from their common beginning")
        if self.answer_from_last_turn:
            uses.append("the answer from the last turn")
        elif not keys_by_use["answer"]:
            uses.append("no answer")

        notes = [f"{table.name} has {len(table.rows):,} rows. They give {', '.join(uses)}."]
        if self.answer_form:
            counted = {"index": ", from 0", "number": ", from 1"}.get(self.answer_form, "")
            notes.append(f"{self.columns.answer!r} has the right choice's {self.answer_form}{counted}.")
        if self.completions_repeat_prompt:
            notes.append("The completions have their prompts in them, so only what follows the prompt trains.")
        bad = sum(map(self.is_marked_bad, table.rows)) if self.columns.verdict else 0
        if bad:
            notes.append(f"{bad:,} rows are left out, since their {self.columns.verdict!r} is false.")
        unused = self.unused_columns()
        if unused:
            notes.append(f"Unused columns, which only a reward's own code sees: {', '.join(unused):.300}.")
        return notes

    def _read_prompt(self, row: Row, tools: Tools) -> Prompt:
        columns = self.columns
        if columns.prompt is None:
            return ""
        if columns.input:
            instruction, given = lookup(row.columns, columns.prompt), lookup(row.columns, columns.input)
            if holds_messages(given) and not is_blank(instruction):
                raise RlplugError(
                    f"{row.place}: '{columns.input}' has messages, so put '{columns.prompt}' in them too."
                )
            if holds_messages(given):
                return read_prompt(self.table, row, columns.input, tools)
            if is_blank(instruction) and not is_blank(given):
                return ""
        prompt = read_prompt(self.table, row, columns.prompt, tools)
        if columns.conversation and isinstance(prompt, str):
            return self._conversation_up_to(prompt, row, columns.conversation, tools)
        return prompt

    def _conversation_up_to(self, question: str, row: Row, key: str, tools: Tools) -> Prompt:
        """The prompt that SFT or DPO would have for this question, with the system message and the earlier turns."""
        if not holds_messages(lookup(row.columns, key)):
            return question
        conversation = read_prompt(self.table, row, key, tools)
        assert not isinstance(conversation, str)
        asked = [index for index, message in enumerate(conversation) if message["role"] == "user"]
        exact = [index for index in asked if conversation[index]["content"].strip() == question.strip()]
        partial = [index for index in asked if contains(conversation[index]["content"], question)]
        if not partial:
            raise RlplugError(
                f"{row.place}: the conversation in '{key}' does not ask '{self.columns.prompt}', so only one can be "
                f"the prompt. Set {self.table.section}.prompt_key to that one."
            )
        return conversation[: (exact or partial)[0] + 1]

    def _read_completions(self, row: Row, tools: Tools) -> tuple[Prompt | None, list[Prompt]]:
        """Returns the prompt within the completion columns (None if there is none), and the completions."""
        columns = self.columns
        if self.completions_repeat_prompt:
            return split_after_prompt(row, columns)
        # One column of whole conversations may be both. The prompt is then split off the conversation.
        prompt_key = None if columns.prompt in columns.completions else columns.prompt
        prompt_messages: Prompt = []
        if prompt_key and holds_messages(lookup(row.columns, prompt_key)):
            prompt_messages = read_prompt(self.table, row, prompt_key, tools)
        assert isinstance(prompt_messages, list)
        has_prompt = bool(prompt_key) or (self.template is not None and not self.template.has_prompt_slot)
        return read_completions(self.table, row, columns.completions, has_prompt, prompt_messages, tools)

    def _read_answers(self, row: Row, choices: Choices | None) -> list[str]:
        if self.columns.answer is None or self.answer_from_last_turn:
            return []
        gold = lookup(row.columns, self.columns.answer)
        if self.answer_form and choices and choices.texts:
            return choices.named_by(gold, self.answer_form)
        if isinstance(gold, str):
            gold = self.plain_numbers.get(gold, gold)
        elif holds_messages(gold):
            gold = text_of(read_prompt(self.table, row, self.columns.answer, [])[-1:])
        elif self.answer_lists is False and isinstance(gold, list) and len(gold) > 1:
            gold = as_text(gold)
        # Only CSV and TSV (`row.textual`) must write a list as text. For other formats, None becomes False.
        return read_answers(gold, self.answer_lists if row.textual else bool(self.answer_lists))

    def _settle_last_turn(self, row: Row, prompt: list[Message], answers: list[str]) -> tuple[Prompt, list[str]]:
        """Keeps the assistant's last message as a prefill, or cuts it off as the answer."""
        last = prompt[-1]
        if self.last_turn == "answer":
            if (
                self.answer_from_last_turn
            ):  # What comes with a call is no answer. A reward's own code can read the call.
                answers = [] if "tool_calls" in last else read_answers(last["content"], bool(self.answer_lists))
            return prompt[:-1], answers
        is_continued = bool(self.columns.completions) and self.columns.answer not in self.columns.completions
        if self.last_turn is None and not is_continued and not is_unfinished(last):
            option = f"{self.table.section}.last_turn"
            raise RlplugError(
                f"{row.place}: the prompt ends with the assistant's {last['content'] or 'tool call'!r:.60}. If that is "
                f"the answer, set {option}=answer. If the model should continue it, set {option}=prefill."
            )
        return prompt, answers

    def _own_question(self, prompt: Prompt, row: Row, choices: Choices | None, tools: Tools) -> Prompt | None:
        """What the row asks, however the user's options dress it. None if the task's prompt shows that as well."""
        is_in_plain_text = not self.chat and (self.system or self.columns.system)
        adds_choices = False
        if choices and choices.texts and not choices.are_lettered_in(text_of(prompt)):
            adds_choices = True
            # The same choices in another order make the same question.
            choices = replace(choices, texts=sorted(choices.texts, key=lambda text: "".join(text.casefold().split())))
        if self.template is None and not is_in_plain_text and not adds_choices:
            return None
        question = self._bare._complete(prompt, row, choices, tools)
        if not self._further_columns:
            return question
        values = "\n".join(as_text(lookup(row.columns, key)) for key in self._further_columns)
        if isinstance(question, str):
            return f"{question}\n{values}"
        return [*question, Message(role="user", content=values)]

    @cached_property
    def _bare(self) -> "RowReader":
        """This reader without a template or a system prompt. Text stays text."""
        return replace(self, template=None, system=None, chat=False, columns=replace(self.columns, system=None))

    @cached_property
    def _further_columns(self) -> list[str]:
        """The columns that reach the prompt only through the template."""
        known = [key for keys in self._bare.keys_by_use().values() for key in keys]
        placed = self.template.columns if self.template else []
        return sorted(key for key in placed if key not in (*known, *self.table.spellings("system")))

    def _complete(self, prompt: Prompt, row: Row, choices: Choices | None, tools: Tools) -> Prompt:
        """Adds the row's other parts, the template and the system prompt."""
        system = read_system(row, self.columns.system) if self.columns.system else self.system
        history = read_history(self.table, row, self.columns.history, tools) if self.columns.history else []
        if isinstance(prompt, str):
            text = self._question(prompt, "", row, choices)
            if not self.chat and not history:
                return f"{system}\n\n{text}" if system else text
            messages = [Message(role="user", content=text)]
        else:
            messages = self._with_question(prompt, row, choices)
        if history and not contains(text_of(messages), text_of(history[-2:])):
            start = 1 if messages[0]["role"] in ("system", "developer") else 0
            messages[start:start] = history

        if messages[0]["role"] != "system":
            if system:
                messages.insert(0, Message(role="system", content=system))
        elif self.system:  # `task.system` replaces the row's system message. A system column is put before it.
            messages[0] = Message(role="system", content=self.system)
        elif system and system.strip() not in messages[0]["content"]:
            messages[0] = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}".strip()}
        return messages

    def _with_question(self, prompt: list[Message], row: Row, choices: Choices | None) -> list[Message]:
        """The messages, with the user's last one completed."""
        messages = list(prompt)
        if not (self.template or self.columns.passages or self.columns.input or choices):
            return messages
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            raise RlplugError(f"{row.place} has no message from the user, for the template or the row's other columns.")
        last = messages[asked[-1]]
        messages[asked[-1]] = last | {"content": self._question(last["content"], text_of(prompt), row, choices)}
        return messages

    def _question(self, text: str, conversation: str, row: Row, choices: Choices | None) -> str:
        """The passages, the text, its input and the choices, in the template. Each is shown once."""
        columns = self.columns
        template = self.template
        if not (template or columns.passages or columns.input or choices):
            return text
        formatted = {key: _passage(lookup(row.columns, key)) for key in (*columns.passages, columns.input) if key}
        for key in columns.images if template else ():  # For a slot such as {images}.
            formatted[key] = "".join(str(image) for image in images_of_row(row, [key]) if image)
        lettered = choices.lettered() if choices else ""
        if columns.choices and len(columns.choices.keys) == 1:
            formatted[columns.choices.keys[0]] = lettered
        if template and not template.has_prompt_slot:
            text = template.fill("", row, formatted)

        placed = template.columns if template else []
        shown = conversation or text
        before = [formatted[key] for key in columns.passages if key not in placed]
        parts = [passage for passage in before if not _is_quoted(passage, shown)] + [text]
        if columns.input and columns.input not in placed and not holds_messages(lookup(row.columns, columns.input)):
            parts.append(formatted[columns.input])
        text = "\n\n".join(part for part in parts if part.strip()) or text
        if columns.choices and choices and columns.choices.keys[0] not in placed and not choices.are_lettered_in(shown):
            if choices.are_labelled_in(shown):
                raise RlplugError(
                    f"{row.place}: the question lists its choices, but not as A, B, C in the order of their column. "
                    f"If the answer goes by the question's labels, set {self.table.ignoring(*columns.choices.keys)}."
                )
            text = f"{text.rstrip()}\n{lettered}"
        return template.fill(text, row, formatted) if template and template.has_prompt_slot else text

    def _with_reasoning(self, row: Row, key: str, prompt: Prompt, completion: Prompt) -> list[Prompt]:
        """The completion as a message with the reasoning that has a column of its own."""
        reasoning = _passage(lookup(row.columns, key))
        messages = [Message(role="assistant", content=completion)] if isinstance(completion, str) else completion
        written = [message.get("reasoning_content", "") + message["content"] for message in messages]
        if contains("".join(written), reasoning):
            return [completion]
        if isinstance(prompt, str) or len(messages) > 1 or "reasoning_content" in messages[0]:
            raise RlplugError(
                f"{row.place}: '{key}' needs a chat with one reply, and would not train. "
                f"Put it into the completion, or set {self.table.ignoring(key)}."
            )
        return [[messages[0] | {"reasoning_content": reasoning}]]

    def _check_whole_text(self, row: Row) -> None:
        system = read_system(row, self.columns.system) if self.columns.system else self.system
        if system or self.template:
            part = "system prompt" if system else "template"
            raise RlplugError(
                f"{row.place} is a whole text, which has no place for the {part}. "
                "Give a prompt and a completion, or messages."
            )

    def _check_plain_text(self, row: Row, tools: Tools, template_kwargs: dict[str, Any]) -> None:
        if tools or template_kwargs:
            key = str(self.columns.tools if tools else self.columns.template_kwargs)
            raise RlplugError(
                f"{row.place}: '{key}' needs the chat template, but the prompt is plain text. "
                f"Give messages, set {self.table.section}.chat=true, or set {self.table.ignoring(key)}."
            )


def _passage(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n\n".join(cell)
    return as_text(cell)


def _is_quoted(passage: str, prompt: str) -> bool:
    """Whether a prompt was built from the passage. A single word may be in it by chance."""
    is_single_word = len(passage.split()) == 1 and len(passage) < 20
    return not is_single_word and contains(prompt, passage)


def _without_typed_space(completion: Prompt) -> Prompt:
    """A space after a table's comma begins no message. More than one is the indentation of code."""
    if isinstance(completion, str) and not completion.startswith("  "):
        return completion.removeprefix(" ")
    return completion
