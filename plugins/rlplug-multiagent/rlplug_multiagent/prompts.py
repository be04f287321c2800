"""What roles and critics read."""

import re
from collections.abc import Sequence
from typing import Any

from rlplug import RlplugError, Task, Turn

_SLOT = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")


def template_keys(template: str) -> list[str]:
    return [slot[2] for slot in _SLOT.finditer(template) if slot[2]]


def role_prompt(template: str, task: Task, earlier: Sequence[Turn]) -> list[dict[str, Any]]:
    """A role sees all earlier outputs on its path. The task's own system message and examples stay."""
    messages, place = _chat(task)
    asked, context = messages[place]["content"], "\n\n".join(turn.text for turn in earlier if turn.text.strip())
    values = {f"{turn.role}{suffix}": turn.text for turn in earlier for suffix in ("", "_output")}
    values |= {"question": asked, "context": context}
    # In one pass, so that braces in a question or an output stay as they are.
    system = _SLOT.sub(lambda slot: values[slot[2]] if slot[2] else f"{{{slot[1]}}}", template)
    messages[place] = {
        "role": "user",
        "content": f"Problem:\n{asked}" + (f"\n\nContext:\n{context}" if context else ""),
    }
    if messages[0]["role"] == "system":
        system += f"\n\n{messages.pop(0)['content']}"
    return [{"role": "system", "content": system}, *messages]


def transcript(task: Task, turns: Sequence[Turn]) -> str:
    messages, place = _chat(task)
    return "\n\n".join([f"Question:\n{messages[place]['content']}", *(f"{t.role}:\n{t.text}" for t in turns)])


def _chat(task: Task) -> tuple[list[dict[str, Any]], int]:
    """The task's messages, and the place of its question: the last that is the user's."""
    messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else list(task.prompt)
    places = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not places or not isinstance(messages[places[-1]]["content"], str):
        raise RlplugError(f"Task {task.id} has no question for the roles. Give it a user's message of plain text.")
    return messages, places[-1]
