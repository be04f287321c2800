"""Helpers for plugins, as public as the names in `rlplug`."""

from rlplug.interfaces.errors import unknown
from rlplug.interfaces.interrupts import in_threads
from rlplug.runs.records import read_rollouts
from rlplug.toolkit.critics import clipped_value_loss
from rlplug.toolkit.extraction import boxed_answer, tagged_answer
from rlplug.toolkit.messages import name_tasks
from rlplug.toolkit.paths import existing_path
from rlplug.toolkit.row_source import RowSource
from rlplug.toolkit.rows import Row, file_rows, hub_rows
from rlplug.toolkit.worker import Worker, WorkerError, check_target, explain, load_target

__all__ = [
    "Row",
    "RowSource",
    "Worker",
    "WorkerError",
    "boxed_answer",
    "check_target",
    "clipped_value_loss",
    "existing_path",
    "explain",
    "file_rows",
    "hub_rows",
    "in_threads",
    "load_target",
    "name_tasks",
    "read_rollouts",
    "tagged_answer",
    "unknown",
]
