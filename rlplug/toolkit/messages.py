"""Parts of warnings and errors."""

from collections.abc import Sequence

from rlplug.interfaces.types import Turn


def name_tasks(turns: Sequence[Turn]) -> str:
    """The turns' tasks, for a message."""
    ids = list(dict.fromkeys(turn.task.id for turn in turns))
    more = f" and {len(ids) - 8} more" if len(ids) > 8 else ""
    return f"{'task' if len(ids) == 1 else 'tasks'} {', '.join(ids[:8])}{more}"
