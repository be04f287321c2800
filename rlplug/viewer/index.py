"""An index of the turns, for searching. It is a temporary SQLite file, so memory does not grow with the run."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rlplug.runs.records import not_a_turn
from rlplug.viewer.library import TRAINING, Shown, Stamp, stamp

_TABLES = """
pragma journal_mode = off;
create table files (id integer primary key, run, split, step, path);
create table turns (file, start, grp, task, source, reward, rewards, unscored, truncated, length, text);
create index by_file on turns (file);
"""
ORDERS = {
    "step": "run, step, split, start",
    "latest": "step desc, run, split, start",
    "highest reward": "reward desc, step, start",
    "lowest reward": "reward nulls last, step, start",
    "longest": "length desc, step, start",
}


class _Task(msgspec.Struct):
    id: Any
    source: str | None = None


class _Info(msgspec.Struct):
    unanswered: Any = None


class _Line(msgspec.Struct):
    """msgspec skips the other fields, which are most of a line, without building them."""

    group: int
    text: str
    reward: float | None
    rewards: msgspec.Raw
    task: _Task
    graded: bool
    ids: msgspec.Raw
    stop: str
    info: _Info
    reward_failed: bool = False


@dataclass(frozen=True)
class Filters:
    """Each is left out while it is None."""

    text: str | None = None
    split: str | None = None
    task: str | None = None
    source: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    min_step: int | None = None
    max_step: int | None = None
    truncated: bool | None = None
    unscored: bool | None = None

    def sql(self) -> tuple[str, list[Any]]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.text is not None:
            given["text"] = self.text.casefold()
        tests = {"min": "{} >= ?", "max": "{} <= ?", "": "{} = ?"}
        parts = (name.rpartition("_") for name in given)
        conditions = ["instr(text, ?)" if name == "text" else tests[bound].format(name) for bound, _, name in parts]
        return " and ".join(["1", *conditions]), list(given.values())


@dataclass(frozen=True)
class Hit:
    run: str
    split: str
    record: dict[str, Any]


class Index:
    def __init__(self) -> None:
        self._database, self._lock = sqlite3.connect("", check_same_thread=False), threading.RLock()
        self._database.executescript(_TABLES)
        self._known: dict[tuple[str, str], dict[Path, tuple[int, Stamp]]] = {}

    def update(self, shown: Shown, splits: Iterable[str] | None = None) -> None:
        """Takes in new files, and forgets those that a resumed run has dropped or written again."""
        for split in [TRAINING, *shown.sets] if splits is None else splits:
            with self._lock:
                files, known = shown.files(split), self._known.setdefault((shown.name, split), {})
                for gone in known.keys() - files.values():
                    self._forget(known.pop(gone)[0])
            for step, file in files.items():
                with self._lock:
                    if (now := stamp(file)) != known.get(file, (0, None))[1]:
                        if file in known:
                            self._forget(known.pop(file)[0])
                        known[file] = self._add(shown.name, split, step, file), now

    def search(
        self, runs: Sequence[Shown], filters: Filters, order: str = "step", start: int = 0, limit: int = -1
    ) -> tuple[int, list[Hit]]:
        """How many turns match, and a page of them."""
        for shown in runs:
            self.update(shown, None if filters.split is None else {filters.split} & {TRAINING, *shown.sets})
        condition, values = filters.sql()
        matching = f"from turns join files on file = id where run in (select value from json_each(?)) and {condition}"
        values = [json.dumps([shown.name for shown in runs]), *values]
        [(count,)] = self.query(f"select count(*) {matching}", *values)
        page = f"select run, split, path, start {matching} order by {ORDERS[order]} limit ? offset ?"
        return count, [
            Hit(run, split, _line_at(*place)) for run, split, *place in self.query(page, *values, limit, start)
        ]

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(sql, values).fetchall()

    def _add(self, run: str, split: str, step: int, file: Path) -> int:
        with self._database as database:
            rows = list(_rows(file))
            [(number,)] = database.execute(
                "insert into files values (null, ?, ?, ?, ?) returning id", (run, split, step, str(file))
            )
            database.executemany(f"insert into turns values ({number}, {', '.join('?' * 10)})", rows)
        return int(number)

    def _forget(self, file: int) -> None:
        with self._database as database:
            database.execute("delete from turns where file = ?", (file,))
            database.execute("delete from files where id = ?", (file,))


def _rows(file: Path) -> Iterator[tuple[Any, ...]]:
    decode, start = msgspec.json.Decoder(_Line).decode, 0
    with file.open("rb", buffering=2**20) as lines:
        for number, line in enumerate(lines, 1):
            try:
                turn = decode(line)
            except msgspec.DecodeError:
                try:  # Python writes NaN and half characters, which strict JSON lacks.
                    lenient = json.loads(line, parse_constant=lambda _: None)
                    turn = decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
                except (ValueError, msgspec.DecodeError) as error:
                    raise not_a_turn(file, number, error) from error
            task, unscored = turn.task, turn.reward_failed or (turn.graded and turn.reward is None)
            scores, length = (turn.reward, bytes(turn.rewards), unscored), bytes(turn.ids).count(b",") + 1
            yield (
                start,
                turn.group,
                str(task.id),
                task.source,
                *scores,
                turn.stop == "length",
                length,
                str(turn.info.unanswered or turn.text).casefold(),
            )
            start += len(line)


def _line_at(path: str, start: int) -> dict[str, Any]:
    with open(path, "rb") as file:
        file.seek(start)
        return dict(json.loads(file.readline()))
