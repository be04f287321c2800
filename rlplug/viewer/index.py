"""An index of the recorded turns, for the search, task and leads pages.

It is a temporary SQLite file, so memory does not grow with the run.

A turn is one completion. A `split` is an evaluation set's name, or "" for training. `leads.py` explains leads.
"""

import hashlib
import json
import re
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from rlplug.transcripts.episodes import written_text
from rlplug.transcripts.tokens import Decoder
from rlplug.viewer.library import FileStamp, LeftOut, ViewedRun, file_stamp
from rlplug.viewer.rollouts import BriefTurn, CutFile, brief_episodes, brief_groups

_TABLES = """
pragma page_size = 32768;
pragma journal_mode = off;
create table files (id integer primary key autoincrement, run, split, step, path, first integer, last integer);
create index by_step on files (run, split, step);
create table turns (
    number integer primary key, start, grp, task, reward, other_returns, scores, unscored, truncated, length, text
);
create table tagged (turn integer primary key, tagged_text);
"""
"""
- A file's turns are those from number `first` to `last`.
- `start` is the byte offset of a turn's line, and `task` the place of its task in `Index.tasks`.
- `reward` is the return of the turn's episode. A turn in several has the highest, and any others as JSON.
- `scores` is set in an episode's last turn: the episode's sum of each reward, as JSON. Filled-in scores are left out.
- `length` is in tokens, and `text` is case-folded.
- `tagged_text` is the text with its special tokens. Decoding is slow, so it waits for a search that needs it.
"""
TURNS = "files cross join turns on number between first and last"
_decode_ids = msgspec.json.Decoder(list[int]).decode


@dataclass
class _IndexedFile:
    id: int
    turns: range
    stamp: FileStamp
    problem: str | None
    tagged_by: Decoder | None = None


def text_digest(text: str) -> str:
    """Stands for a whole case-folded completion in an address. It is also a function in SQL."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class Index:
    """Requests are served in threads, and share one index under its lock."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # "" opens a temporary file.
        self._database.executescript(_TABLES)
        self._database.create_function("digest", 1, text_digest, deterministic=True)
        self._database.create_function("regexp", 2, lambda pattern, text: bool(re.search(pattern, text)))
        self._lock = threading.RLock()
        self._indexed: dict[tuple[str, str], dict[Path, _IndexedFile]] = defaultdict(dict)
        """By run and split."""
        self._task_numbers: dict[bytes, int] = {}
        self.tasks: list[dict[str, Any]] = []
        """The distinct values of the lines' "task", which `TaskFile.whole` looks up."""

    def update(self, viewed: ViewedRun, splits: Iterable[str], with_tags: bool = False) -> LeftOut:
        """Indexes new rollout files, and forgets those that a resumed run has deleted or written again."""
        with self._lock:  # A run that has replaced another may lack some of its sets.
            present = viewed.splits
            for name, split in self._indexed:
                if name == viewed.name and split not in present:
                    self._keep_only(self._indexed[name, split], ())
        left_out: dict[str, str] = {}
        for split in splits:
            left_out |= viewed.linked_files(split)
            with self._lock:
                files = viewed.rollout_files(split)
                self._keep_only(self._indexed[viewed.name, split], files.values())
            for step, file in files.items():
                try:
                    with self._lock:  # Released between files, so that other requests can go ahead.
                        indexed = self._update_file(viewed, split, step, file)
                        if with_tags and viewed.decoder and indexed.tagged_by is not viewed.decoder:
                            self._add_tags(file, indexed, viewed.decoder)
                    problem = indexed.problem
                except OSError as error:
                    problem = f"It cannot be read ({error.strerror})."
                if problem:
                    left_out[viewed.name_of(file)] = problem
        return left_out

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(sql, values).fetchall()

    def _keep_only(self, indexed: dict[Path, _IndexedFile], files: Iterable[Path]) -> None:
        for deleted in indexed.keys() - files:
            self._remove(indexed.pop(deleted))

    def _update_file(self, viewed: ViewedRun, split: str, step: int, file: Path) -> _IndexedFile:
        indexed = self._indexed[viewed.name, split]
        stamp = file_stamp(file)
        if file in indexed and indexed[file].stamp != stamp:
            self._remove(indexed.pop(file))
        if file not in indexed:
            indexed[file] = self._add(viewed.name, split, step, file, stamp)
        return indexed[file]

    def _add(self, run: str, split: str, step: int, file: Path, stamp: FileStamp) -> _IndexedFile:
        rows: list[tuple[Any, ...]] = []
        problem = None
        try:
            for group in brief_groups(file):
                rows += self._rows(group)
        except CutFile as error:
            problem = str(error)
        with self._database as database:
            [(first,)] = database.execute("select coalesce(max(number), 0) + 1 from turns")  # As SQLite numbers them.
            database.executemany("insert into turns values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            turns = range(first, first + len(rows))
            [(file_id,)] = database.execute(
                "insert into files values (null, ?, ?, ?, ?, ?, ?) returning id",
                (run, split, step, str(file), first, turns.stop - 1),
            )
        return _IndexedFile(file_id, turns, stamp, problem)

    def _add_tags(self, file: Path, indexed: _IndexedFile, decoder: Decoder) -> None:
        rows = []
        # `zip` ends with the indexed turns, before any damaged line.
        for number, turn in zip(indexed.turns, chain.from_iterable(brief_groups(file)), strict=False):
            text = written_text(turn.text, turn.info.unanswered)
            tagged = decoder.with_special_tokens(text, _decode_ids(turn.ids), turn.stop)
            if tagged != text:
                rows.append((number, tagged.casefold()))
        with self._database as database:
            database.executemany("replace into tagged values (?, ?)", rows)
        indexed.tagged_by = decoder

    def _remove(self, file: _IndexedFile) -> None:
        bounds = file.turns.start, file.turns.stop - 1
        with self._database as database:
            database.execute("delete from turns where number between ? and ?", bounds)
            database.execute("delete from tagged where turn between ? and ?", bounds)
            database.execute("delete from files where id = ?", (file.id,))

    def _rows(self, group: list[BriefTurn]) -> Iterator[tuple[Any, ...]]:
        """Yields a row of the table `turns` for each turn, without its number."""
        task = self._task_number(bytes(group[0].task))
        for turn, outcome in zip(group, _outcomes(group), strict=True):
            text = written_text(turn.text, turn.info.unanswered).casefold()
            yield turn.start, turn.group, task, *outcome, int(turn.stop == "length"), turn.length, text

    def _task_number(self, named: bytes) -> int:
        if named not in self._task_numbers:
            self._task_numbers[named] = len(self.tasks)
            self.tasks.append(json.loads(named))
        return self._task_numbers[named]


_Outcome = tuple[float | None, str, str | None, int]
"""A turn's `reward`, `other_returns`, `scores` and `unscored`. sqlite3 binds None and bool slowly."""


def _outcomes(group: Sequence[BriefTurn]) -> list[_Outcome]:
    if all(turn.parent is None and turn.episode is None for turn in group):  # The usual case, which must be quick.
        return [_outcome_alone(turn) for turn in group]
    returns = defaultdict(set)
    scores = {}
    unscored = set()
    for path, episode_return in brief_episodes(group):
        is_filled_in = any(group[index].at_fault for index in path)
        scores[path[-1]] = "{}" if is_filled_in else json.dumps(summed_scores(group[index].rewards for index in path))
        if episode_return is not None:
            for index in path:
                returns[index].add(episode_return)
        elif any(group[index].graded or group[index].reward_failed for index in path):
            unscored.update(path)
    outcomes: list[_Outcome] = []
    for index in range(len(group)):
        highest = max(returns[index], default=None)
        others = sorted(returns[index], reverse=True)[1:]
        outcomes.append((highest, json.dumps(others) if others else "", scores.get(index), int(index in unscored)))
    return outcomes


def _outcome_alone(turn: BriefTurn) -> _Outcome:
    reward = None if turn.reward_failed else turn.reward
    unscored = turn.reward_failed or (turn.graded and reward is None)
    return reward, "", "{}" if turn.at_fault else str(turn.rewards, "utf-8"), int(unscored)


def summed_scores(turns_rewards: Iterable[msgspec.Raw | str]) -> dict[str, float]:
    """Each reward's sum over some turns and their tokens, from each turn's JSON. A missing score is left out."""
    sums: dict[str, float] = defaultdict(float)
    for rewards in turns_rewards:
        for name, score in msgspec.json.decode(rewards).items():
            if score is not None:
                sums[name] += sum(filter(None, score)) if isinstance(score, list) else score
    return sums
