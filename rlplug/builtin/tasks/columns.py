"""Finds which columns hold the prompt, the system prompt and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rlplug import Prompt, RlplugError
from rlplug.builtin.tasks.cells import as_text, holds_messages, lookup, read_prompt
from rlplug.toolkit import Row

PROMPT_KEYS = ("prompt", "question", "problem", "input", "instruction")
ANSWER_KEYS = ("answer", "reward_model.ground_truth", "ground_truth", "solution", "label")
SYSTEM_KEYS = ("system", "system_prompt")
DETAIL_KEYS = ("input", "context")
"""What an `instruction` applies to, in Alpaca's and Dolly's rows."""
OUTPUT_KEYS = ("output", "response")
"""Their answers."""
TEXT_KEYS = ("prompt", "input")
"""TRL and OpenRLHF take these columns as they are, without a chat template."""


class Header:
    """The columns that any of the rows has."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.source = rows[0].place.rpartition(", ")[0]
        self.names: list[str] = list(dict.fromkeys(chain.from_iterable(row.columns for row in rows)))

    def spellings(self, key: str) -> list[str]:
        """The columns of that name in any case, with an exact match first."""
        return sorted((name for name in self.names if name.strip().casefold() == key.casefold()), key=key.__ne__)

    def find(self, *keys: str) -> str | None:
        """The first of them under which some row has a value, spelled as in the rows."""
        for key in keys:
            spelled = key if key in self.names else next(iter(self.spellings(key)), key)
            present = spelled in self.names or self.spellings(key.partition(".")[0])
            if present and any(lookup(row.columns, spelled) is not None for row in self.rows):
                return spelled
        return None

    def require(self, keys: Sequence[str], option: str) -> str:
        if found := self.find(*keys):
            return found
        fix = f"Set {option} to one of them."
        if option.endswith("prompt_key") and (chat := self._chat_with_answers()):
            fix = f"Set {option}={chat} {option.removesuffix('prompt_key')}last_turn=answer."
        wanted, present = " or ".join(keys), ", ".join(self.names)
        raise RlplugError(f"{self.source}: no column is named {wanted}. The columns are: {present:.300}. {fix}")

    def column_of(self, key: str) -> list[str]:
        """The column that a key reads, in each of its spellings."""
        return self.spellings(key.strip()) or self.spellings(key.partition(".")[0])

    def _chat_with_answers(self) -> str | None:
        first = self.rows[0]
        chats = (name for name, value in first.columns.items() if holds_messages(value))
        return next((name for name in chats if ends_with_assistant(read_prompt(first, name))), None)


@dataclass(frozen=True)
class Columns:
    prompt: str | None
    """None if a template builds the prompt from other columns."""
    detail: str | None
    system: str | None
    answer: str | None

    @property
    def is_plain_text(self) -> bool:
        return self.prompt is not None and self.prompt.strip().lower() in TEXT_KEYS

    def read_prompt(self, row: Row) -> Prompt:
        if self.prompt is None:
            return ""
        if self.detail and (detail := as_text(lookup(row.columns, self.detail))).strip():
            if holds_messages(lookup(row.columns, self.detail)):
                return read_prompt(row, self.detail)
            instruction = as_text(lookup(row.columns, self.prompt))
            return f"{instruction}\n\n{detail}" if instruction.strip() else detail
        return read_prompt(row, self.prompt)

    def read_system(self, row: Row) -> str | None:
        system = lookup(row.columns, self.system) if self.system else None
        return system if isinstance(system, str) and system.strip() else None


def choose_columns(
    header: Header, prompt_key: str | None, system_key: str | None, answer_key: str | None, section: str
) -> Columns:
    """The given keys, or else the usual ones. `section` is the source's place in the config."""
    prompt = header.require([prompt_key], f"{section}.prompt_key") if prompt_key else header.find(*PROMPT_KEYS)
    instruction = header.find("instruction")
    if not prompt_key and instruction and prompt == header.find("input") and _adds_to(header, instruction, prompt):
        prompt = instruction
    alpaca = prompt is not None and prompt == instruction and not _holds_messages(header, prompt)

    system = header.require([system_key], f"{section}.system_key") if system_key else header.find(*SYSTEM_KEYS)
    if not system_key and system and not _adds_to(header, system, prompt, messages_too=True):
        system = None
    usual = (*ANSWER_KEYS, *OUTPUT_KEYS) if alpaca else ANSWER_KEYS
    answer = header.require([answer_key], f"{section}.answer_key") if answer_key else header.find(*usual)
    detail = header.find(*DETAIL_KEYS) if alpaca else None
    return Columns(prompt, None if detail == answer else detail, system, answer)


def ends_with_assistant(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"


def _adds_to(header: Header, key: str, prompt: str | None, messages_too: bool = False) -> bool:
    """Whether a column has text that the prompts lack. Rows that are formatted already often keep their parts too."""
    if prompt and not messages_too and _holds_messages(header, prompt):
        return False

    def adds(text: Any, whole: Any) -> bool:
        # A single word may occur in a prompt by chance.
        repeated = isinstance(text, str) and isinstance(whole, str) and " " in text.strip() and text.strip() in whole
        return isinstance(text, str) and bool(text.strip()) and not repeated

    return any(adds(lookup(row.columns, key), prompt and lookup(row.columns, prompt)) for row in header.rows)


def _holds_messages(header: Header, key: str) -> bool:
    return holds_messages(lookup(header.rows[0].columns, key))
