"""`tasks.jsonl`, which holds each task of a run's rollouts once. It only grows."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import find_images_in
from rlplug.interfaces.secrets import mask_json
from rlplug.runs.migrations import inline_task
from rlplug.runs.stored_images import IMAGES, storing_images

_KEY = re.compile(rb'\{"key": "(\w+)"')


class TaskFile:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "tasks.jsonl"
        find_images_in(run_dir / IMAGES)
        self._offsets: dict[str, int] = {}
        """Where each key's line begins."""
        self._end = 0
        """The end of the whole lines that have been scanned. A killed run may have left part of one."""

    def add(self, records: Iterable[str]) -> list[str]:
        """Appends the JSON objects that are new, and returns the key of each: a hash, since ids need not be unique."""
        self._scan()
        keys = []
        written = set()
        with self.path.open("ab") as file:
            file.truncate(self._end)  # Drops any partial line.
            for record in storing_images(self.path.parent, mask_json(records)):
                key = hashlib.sha256(record.encode()).hexdigest()[:16]
                keys.append(key)
                if key not in self._offsets and key not in written:
                    # Splices the key in as the object's first field, where `_KEY` finds it without parsing the line.
                    file.write(f'{{"key": "{key}", {record[1:]}\n'.encode())
                    written.add(key)
            if written:
                file.flush()
                os.fsync(file.fileno())
        return keys

    def whole(self, task: dict[str, Any]) -> dict[str, Any]:
        """Looks up all of a task's fields. `task` is the short reference to it in a rollout file's line."""
        inline = inline_task(task)
        if inline is not None:
            return inline
        if task["key"] not in self._offsets:
            self._scan()
        if task["key"] not in self._offsets:
            raise RlplugError(f"{self.path} lacks the task {task['id']}. Restore that file from a copy.")
        with self.path.open("rb") as file:
            file.seek(self._offsets[task["key"]])
            try:
                fields = json.loads(file.readline())
            except ValueError as error:
                raise RlplugError(f"The task {task['id']} in {self.path} is damaged. Restore that file.") from error
        return {name: value for name, value in fields.items() if name != "key"}

    def _scan(self) -> None:
        """Notes the offsets of the lines that have been added since the last scan."""
        if not self.path.is_file():
            self._offsets = {}
            self._end = 0
            return
        with self.path.open("rb") as file:
            file.seek(self._end)
            for line in file:
                if line.endswith(b"\n"):
                    found = _KEY.match(line)
                    if found:
                        self._offsets[found[1].decode()] = self._end
                    self._end += len(line)
