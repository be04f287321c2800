"""From a row to its prompt and its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlplug import Prompt
from rlplug.builtin.tasks.cells import holds_messages, lookup, message_text, read_prompt
from rlplug.builtin.tasks.columns import Columns, Header, ends_with_assistant
from rlplug.builtin.tasks.completions import read_completions
from rlplug.builtin.tasks.gold import read_answers
from rlplug.builtin.tasks.template import Template
from rlplug.toolkit import Row


@dataclass(frozen=True)
class Reader:
    """A source's options, settled for one set of rows."""

    header: Header
    columns: Columns
    template: Template | None
    system: str | None
    chat: bool
    last_turn: Literal["prefill", "answer"] | None
    answer_from_turn: bool
    """Whether a last turn that is cut off takes the place of the answer column."""
    answer_lists: bool | None
    completions: Sequence[str] = ()
    """The column of the completion, or those of a pair."""

    def read_given(self, row: Row) -> tuple[Prompt, list[str], list[Prompt]]:
        key = None if self.columns.prompt in self.completions else self.columns.prompt
        asked = read_prompt(row, key) if key and holds_messages(lookup(row.columns, key)) else []
        assert isinstance(asked, list)
        own, completions = read_completions(row, self.completions, bool(key) or self.template is not None, asked)
        if own == "":
            return "", self.read(row, own)[1], completions
        return *self.read(row, own), completions

    def read(self, row: Row, prompt: Prompt | None = None) -> tuple[Prompt, list[str]]:
        prompt = self.columns.read_prompt(row) if prompt is None else prompt
        gold = lookup(row.columns, self.columns.answer) if self.columns.answer else None
        if self.last_turn == "answer" and isinstance(prompt, list) and ends_with_assistant(prompt):
            prompt, gold = prompt[:-1], prompt[-1:] if self.answer_from_turn else gold
        text_lists = self.answer_lists if row.textual else bool(self.answer_lists)
        return self._dress(prompt, row), read_answers(gold, text_lists)

    def notes(self) -> list[str]:
        """Which column serves for what, and which serve for nothing."""
        columns, template = self.columns, self.template
        asked = [columns.prompt, columns.detail] if template is None or None in template.slots else []
        uses: dict[str, Sequence[str | None]] = {
            "prompt": list(dict.fromkeys([*asked, *(template.columns if template else [])])),
            "completions": list(self.completions),
            "system prompt": [columns.system],
            "answer": [None if self.answer_from_turn else columns.answer],
        }
        keys = {use: [key for key in given if key] for use, given in uses.items()}
        said = [f"the {use} from {' and '.join(map(repr, given))}" for use, given in keys.items() if given]
        said += ["the prompt from their common beginning"] if len(self.completions) == 2 and not keys["prompt"] else []
        said += ["the answer from the last turn"] if self.answer_from_turn else [] if keys["answer"] else ["no answer"]
        read = {name for given in keys.values() for key in given for name in self.header.column_of(key)[:1]}
        notes = [f"{self.header.source} has {len(self.header.rows):,} rows. They give {', '.join(said)}."]
        if unused := [name for name in self.header.names if name not in read]:
            notes.append(f"Unused columns, which only a reward's own code sees: {', '.join(unused):.300}.")
        return notes

    def _dress(self, prompt: Prompt, row: Row) -> Prompt:
        system = self.columns.read_system(row) if self.columns.system else self.system
        if isinstance(prompt, str):
            text = self.template.fill(prompt, row) if self.template else prompt
            if not self.chat:
                return f"{system}\n\n{text}" if system else text
            user = {"role": "user", "content": text}
            return [{"role": "system", "content": system}, user] if system else [user]
        messages = list(prompt)
        if self.template and (users := [index for index, message in enumerate(messages) if message["role"] == "user"]):
            messages[users[-1]] = _filled(messages[users[-1]], self.template, row)
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages] if system else messages
        # The option replaces a row's own system message, and the column adds to it. Generators append to it as text.
        own = message_text(messages[0])
        whole = self.system or (own if not system or system.strip() in own else f"{system}\n\n{own}".strip())
        return [({"role": "system"} if self.system else messages[0]) | {"content": whole}, *messages[1:]]


def _filled(message: dict[str, Any], template: Template, row: Row) -> dict[str, Any]:
    text, content = template.fill(message_text(message), row), message.get("content")
    parts = content if isinstance(content, list) else []
    others = [part for part in parts if isinstance(part, dict) and part.get("text") is None]
    return message | {"content": [*others, {"type": "text", "text": text}] if others else text}
