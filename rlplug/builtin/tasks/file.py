import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlplug import Config, Prompt, RlplugError, Row, Split, Task, TaskSource, existing_path, file_rows, hub_rows, option
from rlplug.builtin.tasks.columns import ANSWER_KEYS, PROMPT_KEYS, find_key, read_answers, read_prompt

logger = logging.getLogger(__name__)
_SLOT = re.compile(r"\{(?:prompt)?\}")


@dataclass
class File(TaskSource):
    """Your own rows: JSON Lines, JSON, CSV, TSV, Parquet, or a data set on the hub."""

    path: Path | None = None
    eval_path: Path | None = None
    dataset: str | None = None
    """A hub name, used when there is no `path`."""
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    eval_fraction: float = option(0.1, at_least=0, below=1)
    """The share of prompts held out when there is no evaluation file or split."""
    prompt_key: str | None = None
    answer_key: str | None = None
    system: str | None = None
    template: str | None = None
    """Text around each prompt, which takes the place of `{}` or `{prompt}`."""
    chat: bool | None = None
    """Whether text becomes a user's message. By default it does, unless its column is `prompt` or `input`."""

    def check(self, config: Config) -> None:
        if self.path is None and self.dataset is None:
            raise RlplugError(f"Set {self.config_key}.path to a file, or {self.config_key}.dataset to a hub name.")
        for name, path in {"path": self.path, "eval_path": self.eval_path}.items():
            if path is not None:
                existing_path(path, f"{self.config_key}.{name}")
        if self.template is not None and not _SLOT.search(self.template):
            raise RlplugError(f"{self.config_key}.template needs {{}} where the prompt goes.")

    def load(self) -> Split:
        tasks = self._tasks(self.path, self.split, "row")
        if self.eval_path or (self.eval_split and self.path is None):
            return Split(tasks, self._tasks(self.eval_path, self.eval_split or "", "eval"))
        # By prompt, so that a repeated one cannot be on both sides. Unshuffled, the last ones are held out.
        prompts = list(dict.fromkeys(json.dumps(task.prompt) for task in tasks))
        order = np.random.default_rng(self.seed).permutation(len(prompts)) if self.shuffle else range(len(prompts))
        count = min(max(round(len(prompts) * self.eval_fraction), self.eval_fraction > 0), len(prompts) - 1)
        held_out = {prompts[index]: rank for rank, index in enumerate(order[len(prompts) - count :])}
        return Split(
            [task for task in tasks if json.dumps(task.prompt) not in held_out],
            sorted(
                (t for t in tasks if json.dumps(t.prompt) in held_out), key=lambda t: held_out[json.dumps(t.prompt)]
            ),
        )

    def load_for_evaluation(self) -> Sequence[Task]:
        """The whole file or split, since nothing of it trains."""
        return self._tasks(self.eval_path or self.path, self.eval_split or self.split, "eval")

    def task(self, name: str, row: Row, prompt: Prompt, answer: str | None) -> Task:
        return Task(name, prompt, answer, {key: value for key, value in row.columns.items() if key.lower() != "prompt"})

    def _tasks(self, path: Path | None, split: str, stem: str) -> list[Task]:
        rows = file_rows(path.expanduser()) if path else hub_rows(str(self.dataset), self.subset, split)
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
