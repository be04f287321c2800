"""What in a user's rows or options may not be read as they meant it. Each doubt is a warning that names the fix."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rlplug import Task
from rlplug.builtin.tasks.cells import as_text, decoded, holds_messages, lookup, message_text
from rlplug.builtin.tasks.columns import ends_with_assistant
from rlplug.builtin.tasks.gold import passes_over_a_box
from rlplug.builtin.tasks.reader import Reader
from rlplug.toolkit import Row

Chat: TypeAlias = tuple[Row, list[dict[str, Any]]]
"""A row, and the messages of its prompt."""
_TYPED_ESCAPE = re.compile(r"\\n(?!(?:e|eq|eg|i|u|ot|otin|abla|mid|[lg]eq|ewline|ormalsize)\b)|\\[rt](?![a-z])")
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function", "environment"}
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")


def doubts_of_text(text: str | None, option: str) -> Iterator[str]:
    if typed := _TYPED_ESCAPE.search(text or ""):
        yield (
            f"{option} holds {typed[0]} as a backslash and a letter, and the model would read just that. "
            f"""For the character, write $'{option}="...{typed[0]}..."' in the shell, or use double quotes in YAML."""
        )


def doubts_of_rows(reader: Reader, tasks: Sequence[Task], section: str) -> Iterator[str]:
    """`section` is the source's place in the config."""
    yield from _template(reader)
    yield from _rival_columns(reader, section)
    chats = _unusual_chats(reader, tasks)
    yield from _counted([row for row, chat in chats if _asks_nothing(chat)], "have only empty messages from the user")
    yield from _typed_spaces(reader, tasks)
    if reader.completions:
        yield from _given_rows(reader, tasks, section)
    if reader.completions and (reader.system or reader.columns.system):
        whole = [row for row, task in zip(reader.header.rows, tasks, strict=True) if not task.prompt]
        for doubt in _counted(whole, "are whole texts, so the system prompt is not used"):
            yield f"{doubt} To use it, give a prompt and a completion, or messages."
    if reader.last_turn is None:
        yield from _answer_in_prompt(reader, chats, section)
    if reader.columns.answer or reader.answer_from_turn:
        blank = [row for row, task in zip(reader.header.rows, tasks, strict=True) if task.answer is None]
        what = "assistant's last turn" if reader.answer_from_turn else repr(reader.columns.answer)
        yield from _counted(blank, f"have no {what}")
    if reader.columns.answer and not reader.answer_from_turn:
        yield from _answer_cells(reader, reader.columns.answer, tasks, section)


def _template(reader: Reader) -> Iterator[str]:
    if reader.template is not None:
        yield from reader.template.doubts
        for key in reader.template.columns:
            lacking = [row for row in reader.header.rows if lookup(row.columns, key) is None]
            yield from _counted(lacking, f"have no {key!r}, so its slot in the template stays empty")


def _rival_columns(reader: Reader, section: str) -> Iterator[str]:
    header, columns = reader.header, reader.columns
    for use, key in {"prompt": columns.prompt, "system": columns.system, "answer": columns.answer}.items():
        spellings = header.spellings(key) if key else []
        for other in spellings[1:]:
            if any(key in row.columns and other in row.columns for row in header.rows):
                yield (
                    f"{header.source} has the columns {key!r} and {other!r}, and {key!r} is used. "
                    f"For the other, set {section}.{use}_key={other}."
                )
    answer = header.find("answer")
    if answer and (reader.answer_from_turn or (columns.answer or answer).casefold() != answer.casefold()):
        source = "the last turn" if reader.answer_from_turn else repr(columns.answer)
        yield (
            f"The built-in rewards take the answer from {source}, but a reward function's `answer` argument gets the "
            f"column {answer!r}. Rename that column if the function should get the same."
        )
    if columns.system is None and reader.system and (system := header.find("system")):
        yield f"{section}.system takes the place of the column {system!r}. To use that, set {section}.system=null."


def _typed_spaces(reader: Reader, tasks: Sequence[Task]) -> Iterator[str]:
    """After plain text or a prefill, a space parts the completion from its prompt. A new message begins without one."""
    if reader.completions and reader.header.rows[0].textual:
        spaced = [
            row
            for row, task in zip(reader.header.rows, tasks, strict=True)
            if not (isinstance(task.prompt, str) or ends_with_assistant(task.prompt))
            and any(isinstance(side, str) and side.startswith(" ") for side in task.completions)
        ]
        for doubt in _counted(spaced, "have a completion that begins with a space, which the model may learn"):
            yield f"{doubt} Remove the spaces after the commas, or type them in the header too."


def _given_rows(reader: Reader, tasks: Sequence[Task], section: str) -> Iterator[str]:
    """Rows from which the model would learn something else than their author meant."""
    rows = list(zip(reader.header.rows, tasks, strict=True))
    roles = [(row, x["role"]) for row, task in rows for x in _messages(task) if x["role"] not in _ROLES]
    if roles:
        yield (
            f"{len(roles)} messages have a role such as {roles[0][1]!r}, which is not trained on and which the model "
            f"may not know; the first is in {roles[0][0].place}. Use system, user, assistant and tool."
        )
    if len(reader.completions) == 1 and (label := reader.header.find("label")):
        bad = [row for row, _ in rows if as_text(lookup(row.columns, label)).lower() == "false"]
        for doubt in _counted(bad if label not in reader.completions else [], f"have false as their {label!r}"):
            yield f"{doubt} Their completions train like all others. If they are bad examples, drop those rows."
    if (key := reader.columns.prompt) is None or key in reader.completions:
        return
    asked = [(row, task, text.strip()) for row, task in rows if isinstance(text := lookup(row.columns, key), str)]
    sides = ((text, side) for _, task, text in asked for side in task.completions)
    if asked and all(isinstance(side, str) and text and side.lstrip().startswith(text) for text, side in sides):
        yield (
            f"Every completion begins with its row's {key!r}, so the model would learn to repeat the prompt. "
            f"Cut that from the completions, or set {section}.completion_key to a column without it."
        )
    lost = [
        row
        for row, task, text in asked
        if not (isinstance(task.completions[0], str) or holds_messages(text))
        and not any(text in message_text(message) for message in _messages(task))
    ]
    for doubt in _counted(lost, f"have a {key!r} that their conversation lacks, so the model does not get it"):
        yield f"{doubt} If it is a system prompt, set {section}.system_key={key}."


def _messages(task: Task) -> Iterator[dict[str, Any]]:
    return (message for part in (task.prompt, *task.completions) if not isinstance(part, str) for message in part)


def _unusual_chats(reader: Reader, tasks: Sequence[Task]) -> list[Chat]:
    """Those that do not end with words from the user."""
    return [
        (row, chat)
        for row, task in zip(reader.header.rows, tasks, strict=True)
        if not isinstance(chat := task.prompt, str)
        and (chat[-1]["role"] != "user" or not message_text(chat[-1]).strip())
    ]


def _asks_nothing(chat: list[dict[str, Any]]) -> bool:
    asked = [message_text(message).strip() for message in chat if message["role"] == "user"]
    return bool(asked) and not any(asked)


def _answer_in_prompt(reader: Reader, chats: Sequence[Chat], section: str) -> Iterator[str]:
    last = [(row, chat[-1]) for row, chat in chats if ends_with_assistant(chat)]
    # TRL's rows may end with a prefill, such as <think>, but then they all end with the same one.
    texts = {message_text(message) for _, message in last}
    if last and not (reader.columns.is_plain_text and len(last) > 1 and len(texts) == 1):
        yield (
            f"THE ANSWER MAY BE IN THE PROMPT. {len(last)} rows end with the assistant's message, which the model will "
            f"read and continue; the first is {last[0][0].place}. If that message is the answer, set "
            f"{section}.last_turn=answer. If it is a prefill, set {section}.last_turn=prefill."
        )


def _answer_cells(reader: Reader, key: str, tasks: Sequence[Task], section: str) -> Iterator[str]:
    rows = reader.header.rows
    boxing = ((row, cell) for row in rows if isinstance(cell := lookup(row.columns, key), str) and "box" in cell)
    several = [row for row, text in boxing if text.count("box") > 1 and passes_over_a_box(text)]
    yield from _counted(several, "box further results before their last, which alone is the answer")
    if rows[0].textual and not reader.completions:
        commas = [row for row, task in zip(rows, tasks, strict=True) if _DECIMAL_COMMA.fullmatch(task.answer or "")]
        for doubt in _counted(commas, "have an answer such as 2,5, which the built-in rewards take for two numbers"):
            yield f"{doubt} For one number, write 2.5."
    if reader.answer_lists is None:
        pairs = zip(rows, tasks, strict=True)
        spelled = ((row, decoded(task.answer)) for row, task in pairs if task.answer and task.answer[0] == "[")
        lists = [(row, value) for row, value in spelled if isinstance(value, list)]
        # Among other answers, a pair of numbers in brackets is an interval.
        if len(lists) == len(rows) or any(isinstance(item, str) for _, value in lists for item in value):
            for doubt in _counted(
                [row for row, _ in lists], f"have a list such as {as_text(lists[0][1]):.40} as one answer"
            ):
                yield f"{doubt} Set {section}.answer_lists=true if each item is a right answer, and false if not."


def _counted(rows: Sequence[Row], what: str) -> Iterator[str]:
    if rows:
        yield f"{len(rows)} rows {what}; the first is {rows[0].place}."
