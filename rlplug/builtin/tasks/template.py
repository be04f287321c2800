"""`task.template`: text around a prompt, with slots for the prompt and for a row's columns."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

from rlplug import RlplugError
from rlplug.builtin.tasks.cells import as_text, lookup
from rlplug.builtin.tasks.columns import ANSWER_KEYS, Columns, Header
from rlplug.toolkit import Row

# The braces after a LaTeX command are its arguments, and no slots. A typed \n, \r or \t is not such a command.
_ARGUMENT = r"(?:\{[^{}]*\}|\{\{\}\})"
_BRACES = re.compile(rf"\\(?![nrt]\{{)[A-Za-z]+{_ARGUMENT}(?:(?!\{{prompt\}}){_ARGUMENT})*|\{{([^{{}}]*)\}}")
_NAME = re.compile(r"[^\W\d][\w.]{2,}")  # Shorter ones, as in {x}, are mathematics.


@dataclass(frozen=True)
class Template:
    texts: list[str]
    """What stands before, between and after the slots."""
    slots: list[str | None]
    """Each one's column, or None for the prompt."""
    doubts: list[str]
    """What its author may not have meant."""

    @property
    def columns(self) -> list[str]:
        return [slot for slot in dict.fromkeys(self.slots) if slot is not None]

    def fill(self, prompt: str, row: Row) -> str:
        """In one pass, so that braces in a row's text stay as they are."""
        values = [prompt if slot is None else as_text(lookup(row.columns, slot)) for slot in self.slots]
        if None not in self.slots and not any(map(str.strip, values)):
            raise RlplugError(f"{row.place}: {' and '.join(map(repr, self.columns))} must not be missing or empty.")
        return "".join(text + value for text, value in zip(self.texts, [*values, ""], strict=True))


def parse_template(text: str, header: Header, columns: Columns, option: str) -> Template:
    braces = [match for match in _BRACES.finditer(text) if match[1] is not None]
    slots: dict[re.Match[str], str | None] = {}
    doubts = []
    for match in braces:
        name = match[1]
        column = header.find(name) if name else None
        if columns.prompt and (name == "prompt" or (column == columns.prompt and not columns.detail)):
            slots[match] = None
        elif column and columns.answer and column in (columns.answer, *header.column_of(columns.answer)):
            doubts.append(f"{option} keeps {match[0]} as text, since that column would give the answer away.")
        elif column:
            slots[match] = column
            if column.casefold() in ANSWER_KEYS:
                doubts.append(f"{option} fills {match[0]} from that column, which may give the answer away.")
        elif _NAME.fullmatch(name):
            near = "".join(f" Did you mean {{{each}}}?" for each in get_close_matches(name, header.names, n=1))
            doubts.append(f"{option} keeps {match[0]} as text, since {header.source} has no such column.{near}")

    def has_prompt() -> bool:
        return bool({None, columns.prompt} & set(slots.values()))

    if columns.prompt and not has_prompt() and (empty := [match for match in braces if not match[1]]):
        slots[empty[0]] = None
    if not slots:
        if not columns.prompt or not re.search(r"\{(?:prompt)?\}", text):
            raise RlplugError(
                f"{option} needs {{}} where the prompt goes, or a column's name in braces. "
                f"The columns are: {', '.join(header.names):.300}."
            )
        return Template(["", f"\n\n{text}"], [None], [*doubts, f"{option} has no slot, so it follows the prompt."])
    if columns.prompt and not has_prompt():
        doubts.append(f"{option} has no {{}}, so the prompts leave out the column '{columns.prompt}'.")
    ordered = sorted(slots, key=lambda match: match.start())
    edges = zip([0, *(match.end() for match in ordered)], [*(match.start() for match in ordered), None], strict=True)
    return Template([text[start:end] for start, end in edges], [slots[match] for match in ordered], doubts)
