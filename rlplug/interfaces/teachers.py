"""The base class of teachers: the components that say which frozen models a run has."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from rlplug.interfaces.component import Component
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.frozen import FrozenModel
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Prompt, Task, Turn

_SLOT = re.compile(r"\\[A-Za-z]+\{[^{}]*\}|\{([^\W\d][\w ]+)\}")
"""The braces after a LaTeX command are no slot."""


@dataclass(kw_only=True)
class Teacher(Component, ABC):
    """A frozen model that components ask for by name. It loads when the first one does."""

    kind = "teacher"
    free_text = ("hint",)

    hint: str | None = None
    """Text that only the teacher reads, after the question. `{answer}` and `{COLUMN}` are the task's."""

    @abstractmethod
    def load(self, runtime: Runtime) -> FrozenModel:
        """Raises `RlplugError` unless its token ids mean what the policy's do."""

    def hinted(self, turn: Turn, runtime: Runtime) -> list[int]:
        """The turn's prompt with `hint`."""
        return hinted_prompt(turn, self.hint_for(turn.task), runtime)

    def hint_for(self, task: Task) -> str:
        columns = {name.casefold(): value for name, value in task.data.items()} | {"answer": task.answer}

        def fill(slot: re.Match[str]) -> str:
            if slot[1] is None:
                return slot[0]
            if slot[1].casefold() not in columns:
                raise unknown(f"column of task {task.id} in {self.config_key}.hint:", slot[1], columns)
            if (value := columns[slot[1].casefold()]) is None or not str(value).strip():
                raise RlplugError(f"Task {task.id} has no {slot[1]} for {self.config_key}.hint. Add one, or drop it.")
            return str(value)

        return _SLOT.sub(fill, self.hint or "")


def hinted_prompt(turn: Turn, hint: str, runtime: Runtime) -> list[int]:
    """The turn's `prompt_ids`, with a blank line and `hint` after its task's question. Later turns stay as they are."""
    first = turn.path()[0]
    if (
        first.prompt_ids != runtime.encode(turn.task.prompt)
        or turn.prompt_ids[: len(first.prompt_ids)] != first.prompt_ids
    ):
        raise RlplugError(
            f"The generator built its own prompt for task {turn.task.id}, so there is no place for a hint. "
            "Use generator=sample, or a teacher without a hint."
        )
    return runtime.encode(_with_hint(turn.task.prompt, hint)) + turn.prompt_ids[len(first.prompt_ids) :]


def _with_hint(prompt: Prompt, hint: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{hint}"
    last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
    asked = prompt[last].get("content") or ""
    content = f"{asked}\n\n{hint}" if isinstance(asked, str) else [*asked, {"type": "text", "text": f"\n\n{hint}"}]
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]
