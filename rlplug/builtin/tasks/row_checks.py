"""Refuses rows whose tasks would not be what their owner meant, for `task=file`.

The model must see all that was plainly meant for it, and must not see the answer.
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

from rlplug import RlplugError, Task
from rlplug.builtin.tasks.cells import as_text, lookup, parse_literal
from rlplug.builtin.tasks.choices import CHOICE_ANSWER_KEYS
from rlplug.builtin.tasks.columns import PASSAGE_KEYS, PROMPT_KEYS
from rlplug.builtin.tasks.conversations import contains, holds_messages, read_prompt, text_of
from rlplug.builtin.tasks.gold import read_answers
from rlplug.builtin.tasks.placeholders import images_of_row
from rlplug.builtin.tasks.reader import RowReader
from rlplug.builtin.tasks.table import Table, folded, is_blank, words_of
from rlplug.toolkit import Row, is_image_part

RowsAndTasks: TypeAlias = Sequence[tuple[Row, Task]]
FOR_THE_MODEL = (
    *PASSAGE_KEYS,
    *("text", "body", "sentence", "sentence1", "sentence2", "premise", "hypothesis", "claim", "evidence", "facts"),
    *("background", "scenario", "paragraphs", "excerpt", "abstract", "transcript", "dialogue", "dialog", "ctx"),
    *("table", "schema", "sql_context", "starter_code", "instructions", "candidates", "alternatives", "few_shot"),
    *("premises", "theory", "pre_text", "post_text", "source_text", "input_text", "snippet", "snippets"),
)
"""Columns that a question is about, or that a reply cannot do without. There is no one place in the prompt for them."""
_WORDS_FOR_THE_MODEL = (*PASSAGE_KEYS, "choices", "options")
"""A column whose name ends in one of these is meant for the model too, such as `reading_passage`."""
_WORDS_FOR_THE_PROMPT = ("task", "problem", "question", "topic", "subject")
"""In "Solve this task", such a word means the prompt itself, and not a column that classifies it."""
_PROMPTS_TO_SEARCH = 200
_WORDS_FOR_TEACHERS = ("privileged", "teacher", "hidden")
_MEDIA_NAME = re.compile(
    r"(decoded|input|question|rejected)?(image|img|picture|photo|screenshot|video|audio)s?(url|path|file|bytes|data|base64|\d)?s?"
    r"|pixelvalues|multimodaldata"
)
_MEDIA_TEXT = re.compile(
    r"data:(image|audio|video)/.*|\S+\.(png|jpe?g|gif|webp|bmp|wav|mp3|flac|mp4)(\?\S*)?", re.I | re.DOTALL
)
_VIDEO_OR_AUDIO = re.compile("video|audio")
_MEDIA_BYTES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")
_SOLUTION_NAME = re.compile(r"answer|solution|truth|gold|label|rationale|explanation|reasoning|proof|^cot")
_MISSING = ("NA", "<NA>", "N/A", "NaN", "nan", "NULL", "\\N")
"""What R, pandas and databases write for a missing value."""
_PLAIN_NUMBER = re.compile(r"-?(?!0\d)[\d.,]+")
_ASKS_FOR_A_SEQUENCE = re.compile(
    r"\b(?:sort(?! of)|list|(?:re)?arrange|rank|reorder|in (?:\w+ )?order(?! to))\b", re.I
)


def check_media(reader: RowReader) -> None:
    """Refuses a column of images, video or audio that has no place in the prompt, since the model would train blind."""
    table = reader.table
    unused = reader.unused_columns()
    placed = [*reader.columns.images, *(reader.template.columns if reader.template else [])]
    read = {name for key in placed for name in table.columns_read_by(key)}
    for name in table.column_names:
        cell = None if table.is_ignored(name) or name in read else table.first_cell(name)
        if cell is None or isinstance(cell, int | float) or (isinstance(cell, str) and name not in unused):
            continue
        if (_MEDIA_NAME.fullmatch(folded(name)) or _is_media(cell)) and not _describes_the_images(reader, name):
            raise RlplugError(
                f"{table.name}: the column '{name}' holds images, video or audio that would not reach the model. If "
                f"it has the images, set {table.section}.image_key={name}. Video and audio cannot be shown. "
                f"If the model does not need the column, set {table.ignoring(name)}."
            )


def _describes_the_images(reader: RowReader, name: str) -> bool:
    """Whether a column only repeats each row's images, or says where they are from, as `image_url` often does."""
    if not reader.columns.images or _VIDEO_OR_AUDIO.search(folded(name)):
        return False
    for row in reader.table.rows:
        cell = row.columns.get(name)
        images = images_of_row(row, reader.columns.images)
        for item in cell if isinstance(cell, list) else [cell]:
            is_origin = isinstance(item, str) and any(images) and "rejected" not in folded(name)
            if not (is_blank(item) or is_origin or item in images):
                return False
    return True


def check_tasks(reader: RowReader, pairs: RowsAndTasks, prompt_was_chosen: bool) -> None:
    """Checks the tasks that `reader` made. `prompt_was_chosen` says whether the user set `prompt_key`."""
    if not pairs:
        raise RlplugError(f"{reader.table.name}: every '{reader.columns.verdict}' is false, so no row would train.")
    _check_ignored_names(reader)
    _check_template_keeps_answer_out(reader, pairs)
    _check_nothing_is_hidden(reader, pairs, prompt_was_chosen)
    _check_questions(pairs)
    if reader.columns.answer and not reader.columns.completions and not reader.answer_form:
        _check_missing_numbers(reader.columns.answer, pairs)
        _check_alternatives(reader, reader.columns.answer, pairs)


def _is_media(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_media, cell))
    if isinstance(cell, dict):  # As `datasets` stores or decodes them.
        return {"bytes", "path"} <= cell.keys() or "sampling_rate" in cell
    if isinstance(cell, bytes):
        return cell.startswith(_MEDIA_BYTES)
    if isinstance(cell, str):
        return _MEDIA_TEXT.fullmatch(cell) is not None
    return is_image_part(cell)


def _check_ignored_names(reader: RowReader) -> None:
    """A name that no column has is fine, since an evaluation set may lack it. A misspelling would show the column."""
    table = reader.table
    shown = [*reader.columns.passages, *(reader.columns.choices.keys if reader.columns.choices else [])]
    for name in table.ignored:
        similar = [] if table.spellings(name) else get_close_matches(name, shown, n=1, cutoff=0.8)
        if similar:
            raise RlplugError(f"{table.section}.ignore_columns has '{name}'. Did you mean '{similar[0]}'?")


def _check_template_keeps_answer_out(reader: RowReader, pairs: RowsAndTasks) -> None:
    table, columns = reader.table, reader.columns
    secret = [key for key in (columns.answer, *columns.completions) if key]
    if columns.choices:
        secret += [key for key in map(table.usual, CHOICE_ANSWER_KEYS) if key]
    # An object's other fields may be shown, but not the whole of it.
    secret += [table.columns_read_by(key)[0] for key in secret]
    for slot in reader.template.columns if reader.template else []:
        if folded(slot) in map(folded, secret) or (not table.is_ignored(slot) and _gives_answers(slot, pairs)):
            raise RlplugError(
                f"{table.section}.template has {{{slot}}}, which would put the answer in the prompt. Remove it, or "
                f"write {{{{{slot}}}}} for that very text. If it is not the answer, set {table.ignoring(slot)}."
            )


def _gives_answers(key: str, pairs: RowsAndTasks) -> bool:
    """Whether a column is, in most rows, a solution that arrives at the gold answer. A passage may just mention it."""
    is_named_so = _SOLUTION_NAME.search(folded(key)) is not None
    answered = 0
    given = 0
    for row, task in pairs:
        if task.answer is None:
            continue
        answered += 1
        text = as_text(lookup(row.columns, key)).strip()
        if is_named_so:
            given += task.answer in text and bool(re.search(rf"(?<!\w){re.escape(task.answer)}(?!\w)", text))
        elif "\\boxed" in text or "####" in text or "<answer>" in text:
            given += task.answer in read_answers(text, False)
    return given > answered / 2


def _check_nothing_is_hidden(reader: RowReader, pairs: RowsAndTasks, prompt_was_chosen: bool) -> None:
    table, columns = reader.table, reader.columns
    names = list(FOR_THE_MODEL)
    if not prompt_was_chosen:
        names += [name for name in PROMPT_KEYS if name != "query"]  # Beside a question, that may be the SQL to write.
    if columns.completions:
        names += ["tool_calls", "function_call"]
    unused = reader.unused_columns()
    keys = [key for key in map(table.usual, names) if key in unused]
    for name in unused:
        is_pointed_at = columns.prompt is not None and _is_pointed_at(name, columns.prompt, pairs)
        if not table.is_ignored(name) and (is_pointed_at or _is_named_for_the_model(name)):
            keys.append(name)
    if columns.prompt and columns.prompt not in columns.completions:
        leaves_it_out = reader.template is not None and not reader.template.has_prompt_slot
        may_be_displaced = any(not isinstance(completion, str) for completion in pairs[0][1].completions)
        if leaves_it_out or (may_be_displaced and not holds_messages(table.first_cell(columns.prompt))):
            keys.append(columns.prompt)
    for key in keys:
        assert key is not None
        hidden = _rows_that_hide(table, key, columns.prompt, pairs)
        if hidden:
            is_displaced = key == columns.prompt and reader.template is None
            fix = (
                f"set {table.section}.system_key={key}"
                if is_displaced
                else f"put {{{key}}} in {table.section}.template"
            )
            raise RlplugError(
                f"{hidden[0].place}: the model would not see '{key}'. To show it, {fix}. "
                f"If it is not meant for the model, set {table.ignoring(key)}."
            )


def _is_named_for_the_model(name: str) -> bool:
    words = [word for word in words_of(name) if word not in ("text", "list", "content")]
    return bool(words) and words[-1] in _WORDS_FOR_THE_MODEL and words[0] not in _WORDS_FOR_TEACHERS


def _is_pointed_at(name: str, prompt_key: str, pairs: RowsAndTasks) -> bool:
    """Whether most of the first prompts speak of a column, as "Is this review positive?" does of `review`."""
    words = words_of(name)
    if not words or _SOLUTION_NAME.search(folded(name)) or words[-1] in _WORDS_FOR_THE_PROMPT:
        return False
    noun = " ".join(words)
    mention = re.compile(rf"\b(?:(?:this|these|following|above|given) {noun}|the {noun} (?:above|below))\b", re.I)
    asked = [as_text(lookup(row.columns, prompt_key)) for row, _ in pairs[:_PROMPTS_TO_SEARCH]]
    # A prompt of several lines, or with a colon, may itself hold what it speaks of.
    pointing = [text for text in asked if mention.search(text) and not re.search(r"[:\n]\s*\S", text.strip())]
    return len(pointing) > len(asked) / 2


def _rows_that_hide(table: Table, key: str, prompt_key: str | None, pairs: RowsAndTasks) -> list[Row]:
    """The rows whose task lacks their value in a column. None do if most have it: the prompt was then built from it."""
    filled = 0
    hidden = []
    for row, task in pairs:
        cell = lookup(row.columns, key)
        if is_blank(cell) or isinstance(cell, int | float) or (row.textual and _is_number_or_flag(cell)):  # An id, say.
            continue
        filled += 1
        texts = [text_of(read_prompt(table, row, key, []))] if holds_messages(cell) else _texts_in(cell)
        whole = text_of(task.prompt, *task.completions)
        question = lookup(row.columns, prompt_key) if prompt_key not in (None, key) else None
        # Alpaca's `text`, for one, is the other columns put together. A short word may be in it by chance.
        is_built_from_prompt = isinstance(question, str) and len(question) > 7 and contains("".join(texts), question)
        if not is_built_from_prompt and not all(contains(whole, text) for text in texts):
            hidden.append(row)
    return hidden if len(hidden) >= filled / 2 else []


def _is_number_or_flag(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.strip().isdigit() or cell.strip().lower() in ("true", "false"))


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = list(cell.values())
    if isinstance(cell, list):
        return [text for item in cell for text in _texts_in(item)]
    return [as_text(cell)]


def _check_questions(pairs: RowsAndTasks) -> None:
    """Refuses a chat that asks nothing. If none does, that is by design: an environment may add the question."""
    empty = []
    for row, task in pairs:
        if isinstance(task.prompt, str) or (task.prompt[-1]["role"] == "user" and task.prompt[-1]["content"].strip()):
            continue
        questions = [message["content"].strip() for message in task.prompt if message["role"] == "user"]
        if questions and not any(questions):
            empty.append(row)
    if 0 < len(empty) < len(pairs):
        raise RlplugError(f"{empty[0].place}: the user's message is empty. Fill it in, or drop the row.")


def _check_missing_numbers(key: str, pairs: RowsAndTasks) -> None:
    """Refuses NA in a column of numbers. Among words it is one of them, such as Namibia's code."""
    missing = [
        (row, task) for row, task in pairs if task.answer in _MISSING and "{" not in str(lookup(row.columns, key))
    ]
    if not missing:
        return
    others = [task.answer for _, task in pairs if task.answer and task.answer not in _MISSING]
    if sum(1 for answer in others if _PLAIN_NUMBER.fullmatch(answer)) > len(others) / 2:
        row, task = missing[0]
        raise RlplugError(
            f"{row.place}: '{key}' is {task.answer}, which among numbers marks a missing value. Fill it in, or drop "
            f"the row. If that is the answer, write \\boxed{{{task.answer}}}."
        )


def _check_alternatives(reader: RowReader, key: str, pairs: RowsAndTasks) -> None:
    """Refuses lists whose items would each be right alone, if most look like the parts of one answer."""
    if reader.answer_lists is not None or "answers" in folded(key):
        return
    lists = [(row, task) for row, task in pairs if task.alternatives and _is_list(lookup(row.columns, key))]
    sequences = [(row, task) for row, task in lists if _may_be_one_answer(task)]
    if len(sequences) > len(lists) / 2:
        row, task = sequences[0]
        option = f"{reader.table.section}.answer_lists"
        raise RlplugError(
            f"{row.place}: '{key}' is the list {task.answers()!r:.60}. If that is one answer, in this order, set "
            f"{option}=false. If each item is right by itself, set {option}=true."
        )


def _is_list(cell: Any) -> bool:
    return isinstance(parse_literal(cell) if isinstance(cell, str) else cell, list)


def _may_be_one_answer(task: Task) -> bool:
    """Whether the question asks for a sequence, or has all the items. Two spellings of a name mostly share a word."""
    question = text_of(task.question or task.prompt).casefold()
    words = re.findall(r"\w+", " ".join(task.answers()).casefold())
    are_distinct = len(set(words)) == len(words) > 0
    are_given = set(words) <= set(re.findall(r"\w+", question))
    return (are_distinct and are_given) or _ASKS_FOR_A_SEQUENCE.search(question) is not None
