"""Reads rollout files quickly. Most of a line is token ids and log-probs, which only an open group needs.

A turn is one completion, and a group holds those of one task.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rlplug.interfaces.errors import RlplugError
from rlplug.runs.migrations import was_at_fault
from rlplug.runs.stored_images import unpacked_ids
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.episodes import Record, episode_paths, episode_return


class CutFile(RlplugError):
    """A rollout file has a line that is no recorded turn. The groups before it have been read."""


class _Info(msgspec.Struct, gc=False):
    unanswered: Any = None


class BriefTurn(msgspec.Struct, gc=False):
    """A turn's line. msgspec skips the other fields, and keeps the `Raw` ones as JSON, without parsing them."""

    group: int
    parent: int | None
    text: str
    reward: float | None
    rewards: msgspec.Raw
    task: msgspec.Raw
    graded: bool
    ids: msgspec.Raw
    stop: str
    info: _Info
    correct: bool | None
    reward_failed: bool
    at_fault: bool | None = None
    episode: int | None = None
    start: int = 0
    """The byte offset of its line."""

    @property
    def length(self) -> int:
        return bytes(self.ids).count(b",") + 1  # Counting commas is far faster than parsing the ids.


_decode_turn = msgspec.json.Decoder(BriefTurn).decode
_LOGPROBS = b'"sampler_logprobs": ['


def brief_groups(file: Path) -> Iterator[list[BriefTurn]]:
    """Raises `CutFile` at a damaged line, without the group before it, which that line may belong to."""
    group: list[BriefTurn] = []
    offset = 0
    with file.open("rb", buffering=2**20) as lines:
        for number, line in enumerate(lines, 1):
            try:
                turn = _parse_turn(line)
            except (ValueError, msgspec.DecodeError) as error:
                first = group[0].group if group else 0
                raise CutFile(f"Line {number} is cut or damaged, so the groups from {first} on are missing.") from error
            if turn.at_fault is None and turn.correct is False:  # Only then can the line's notes tell of a fault.
                turn.at_fault = was_at_fault(_parse_record(line))
            turn.start = offset
            offset += len(line)
            if group and turn.group != group[0].group:
                yield group
                group = []
            group.append(turn)
    if group:
        yield group


def brief_episodes(group: Sequence[BriefTurn]) -> list[tuple[list[int], float | None]]:
    """The indices of each episode's turns, and its return."""
    episodes = []
    for path in episode_paths([turn.parent for turn in group], [turn.episode for turn in group]):
        has_failed = any(group[index].reward_failed for index in path)
        episodes.append((path, episode_return((group[index].reward for index in path), has_failed)))
    return episodes


def records_at(file: Path, starts: Sequence[int], tasks: TaskFile) -> list[Record]:
    """The whole lines at these byte offsets, each with its whole task."""
    with file.open("rb") as lines:
        records = []
        for start in starts:
            lines.seek(start)
            try:
                records.append(_parse_record(lines.readline()))
            except (ValueError, TypeError) as error:
                raise RlplugError(f"{file.name} is damaged, or has just been written again.") from error
    named = None  # A group's lines name the same task, which is then looked up once.
    task = {}
    for record in records:
        if record["task"] != named:
            named = record["task"]
            task = tasks.whole(named)
        record["task"] = task
        if "images" in record:
            record["prompt_ids"] = unpacked_ids(record["prompt_ids"])
    return records


def whole_group(file: Path, number: int, tasks: TaskFile) -> list[Record] | None:
    for group in brief_groups(file):
        if group[0].group == number:
            return records_at(file, [turn.start for turn in group], tasks)
    return None


def _parse_turn(line: bytes) -> BriefTurn:
    try:
        return _decode_turn(_without_logprobs(line))
    except msgspec.DecodeError:
        # Python writes NaN and lone surrogates, which strict JSON lacks. They become null and "?".
        record = json.loads(line, parse_constant=lambda _: None)
        return _decode_turn(json.dumps(record, ensure_ascii=False).encode(errors="replace"))


def _without_logprobs(line: bytes) -> bytes:
    """They are most of a line, and cutting them out is far quicker than skipping them. A text has no bare quote."""
    start = line.find(_LOGPROBS)
    end = line.find(b"]", start)
    return line[: start + len(_LOGPROBS)] + line[end:] if 0 <= start < end else line


def _parse_record(line: bytes) -> Record:
    try:
        return dict(msgspec.json.decode(line))
    except msgspec.DecodeError:  # As in `_parse_turn`.
        return dict(json.loads(line))
