"""How rows were read under `reader_version=1`.

Runs that began under it hold a hash of these tasks, and their held-out set follows from these prompts. Change nothing.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlplug import Prompt
from rlplug.builtin.tasks.cells import lookup, read_prompt
from rlplug.builtin.tasks.columns import Header
from rlplug.builtin.tasks.gold import after_hashes, boxes
from rlplug.toolkit import Row

PROMPT_KEYS = ("prompt", "question", "problem", "input")
ANSWER_KEYS = ("answer", "reward_model.ground_truth", "ground_truth", "solution", "label")


@dataclass(frozen=True)
class FirstReader:
    header: Header
    prompt_key: str
    answer_key: str | None
    system: str | None
    template: str | None
    chat: bool | None

    def read(self, row: Row) -> tuple[Prompt, list[str]]:
        value = lookup(row.columns, self.answer_key, into_text=False) if self.answer_key else None
        answers = [answer for item in (value if isinstance(value, list) else [value]) if (answer := _final(item))]
        return self._dress(read_prompt(row, self.prompt_key, sharegpt=False)), answers

    def notes(self) -> list[str]:
        answer = f"the answer from {self.answer_key!r}" if self.answer_key else "no answer"
        return [
            f"{self.header.source} has {len(self.header.rows):,} rows. As when the run began, "
            f"they give the prompt from {self.prompt_key!r}, {answer}."
        ]

    def _dress(self, prompt: Prompt) -> Prompt:
        as_it_is = self.prompt_key.lower() in ("prompt", "input") and not self.system
        if isinstance(prompt, str) and not (not as_it_is if self.chat is None else self.chat):
            return f"{self.system}\n\n{self._fill(prompt)}" if self.system else self._fill(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        users = [index for index, m in enumerate(messages) if m["role"] == "user" and isinstance(m.get("content"), str)]
        for index in users[-1:]:
            messages[index] = messages[index] | {"content": self._fill(messages[index]["content"])}
        if self.system:
            messages = [{"role": "system", "content": self.system}, *messages[messages[0]["role"] == "system" :]]
        return messages

    def _fill(self, text: str) -> str:
        if self.template is None:
            return text
        return self.template.replace("{prompt}" if "{prompt}" in self.template else "{}", text, 1)


def first_key(rows: Sequence[Row], keys: Sequence[str]) -> str | None:
    held = (key for key in keys if any(lookup(row.columns, key, into_text=False) is not None for row in rows))
    return next(held, None)


def _final(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"
    if not isinstance(value, str):
        return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)
    return found[-1].content if (found := boxes(value)) else after_hashes(value)
