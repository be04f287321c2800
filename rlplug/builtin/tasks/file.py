"""`task=file`: turns the rows of a user's file, or of a data set on the hub, into tasks."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from rlplug import Config, Prompt, RlplugError, Task, Teacher
from rlplug.builtin.tasks.choices import CHOICE_ANSWER_KEYS, CHOICES_KEYS, AnswerForm
from rlplug.builtin.tasks.columns import (
    ANSWER_KEYS,
    CHAT_KEYS,
    FALLBACK_ANSWER_KEYS,
    OUTPUT_KEYS,
    PASSAGE_KEYS,
    PROMPT_KEYS,
    SYSTEM_KEYS,
    ColumnOptions,
    Columns,
    choose_columns,
    is_chat_column,
)
from rlplug.builtin.tasks.completions import (
    COMPLETION_KEYS,
    RowType,
    includes_prompt,
    pair_columns,
    repeats_prompt,
    usual_completion_column,
)
from rlplug.builtin.tasks.decimals import plain_numbers
from rlplug.builtin.tasks.image_cells import ImageCells, holds_nothing, image_columns
from rlplug.builtin.tasks.reader import RowReader
from rlplug.builtin.tasks.row_checks import check_media, check_tasks
from rlplug.builtin.tasks.table import Table, folded
from rlplug.builtin.tasks.template import PromptTemplate, parse_template
from rlplug.toolkit import Row, RowSource, existing_path


@dataclass
class File(RowSource):
    """Your own rows: JSON Lines, JSON, CSV, TSV, Parquet, or a data set on the hub.

    A column's name is matched without regard to case, spaces, hyphens and underscores. In an option that names a
    column, a dot reaches into an object. A row may have 4,000,000 characters.

    The columns `context`, `passage`, `paragraph`, `article`, `document`, `story` and `narrative` go before the
    question. `input` and `context` go after an `instruction`. `history` or `chat_history` holds earlier turns, `tools`
    or `functions` the tools' schemas, and `chat_template_kwargs` the row's variables for the chat template.
    """

    free_text = ("system", "template")  # `${...}` here is plain text, and no config interpolation.
    # As an evaluation source, it copies these options from the training source unless they are set.
    inherits = (*RowSource.inherits, "row_type", "completion_key", "chosen_key", "rejected_key", "ignore_columns")
    may_change = ("image_folder", "fetch_urls")  # A resumed run compares the images themselves.

    prompt_key: str | None = None
    """The prompt's column. By default, the first of `prompt`, `question`, `problem`, `input`, `instruction`, `query`,
    `messages`, `conversations` and `contents`.
    """
    answer_key: str | None = None
    """The answer's column. By default, the first of `answer`, `final_answer`, `reward_model.ground_truth`,
    `ground_truth`, `expected_answer`, `correct_answer`, `gold_answer`, `reference_answer`, `short_answer`,
    `golden_answers`, `answers.text`, `solution` and `label`, and beside an `instruction` also `output` and `response`.
    A `final_answer` that is shorter than `answer` comes before it.
    """
    system: str | None = None
    """A system prompt, which replaces a row's own system message or column. Empty text leaves the column unused."""
    template: str | None = None
    """Text around each prompt, with `{}` or `{prompt}` where the prompt goes. `{NAME}` is the column of that name.

    A template without a slot follows the prompt. With messages, it applies to the user's last one. Braces after a LaTeX
    command stay as they are, and `{{NAME}}` is the text `{NAME}`. A slot that holds the answer is refused.
    """
    chat: bool | None = None
    """Whether text becomes a user's message. By default it does, except `prompt` or `input` without images."""
    system_key: str | None = None
    """The system prompt's column. By default, the first of `system`, `system_prompt`, `system_message` and
    `system_instruction`.
    """
    last_turn: Literal["prefill", "answer"] | None = None
    """What an assistant's message at the end of a row is. It must be set, unless the message is plainly unfinished.

    A "prefill" stays in the prompt, and the model continues it. An "answer" is cut off, and is the gold answer.
    """
    answer_lists: bool | None = None
    """Whether a list such as `["a", "b"]` is several answers, each of them right, or one answer in that order.

    By default a list of texts is several, and `[0, 1]` is one. Text in brackets is read as a list only in CSV
    and TSV.
    """
    row_type: RowType = "prompt"
    """Whether a row also has a completion to imitate, or a chosen and a rejected one. The algorithm sets it."""
    completion_key: str | None = None
    """For SFT, the completion's column. By default, the first of `completion`, `messages`, `conversations`,
    `conversation`, `response`, `output`, `chosen`, `preferred_output`, `solution`, `answer` and `text`.
    """
    chosen_key: str | None = None
    """For DPO, the preferred completion's column. By default, `chosen` or OpenAI's `preferred_output`."""
    rejected_key: str | None = None
    """For DPO, the other completion's column. By default, `rejected` or ms-swift's `rejected_response`."""
    choices_key: str | None = None
    """The column with a multiple-choice question's choices, if it has none of the usual names."""
    answer_form: AnswerForm | None = None
    """How the answer names the right choice. An "index" counts from 0, and a "number" from 1.

    By default, it is inferred from the rows. The answer's column may also be `answerKey`, `correct`, `answer_index`,
    `gold` or `target`.
    """
    decimal: Literal["comma", "point"] | None = None
    """The decimal mark of the answers in a CSV, TSV or xlsx file. By default it is inferred from their column."""
    ignore_columns: list[str] = field(default_factory=list)
    """Columns, or fields of messages, whose names rlplug ignores. Rewards and templates can still read them."""
    image_key: str | None = None
    """The column with a row's image or list of images. By default `images`, `image`, or `image_1`, `image_2` and so on.

    An image is a path, a URL, base64, bytes, a PIL image, or an object with one of those. Each `<image>` in the text,
    or part `{"type": "image"}`, takes the next one. Without any, they go before the first user's text.
    """
    image_folder: Path | None = None
    """Where the images' relative paths start. By default beside the rows' file, or else in the working folder."""
    fetch_urls: bool = False
    """Whether images that are given as URLs are downloaded. Each start of the run downloads them all."""

    def check(self, config: Config) -> None:
        super().check(config)
        key = self.config_key
        if self.template is not None and "{" not in self.template:
            raise RlplugError(f"{key}.template needs {{}} where the prompt goes, or a column's name in braces.")
        if self.image_folder is not None:
            existing_path(self.image_folder, f"{key}.image_folder")
        for name, part in config.parts().items():
            if isinstance(part, Teacher) and part.hint:
                self._check_hint(part.hint, f"{name}.hint")

    def header_names(self) -> Collection[str]:
        """The column names to expect, by which a CSV file's header is told from a title above it."""
        keys = [self.prompt_key, self.answer_key, *self._template_names()]
        keys += [*PROMPT_KEYS, *CHAT_KEYS, *ANSWER_KEYS, *FALLBACK_ANSWER_KEYS, *OUTPUT_KEYS, *SYSTEM_KEYS]
        keys += [self.choices_key, *CHOICES_KEYS, *CHOICE_ANSWER_KEYS, *PASSAGE_KEYS]
        keys += [self.image_key, "images", "image"]
        if self.row_type != "prompt" or self.completion_key:
            keys += [self.completion_key, self.chosen_key, self.rejected_key, "rejected", *COMPLETION_KEYS]
        names = [key for key in keys if key]
        outer_names = [name.partition(".")[0] for name in names]  # A dotted key may reach into a column.
        return names + outer_names

    def as_read(self, rows: Iterable[Row]) -> Iterable[Row]:
        cells = ImageCells(
            self._section, self.image_key, self.image_folder, self.fetch_urls, self.ignore_columns, self._without_images
        )
        return cells.convert(rows)

    def column_notes(self, rows: Sequence[Row]) -> list[str]:
        return self._reader(rows).notes()

    def task(self, name: str, row: Row, prompt: Prompt, answer: str | None) -> Task:
        """Makes the task of one row, with the id `name`. The subclasses for particular data sets adjust it here."""
        # Reward functions read these columns by name. As in TRL, they get all but one called "prompt".
        data = {key: value for key, value in row.columns.items() if key.lower() != "prompt"}
        return Task(name, prompt, answer, data)

    def tasks(self, rows: Sequence[Row], stem: str) -> list[Task]:
        """Makes a task of each row, unless its completion is marked as bad. `stem` begins the ids, as in "row-1"."""
        reader = self._reader(rows)
        check_media(reader)
        pairs = []
        for number, row in enumerate(self.with_progress(rows), 1):
            if reader.is_marked_bad(row):
                continue
            read = reader.read(row)
            task = self.task(f"{stem}-{number}", row, read.prompt, read.answers[0] if read.answers else None)
            if len(read.answers) > 1:
                task = replace(task, alternatives=read.answers[1:])
            if read.completions:
                task = replace(task, completions=read.completions)
            if read.tools or read.template_kwargs:
                task = replace(task, tools=read.tools, chat_template_kwargs=read.template_kwargs)
            if read.question is not None:
                task = replace(task, question=read.question)
            source = row.columns.get("data_source")  # verl's column.
            if isinstance(source, str) and source.strip():
                task = replace(task, source=source.strip())
            pairs.append((row, task))
        check_tasks(reader, pairs, prompt_was_chosen=self.prompt_key is not None)
        return [task for _, task in pairs]

    @property
    def _section(self) -> str:
        """The prefix of this source's options in messages. A source that was made outside a config has no key."""
        return self.config_key or "task"

    @property
    def _without_images(self) -> frozenset[str]:
        """The folded names of the columns to which the user has given another use, or none."""
        keys = [self.prompt_key, self.answer_key, self.system_key, self.choices_key, *self.ignore_columns]
        keys += [self.completion_key, self.chosen_key, self.rejected_key]
        return frozenset(folded(key) for key in keys if key)

    def _image_keys(self, table: Table) -> list[str]:
        if self.image_key:
            return [table.require([self.image_key], "image_key")]
        keys = image_columns(tuple(table.column_names), None, self._without_images)
        return [key for key in keys if not isinstance(table.first_cell(key), int | float)]

    def _template_names(self) -> list[str]:
        """What the template has in braces, which may be names of columns."""
        return re.findall(r"\{([^{}]+)\}", self.template or "")

    def _check_hint(self, hint: str, option: str) -> None:
        """A column that is shown by default would be no secret of the teacher's."""
        settled = [*self.ignore_columns, *self._template_names(), self.answer_key or "", self.prompt_key or ""]
        shown = {*map(folded, (*PASSAGE_KEYS, *CHOICES_KEYS))} - {*map(folded, settled)}
        for name in re.findall(r"\{(\w+)\}", hint):
            if folded(name) in shown:
                raise RlplugError(
                    f"{option} has {{{name}}}, a column that the policy's prompt shows too. "
                    f"To keep it for the teacher, set '{self._section}.ignore_columns=[{name}]'."
                )

    def _reader(self, rows: Sequence[Row]) -> RowReader:
        """Resolves the options and their defaults against the columns that these rows have."""
        table = Table(rows, self._section, self.ignore_columns)
        completion_keys = self._completion_keys(table)
        given = ColumnOptions(self.prompt_key, self.system_key, self.answer_key, self.choices_key, completion_keys)
        columns = replace(choose_columns(table, given), images=self._image_keys(table))
        # TRL's "implicit prompt": the completions may be whole texts or conversations, so no prompt column is needed.
        prompt_in_completions = len(completion_keys) == 2 or any(includes_prompt(table, key) for key in completion_keys)
        has_prompt = columns.prompt is not None or prompt_in_completions
        if not has_prompt and not table.find(*self._template_names()):
            raise table.missing((*PROMPT_KEYS, CHAT_KEYS[0]), "prompt_key")
        template = parse_template(self.template, table, columns.prompt, has_prompt) if self.template else None
        columns = self._without_replaced(columns, template)

        chat = self._text_becomes_chat(table, columns, prompt_in_completions)
        completions_repeat_prompt = not template and not self.system and repeats_prompt(table, columns, chat)
        answer_from_last_turn = self.last_turn == "answer" and self.answer_key is None
        answer_form = None
        if columns.choices and columns.answer and not answer_from_last_turn:
            answer_form = columns.choices.answer_form(columns.answer, self.answer_form)
        numbers = {}
        if columns.answer and columns.answer not in completion_keys and not answer_form and not answer_from_last_turn:
            numbers = plain_numbers(rows, columns.answer, self.decimal, self._section)
        return RowReader(
            table,
            columns,
            template,
            self.system,
            chat=bool(self.chat) if completions_repeat_prompt else chat,
            last_turn=self.last_turn,
            answer_from_last_turn=answer_from_last_turn,
            answer_lists=self.answer_lists,
            answer_form=answer_form,
            plain_numbers=numbers,
            completions_repeat_prompt=completions_repeat_prompt,
        )

    def _completion_keys(self, table: Table) -> list[str]:
        """No column for RL, one for supervised training, or the chosen and the rejected one."""
        if self.row_type == "preference":
            return pair_columns(table, self.chosen_key, self.rejected_key)
        if self.completion_key:
            return [table.require([self.completion_key], "completion_key")]
        if self.row_type == "prompt":
            return []
        return [usual_completion_column(table, self.prompt_key, self.choices_key)]

    def _without_replaced(self, columns: Columns, template: PromptTemplate | None) -> Columns:
        """Drops the uses of columns for which the user's options say otherwise."""
        if self.system is not None:
            columns = replace(columns, system=None)
        if self.chat is False:
            columns = replace(columns, conversation=None)
        placed = template.columns if template else []
        if columns.history in placed:
            columns = replace(columns, history=None)
        if columns.tools in placed:
            columns = replace(columns, tools=None)
        if columns.choices and columns.choices.are_placed_by(placed, columns.answer):
            columns = replace(columns, choices=None)
        return columns

    def _text_becomes_chat(self, table: Table, columns: Columns, prompt_in_completions: bool) -> bool:
        if self.chat is not None:
            return self.chat
        if self.system or columns.system or columns.history or columns.tools or columns.template_kwargs:
            return True
        has_images = not all(holds_nothing(table.first_cell(key)) for key in columns.images)
        if has_images and (columns.prompt or len(columns.completions) < 2):  # A pair's common start may end anywhere.
            return True
        completion = table.usual("completion")
        if columns.reasoning or (completion and is_chat_column(table, completion)):
            return True
        if columns.prompt is None:
            return not prompt_in_completions
        return not columns.is_plain_text
