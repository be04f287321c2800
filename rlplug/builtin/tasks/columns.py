"""Decides which column serves for what, for `task=file`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import RlplugError
from rlplug.builtin.tasks.cells import as_text, lookup
from rlplug.builtin.tasks.choices import CHOICE_ANSWER_KEYS, ChoiceColumns, find_choices
from rlplug.builtin.tasks.conversations import ends_with_assistant, holds_messages, read_prompt
from rlplug.builtin.tasks.table import Table, folded, is_blank

PROMPT_KEYS = ("prompt", "question", "problem", "input.messages", "input", "instruction", "query")
CHAT_KEYS = ("messages", "conversations", "conversation", "contents")
ANSWER_KEYS = (
    *("answer", "final_answer", "reward_model.ground_truth", "ground_truth"),
    *("expected_answer", "correct_answer", "gold_answer", "reference_answer", "short_answer"),
    *("golden_answers", "answers.text"),
)
FALLBACK_ANSWER_KEYS = ("solution", "label")
"""These hold the answer only if no other column does."""
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
PASSAGE_KEYS = (
    *("context", "contexts", "passage", "passages", "paragraph", "article", "document", "documents"),
    *("story", "narrative"),
)
"""What a question is about. It goes before the question."""
INPUT_KEYS = ("input", "context")
"""What an `instruction` applies to, in Alpaca's and Dolly's rows. It goes after the instruction."""
OUTPUT_KEYS = ("output", "response")
"""The answer, in Alpaca's and Dolly's rows."""
HISTORY_KEYS = ("history", "chat_history", "conversation_history")
TOOLS_KEYS = ("tools", "functions", "input.tools", "chat_template_kwargs.tools")
VERDICT_KEYS = ("label", "kto_tag", "is_correct", "correct")
"""Whether a row's completion is a good one, as in KTO's rows."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
PLAIN_TEXT_KEYS = ("prompt", "input")
"""TRL and OpenRLHF tokenise these columns as they are, without a chat template."""


@dataclass(frozen=True)
class ColumnOptions:
    """The keys that the user gave."""

    prompt: str | None
    system: str | None
    answer: str | None
    choices: str | None
    completions: Sequence[str]
    """No column for RL, one for supervised training, or the chosen and the rejected one."""


@dataclass(frozen=True)
class Columns:
    """The key of the column that serves each purpose, or None where there is none."""

    prompt: str | None
    """None if a template builds the prompt from other columns, or if the completions contain it."""
    conversation: str | None
    """A whole conversation, of which a text prompt is only one message."""
    passages: list[str]
    input: str | None
    choices: ChoiceColumns | None
    history: str | None
    system: str | None
    tools: str | None
    template_kwargs: str | None
    answer: str | None
    completions: Sequence[str]
    reasoning: str | None
    """What the assistant thought before its completion."""
    verdict: str | None
    images: Sequence[str] = ()
    """The image columns, also those that are empty. With any, `<image>` in a row's text is a placeholder."""

    @property
    def is_plain_text(self) -> bool:
        """Whether the prompt's column is one that gets no chat template by default."""
        return self.prompt is not None and folded(self.prompt) in PLAIN_TEXT_KEYS


def choose_columns(table: Table, given: ColumnOptions) -> Columns:
    """Uses the keys that the user gave, and otherwise the usual names."""
    prompt = _prompt_column(table, given)
    is_alpaca = prompt is not None and prompt == table.find("instruction") and not is_chat_column(table, prompt)

    if given.system:
        system: str | None = table.require([given.system], "system_key")
    else:
        system = _unambiguous(table, table.usual(*SYSTEM_KEYS), "system_key")
        if system and not _adds_to_prompt(table, system, prompt):
            system = None

    if given.answer:
        answer: str | None = table.require([given.answer], "answer_key")
    else:
        answer = _usual_answer(table, *CHOICE_ANSWER_KEYS)
    choices = find_choices(table, given.choices, answer, prompt)
    if choices is None and not given.answer:
        answer = _usual_answer(table) or (table.usual(*OUTPUT_KEYS) if is_alpaca else None)
    verdict = None if choices else _verdict_column(table, given)
    if answer == verdict:
        answer = table.usual(*OUTPUT_KEYS) if is_alpaca else None

    taken = {prompt, system, answer, *given.completions}
    input_ = _filled(table, INPUT_KEYS) if is_alpaca else None
    input_ = None if input_ in taken else input_
    passages = [key for key in map(table.usual, PASSAGE_KEYS) if key and _is_passage(table, key)]
    history = _filled(table, HISTORY_KEYS)
    reasoning = _filled(table, REASONING_KEYS) if len(given.completions) == 1 else None
    return Columns(
        prompt=prompt,
        conversation=None if given.prompt or given.completions else _conversation_beside(table, prompt),
        passages=[key for key in passages if key not in (*taken, input_)],
        input=input_,
        choices=choices,
        history=None if history in taken else history,
        system=system,
        tools=_filled(table, TOOLS_KEYS),
        template_kwargs=_filled(table, ["chat_template_kwargs"]),
        answer=answer if given.answer else _unambiguous(table, answer, "answer_key"),
        completions=given.completions,
        reasoning=reasoning if reasoning and reasoning not in taken and _is_prose(table, reasoning) else None,
        verdict=verdict,
    )


def is_chat_column(table: Table, key: str) -> bool:
    """Whether a column holds messages, judged by its first value."""
    return holds_messages(table.first_cell(key))


def chat_column(table: Table) -> str | None:
    key = table.usual(*CHAT_KEYS)
    return key if key and is_chat_column(table, key) else None


def is_unanswered(table: Table, key: str) -> bool:
    """Whether no conversation in a column ends with the assistant's message."""
    return not any(ends_with_assistant(read_prompt(table, row, key, [])) for row in table.rows)


def _prompt_column(table: Table, given: ColumnOptions) -> str | None:
    """`input` is the whole prompt in OpenRLHF's rows. In Alpaca's, it is only what the `instruction` applies to."""
    if given.prompt:
        return table.require([given.prompt], "prompt_key")
    taken = {table.find(key) for key in (given.system, given.answer, *given.completions) if key}
    prompt = table.usual(*(key for key in PROMPT_KEYS if table.find(key) not in taken))
    if prompt is None:
        chat = chat_column(table)
        if chat is None or chat in taken:
            return None
        # Beside completions that hold whole conversations, an answered one is just a copy of the chosen.
        return chat if not given.completions or is_unanswered(table, chat) else None
    instruction = table.usual("instruction")
    is_input = instruction not in taken and prompt == table.find("input") and not is_chat_column(table, prompt)
    if instruction and is_input and _adds_to_prompt(table, instruction, prompt):
        prompt = instruction
    return _unambiguous(table, prompt, "prompt_key")


def _usual_answer(table: Table, *further_keys: str) -> str | None:
    answer = table.usual(*ANSWER_KEYS, *further_keys, *FALLBACK_ANSWER_KEYS)
    final = table.usual("final_answer")
    if answer and final and _total_length(table, final) < _total_length(table, answer):
        return final  # Then `answer` is the worked solution.
    return answer


def _verdict_column(table: Table, given: ColumnOptions) -> str | None:
    """The column that marks bad completions. Without a completion to judge, `label` is an answer."""
    completions = given.completions or [key for key in [table.find("completion")] if key]
    if len(completions) != 1 or folded(completions[0]) == "text":
        return None
    for name in VERDICT_KEYS:
        key = table.usual(name)
        if key is None or key in completions or (given.answer and key == table.find(given.answer)):
            continue
        values = {as_text(cell).strip().lower() for cell in table.cells(key)} - {""}
        if values <= {"true", "false"}:
            return key
        if given.completions and values <= {"0", "1", "0.0", "1.0"} and values & {"0", "0.0"}:
            raise RlplugError(
                f"{table.name}: '{key}' is 0 or 1. If 0 marks a completion that should not train, write it as false "
                f"and 1 as true. If it means something else, set {table.ignoring(key)}."
            )
    return None


def _conversation_beside(table: Table, prompt: str | None) -> str | None:
    """UltraChat's rows, for one, repeat a conversation's question as `prompt`."""
    if prompt is None or is_chat_column(table, prompt):
        return None
    key = table.usual(*CHAT_KEYS, "chosen")
    return key if key and is_chat_column(table, key) else None


def _unambiguous(table: Table, key: str | None, option: str) -> str | None:
    """Refuses to choose between two columns that are spelled alike, such as "Answer" and "answer"."""
    for other in table.spellings(key)[1:] if key else []:
        for row in table.rows:
            if key in row.columns and other in row.columns and row.columns[key] != row.columns[other]:
                raise RlplugError(
                    f"{table.name} has the columns {key!r} and {other!r}. Set {table.section}.{option} to one of them."
                )
    return key


def _filled(table: Table, keys: Sequence[str]) -> str | None:
    """The first of the usual keys whose column is not all blank."""
    for key in keys:
        found = table.usual(key)
        if found and table.first_cell(found) is not None:
            return found
    return None


def _is_prose(table: Table, key: str) -> bool:
    """Whether a column holds text or lists of texts. There is no one way to show anything else."""
    for cell in table.cells(key):
        items = cell if isinstance(cell, list) else [cell]
        if not is_blank(cell) and (holds_messages(cell) or not all(isinstance(item, str) for item in items)):
            return False
    return table.first_cell(key) is not None


def _is_passage(table: Table, key: str) -> bool:
    """Whether a column has words, and not ids such as "17" or "doc-17"."""
    are_ids = all(re.fullmatch(r"[!-~]*", as_text(cell).strip()) for cell in table.cells(key))
    return not are_ids and _is_prose(table, key)


def _total_length(table: Table, key: str) -> float:
    """The length of all of a column's values. A column with gaps counts as endless."""
    lengths = [len(as_text(cell)) for cell in table.cells(key)]
    return sum(lengths) if all(lengths) else float("inf")


def _adds_to_prompt(table: Table, key: str, prompt_key: str | None) -> bool:
    """Whether a column has text that some row's prompt lacks. A row may hold a built prompt and its parts."""
    for row in table.rows:
        cell = lookup(row.columns, key)
        if is_blank(cell):
            continue
        text = as_text(cell).strip()
        prompt = lookup(row.columns, prompt_key) if prompt_key else None
        is_single_word = " " not in text  # A single word may be in the prompt by chance, so it counts as new.
        if is_single_word or not isinstance(prompt, str) or text not in prompt:
            return True
    return False
