"""The base class of teachers: the components that say which frozen models a run has."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from rlplug.interfaces.component import Component
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.frozen import FrozenModel
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Prompt, Task, Turn

_PLACEHOLDER = re.compile(r"\\[A-Za-z]+\{[^{}]*\}|\{([^\W\d][\w ]+)\}")
"""A placeholder such as `{answer}`, with its name as group 1. A LaTeX command's braces match without that group."""


@dataclass(kw_only=True)
class Teacher(Component, ABC):
    """A frozen model that components ask for by name. It loads when the first one asks."""

    kind = "teacher"
    free_text = ("hint",)  # `${...}` in the hint is not interpolated.

    hint: str | None = None
    """Text that only the teacher reads, after the question. `{answer}` and `{COLUMN}` are the task's."""

    @abstractmethod
    def load(self, runtime: Runtime) -> FrozenModel:
        """Loads the model. Raises `RlplugError` if its vocabulary is not the policy's."""

    def hinted(self, turn: Turn, runtime: Runtime) -> list[int]:
        """The ids of the turn's prompt with `hint` added."""
        return hinted_prompt(turn, self.hint_for(turn.task), runtime)

    def hint_for(self, task: Task) -> str:
        """`hint`, with its placeholders filled from the task's answer and columns."""
        columns = {name.casefold(): value for name, value in task.data.items()}
        columns["answer"] = task.answer

        def fill(match: re.Match[str]) -> str:
            name = match[1]
            if name is None:  # A LaTeX command, which stays as it is.
                return match[0]
            if name.casefold() not in columns:
                raise unknown(f"column of task {task.id} in {self.config_key}.hint:", name, columns)
            value = columns[name.casefold()]
            if value is None or not str(value).strip():
                raise RlplugError(f"Task {task.id} has no {name} for {self.config_key}.hint. Add one, or drop it.")
            return str(value)

        return _PLACEHOLDER.sub(fill, self.hint or "")


def hinted_prompt(turn: Turn, hint: str, runtime: Runtime) -> list[int]:
    """The turn's `prompt_ids`, with a blank line and `hint` after its task's question. Later turns stay as they are."""
    plain = runtime.encode(turn.task.prompt, turn.task)
    hinted = runtime.encode(_with_hint(turn.task.prompt, hint), turn.task)
    # In a later turn's prompt, a template may write what follows the question otherwise, as without its `<think>`.
    before_hint = _common_length(plain, hinted)
    after_hint = _common_length(plain[before_hint:][::-1], hinted[before_hint:][::-1])
    end = len(plain) - after_hint
    through_question = plain[: end + 1]
    if turn.prompt_ids[: len(through_question)] == through_question:
        return hinted[: len(hinted) - after_hint] + turn.prompt_ids[end:]
    if not turn.sampled:
        raise RlplugError(
            f"The chat template rewrites the prompt of task {turn.task.id} in its later turns, so there is no place "
            "for a hint. Give each turn its own row, or use a teacher without a hint."
        )
    raise RlplugError(
        f"The generator built its own prompt for task {turn.task.id}, so there is no place for a hint. "
        "Use generator=sample, or a teacher without a hint."
    )


def _common_length(these: list[int], those: list[int]) -> int:
    """How many ids the two have in common at their start."""
    differences = (index for index, (this, that) in enumerate(zip(these, those, strict=False)) if this != that)
    return next(differences, min(len(these), len(those)))


def _with_hint(prompt: Prompt, hint: str) -> Prompt:
    """Appends the hint to a text, or to the last user message of a chat."""
    addition = f"\n\n{hint}"
    if isinstance(prompt, str):
        return prompt + addition
    last_user = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
    content = prompt[last_user].get("content") or ""
    messages = list(prompt)
    if isinstance(content, str):
        messages[last_user] = prompt[last_user] | {"content": content + addition}
    else:  # A plugin's task may have its content in parts.
        messages[last_user] = prompt[last_user] | {"content": [*content, {"type": "text", "text": addition}]}
    return messages
