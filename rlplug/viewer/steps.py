"""Summarises the groups of one step, for the step page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rlplug.interfaces.images import TAG
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.episodes import Record, episode_names
from rlplug.transcripts.layout import opening
from rlplug.transcripts.text import from_first_difference
from rlplug.viewer.rollouts import BriefTurn, CutFile, brief_episodes, brief_groups, records_at


@dataclass(frozen=True)
class EpisodeChip:
    name: str
    turn: int
    """Its last turn."""
    reward: float | None
    is_filled_in: bool


@dataclass(frozen=True)
class GroupRow:
    first_turn: Record
    prompt: str
    """From where it differs from the other groups' prompts."""
    images: list[str]
    episodes: list[EpisodeChip]
    mean_length: float
    truncated: int


def group_rows(file: Path, tasks: TaskFile) -> tuple[list[GroupRow], str | None]:
    """The rows, and what is wrong with the file if some are missing."""
    groups = []
    problem = None
    try:
        for group in brief_groups(file):
            groups.append(group)
    except CutFile as error:
        problem = str(error)
    first_turns = records_at(file, [group[0].start for group in groups], tasks)
    prompts = _own_texts([[str(message.text) for message in opening(turn)] for turn in first_turns])
    shown = from_first_difference([" ".join(TAG.sub(" ", prompt).split()) for prompt in prompts])
    rows = []
    for group, first_turn, prompt, text in zip(groups, first_turns, prompts, shown, strict=True):
        chips = _chips(group, first_turn)
        length = fmean(sum(group[index].length for index in path) for path, _ in brief_episodes(group))
        truncated = sum(turn.stop == "length" for turn in group)
        rows.append(GroupRow(first_turn, text, TAG.findall(prompt), chips, length, truncated))
    return rows, problem


def _own_texts(prompts: Sequence[list[str]]) -> list[str]:
    """Each prompt's messages without those that all have, such as a system prompt. At least the last one stays."""
    counts = Counter(text for texts in prompts for text in set(texts))
    return ["\n".join([text for text in texts if counts[text] < len(prompts)] or texts[-1:]) for texts in prompts]


def _chips(group: Sequence[BriefTurn], first_turn: Record) -> list[EpisodeChip]:
    episodes = brief_episodes(group)
    chips = []
    for name, (path, reward) in zip(episode_names(first_turn, len(episodes)), episodes, strict=True):
        is_filled_in = reward is not None and any(group[index].at_fault for index in path)
        chips.append(EpisodeChip(name, path[-1], reward, is_filled_in))
    return chips
