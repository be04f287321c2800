import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlplug import Config, Prompt, RlplugError, Task
from rlplug.builtin.tasks.columns import ANSWER_KEYS, PROMPT_KEYS, find_key, read_answers, read_prompt
from rlplug.toolkit import Row, RowSource

logger = logging.getLogger(__name__)
_SLOT = re.compile(r"\{(?:prompt)?\}")


@dataclass
class File(RowSource):
    """Your own rows: JSON Lines, JSON, CSV, TSV, Parquet, or a data set on the hub."""

    prompt_key: str | None = None
    answer_key: str | None = None
    system: str | None = None
    template: str | None = None
    """Text around each prompt, which takes the place of `{}` or `{prompt}`."""
    chat: bool | None = None
    """Whether text becomes a user's message. By default it does, unless its column is `prompt` or `input`."""

    def check(self, config: Config) -> None:
        super().check(config)
        if self.template is not None and not _SLOT.search(self.template):
            raise RlplugError(f"{self.config_key}.template needs {{}} where the prompt goes.")

    def task(self, name: str, row: Row, prompt: Prompt, answer: str | None) -> Task:
        return Task(name, prompt, answer, {key: value for key, value in row.columns.items() if key.lower() != "prompt"})

    def tasks(self, rows: Sequence[Row], stem: str) -> list[Task]:
        prompt_key = str(find_key(rows, self.prompt_key, PROMPT_KEYS, f"{self.config_key}.prompt_key", required=True))
        answer_key = find_key(rows, self.answer_key, ANSWER_KEYS, f"{self.config_key}.answer_key", required=False)
        # TRL and OpenRLHF take their text columns as they are.
        as_it_is = prompt_key.lower() in ("prompt", "input") and not self.system
        chat = not as_it_is if self.chat is None else self.chat
        tasks = []
        for number, row in enumerate(rows, 1):
            prompt, answers = self._dress(read_prompt(row, prompt_key), chat), read_answers(row, answer_key)
            task = self.task(f"{stem}-{number}", row, prompt, answers[0] if answers else None)
            tasks.append(replace(task, alternatives=answers[1:]))
        if answer_key and (blank := [row for row, task in zip(rows, tasks, strict=True) if task.answer is None]):
            logger.warning("%d rows have no '%s'; the first is %s.", len(blank), answer_key, blank[0].place)
        return tasks

    def _dress(self, prompt: Prompt, chat: bool) -> Prompt:
        if isinstance(prompt, str) and not chat:
            return f"{self.system}\n\n{self._fill(prompt)}" if self.system else self._fill(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        users = [index for index, m in enumerate(messages) if m["role"] == "user" and isinstance(m.get("content"), str)]
        for index in users[-1:]:
            messages[index] = messages[index] | {"content": self._fill(messages[index]["content"])}
        if self.system:
            messages = [{"role": "system", "content": self.system}, *messages[messages[0]["role"] == "system" :]]
        return messages

    def _fill(self, text: str) -> str:
        """Only the first slot is filled, and `{prompt}` is preferred, so that a template may also say `\\boxed{}`."""
        if self.template is None:
            return text
        return self.template.replace("{prompt}" if "{prompt}" in self.template else "{}", text, 1)
