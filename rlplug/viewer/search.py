"""Searches the index for the turns that match some filters."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.runs.migrations import was_at_fault
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.episodes import Record, read_reply
from rlplug.transcripts.text import search_pattern
from rlplug.viewer.index import TURNS, Index
from rlplug.viewer.library import LeftOut, ViewedRun
from rlplug.viewer.rollouts import records_at

PAGE_SIZE = 50
ORDERS = {
    "step": "run, step, split, start",
    "latest": "step desc, run, split, start",
    "highest reward": "reward desc, step, start",
    "lowest reward": "reward nulls last, step, start",
    "longest": "length desc, step, start",
}
IS_EMPTY = "ltrim(text, char(9, 10, 13, 32)) = ''"
_CONDITIONS = {
    "split": "split = ?",
    "min_reward": "reward >= ?",
    "min_length": "length >= ?",
    "max_length": "length <= ?",
    "min_step": "step >= ?",
    "max_step": "step <= ?",
    "truncated": "truncated = ?",
    "unscored": "unscored = ?",
    "empty": f"({IS_EMPTY}) = ?",
    "repeated": "digest(text) = ?",
}
"""The SQL for the fields of `Filters` that need no more than their value."""


@dataclass(frozen=True)
class Filters:
    """What a turn must match. A field that is None does not filter."""

    text: str | None = None
    split: str | None = None
    source: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    """With `min_reward`, bounds on the return of an episode that the turn is in."""
    min_length: float | None = None
    max_length: float | None = None
    min_step: float | None = None
    max_step: float | None = None
    truncated: bool | None = None
    unscored: bool | None = None
    empty: bool | None = None
    repeated: str | None = None
    """The `text_digest` of the whole completion."""


@dataclass(frozen=True)
class Hit:
    """A turn that a search found."""

    viewed: ViewedRun
    split: str
    record: Record
    text: str
    reward: float | None
    """Its episode's. Of several episodes, the highest."""

    @property
    def is_filled_in(self) -> bool:
        return self.reward is not None and was_at_fault(self.record)


@dataclass(frozen=True)
class Found:
    count: int
    hits: list[Hit]
    """One page of them."""
    left_out: LeftOut


def search(index: Index, runs: Sequence[ViewedRun], filters: Filters, order: str, start: int) -> Found:
    sought = filters.text or ""
    with_tags = any(viewed.decoder.may_hold_special_token(sought) for viewed in runs if sought and viewed.decoder)
    left_out: LeftOut = {}
    for viewed in runs:
        splits = [split for split in viewed.splits if filters.split in (None, split)]
        left_out |= index.update(viewed, splits, with_tags)

    conditions = [("run in (select value from json_each(?))", [json.dumps([viewed.name for viewed in runs])])]
    conditions += _conditions(filters, index, "coalesce(tagged_text, text)" if with_tags else "text")
    tables = f"{TURNS} left join tagged on turn = number" if with_tags else TURNS
    matching = f"from {tables} where {' and '.join(sql for sql, _ in conditions)}"
    values = [value for _, values in conditions for value in values]
    page_sql = f"select run, split, path, start, reward {matching} order by {ORDERS[order]} limit ? offset ?"
    page = index.query(page_sql, *values, PAGE_SIZE, start)
    count = len(page)
    if start or count == PAGE_SIZE:
        [(count,)] = index.query(f"select count(*) {matching}", *values)

    by_name = {viewed.name: (viewed, TaskFile(viewed.run.path)) for viewed in runs}
    hits = []
    for name, split, path, offset, reward in page:
        viewed, tasks = by_name[name]
        try:
            [record] = records_at(Path(path), [offset], tasks)
        except RlplugError as error:
            left_out[name] = str(error)
            continue
        hits.append(Hit(viewed, split, record, read_reply(record, viewed.decoder).text, reward))
    return Found(count, hits, left_out)


def _conditions(filters: Filters, index: Index, text: str) -> list[tuple[str, list[Any]]]:
    """Each in SQL, with the values of its parameters. `text` is the SQL for the text to search in."""
    given = {name: value for name, value in vars(filters).items() if value is not None}
    conditions = [(sql, [given[name]]) for name, sql in _CONDITIONS.items() if name in given]
    if "max_reward" in given:  # `reward` is the highest of a turn's returns, so a lower one may be the one in range.
        bounds = [given.get("min_reward", float("-inf")), given["max_reward"]]
        in_another = "exists (select 1 from json_each(other_returns) where value between ? and ?)"
        conditions.append((f"(reward between ? and ? or (other_returns != '' and {in_another}))", bounds * 2))
    if filters.source is not None:
        numbers = [number for number, task in enumerate(index.tasks) if task.get("source") == filters.source]
        conditions.append(("task in (select value from json_each(?))", [json.dumps(numbers)]))
    if filters.text is not None:
        words = filters.text.casefold().split()
        conditions += [(f"instr({text}, ?)", [word]) for word in sorted(set(words), key=len)[-3:]]  # These are quick.
        if words != [filters.text.casefold()]:
            conditions.append((f"{text} regexp ?", [search_pattern(filters.text)]))
    return conditions
