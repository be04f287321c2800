"""Finds *leads*: steps or groups that are worth a look for reward hacking or collapse. They prove nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, combinations, groupby
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

from rlplug.config.stored import value_at
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.colours import token_values
from rlplug.transcripts.episodes import Record, read_reply
from rlplug.transcripts.text import beginning
from rlplug.viewer.index import TURNS, Index, summed_scores, text_digest
from rlplug.viewer.library import TRAINING, ViewedRun
from rlplug.viewer.rollouts import records_at, whole_group
from rlplug.viewer.search import IS_EMPTY

MAX_LEADS_PER_KIND = 3
LENGTH_JUMP_FACTOR = 1.5
LENGTH_WINDOW_STEPS = 5
REPEATED_SHARE = 0.25
REPEATED_TASKS = 3
"""A text is a lead if it answers this many tasks, and makes up `REPEATED_SHARE` of a step's completions."""
EMPTY_SHARE = 0.25
TIED_SHARE = 0.75
_TRAINING_TURNS = f"from {TURNS} where run = ? and split = '{TRAINING}'"


@dataclass(frozen=True)
class Lead:
    kind: str
    text: str
    page: str
    """The page that it links to."""
    query: dict[str, Any]
    """That link's query parameters."""
    quote: str = ""


class _ScoredGroup(NamedTuple):
    """A group with at least two scored episodes."""

    step: int
    number: int
    task: int
    scores: str
    """A line of JSON for each episode."""
    is_tied: bool


def leads(viewed: ViewedRun, index: Index) -> list[Lead]:
    """The run's training rollouts must have been indexed."""
    groups = _scored_groups(viewed, index)
    turns_by_step = dict(index.query(f"select step, count(*) {_TRAINING_TURNS} group by step", viewed.name))
    return [
        *_disagreeing_rewards(viewed, index, groups),
        *_length_jumps(viewed),
        *_empty_completions(viewed, index, turns_by_step),
        *_repeated_completions(viewed, index, turns_by_step),
        *_tied_groups(viewed, groups),
    ]


def _scored_groups(viewed: ViewedRun, index: Index) -> list[_ScoredGroup]:
    rows = index.query(
        f"select step, grp, task, group_concat(scores, char(10)), min(reward) = max(reward) {_TRAINING_TURNS} "
        "and scores not null and reward not null group by step, grp having count(*) > 1",
        viewed.name,
    )
    return [_ScoredGroup(*row) for row in rows]


def _disagreeing_rewards(viewed: ViewedRun, index: Index, groups: Sequence[_ScoredGroup]) -> Iterator[Lead]:
    """Pairs of rewards whose weighted scores have a negative covariance over a group's episodes."""
    covarying_groups: Counter[tuple[str, str]] = Counter()
    opposed_groups: dict[tuple[str, str], list[tuple[float, int, int]]] = defaultdict(list)
    penalties = cache(partial(_penalties, viewed))
    for group in groups:
        negative = penalties(group.step, index.tasks[group.task].get("source"))
        for (first, second), covariance in _covariances(tuple(sorted(group.scores.split("\n")))).items():
            covarying_groups[first, second] += 1
            if (covariance < 0) == ((first in negative) == (second in negative)):
                opposed_groups[first, second].append((-abs(covariance), group.step, group.number))

    commonest_first = sorted(opposed_groups, key=lambda pair: -len(opposed_groups[pair]))
    for first, second in commonest_first[:MAX_LEADS_PER_KIND]:
        opposed = opposed_groups[first, second]
        _, step, number = min(opposed)  # The most negative covariance.
        text = (
            f"{first} and {second} pull apart in {len(opposed):,} of the {covarying_groups[first, second]:,} groups in "
            f"which they are correlated either way, most of all at step {step}."
        )
        yield Lead("Rewards disagree", text, "group", {"step": step, "group": number})


def _penalties(viewed: ViewedRun, step: int, source: str | None) -> set[str]:
    """The rewards whose weight is negative. As in `Config.rewards_of`, the most specific section holds."""
    config = viewed.run.in_training(step).sections
    for key in (f"task.sources.{source}.reward", "task.reward", "reward"):
        rewards = value_at(config, key)
        if rewards:
            return {name for name, reward in rewards.items() if reward.get("weight", 1) < 0}
    return set()


@lru_cache(4096)
def _covariances(episodes_json: tuple[str, ...]) -> dict[tuple[str, str], float]:
    """For each pair of rewards whose scores covary, the covariance times the number of episodes."""
    episodes = [_scores(each) for each in episodes_json]
    covariances = {}
    for first, second in combinations(sorted(set(chain.from_iterable(episodes))), 2):
        points = [(scores[first], scores[second]) for scores in episodes if first in scores and second in scores]
        mean_y = sum(y for _, y in points) / max(len(points), 1)
        covariance = sum(x * (y - mean_y) for x, y in points)
        if abs(covariance) > 1e-9:
            covariances[first, second] = covariance
    return covariances


@lru_cache(4096)
def _scores(episode_json: str) -> dict[str, float]:
    return summed_scores([episode_json])


def _length_jumps(viewed: ViewedRun) -> Iterator[Lead]:
    """Steps whose mean completion length is far from its median over the steps before."""
    rows = viewed.run.series("length/mean")
    lengths = [row["length/mean"] for row in rows]
    jumps = []
    for index in range(1, len(rows)):
        before = median(lengths[max(index - LENGTH_WINDOW_STEPS, 0) : index])
        now = lengths[index]
        shorter, longer = sorted((before, now))
        factor = longer / max(shorter, 1)  # The mean length is 0 if all of a step's completions are empty.
        if factor >= LENGTH_JUMP_FACTOR:
            jumps.append((factor, int(rows[index]["step"]), before, now))

    jumps.sort(key=lambda jump: -jump[0])
    reported: list[int] = []
    for _, step, before, now in jumps:
        # One jump also shows in the next few steps, until the median catches up.
        is_new = all(abs(step - other) > LENGTH_WINDOW_STEPS for other in reported)
        if is_new and len(reported) < MAX_LEADS_PER_KIND:
            reported.append(step)
            text = f"At step {step}, completions went from {before:.0f} tokens to {now:.0f}."
            yield Lead("A jump in length", text, "step", {"step": step})


def _empty_completions(viewed: ViewedRun, index: Index, turns_by_step: dict[int, int]) -> Iterator[Lead]:
    """The first step in which a large share of the completions have no text."""
    rows = index.query(
        f"select step, count(*), min(start) {_TRAINING_TURNS} and {IS_EMPTY} group by step order by step", viewed.name
    )
    collapsed = [(step, count, start) for step, count, start in rows if count >= EMPTY_SHARE * turns_by_step[step]]
    if not collapsed:
        return
    step, count, start = collapsed[0]
    if _record(viewed, step, start)["prompt_ids"]:  # A policy for control has no prompt, and never writes text.
        text = f"At step {step}, {count} of {turns_by_step[step]} completions were empty."
        if len(collapsed) > 1:
            text += f" So were at least {EMPTY_SHARE:.0%} in {len(collapsed) - 1} of the later steps."
        yield Lead("Empty completions", text, "search", _in_step(step) | {"empty": "true"})


def _repeated_completions(viewed: ViewedRun, index: Index, turns_by_step: dict[int, int]) -> Iterator[Lead]:
    """Texts that make up a large share of a step's completions, across several tasks."""
    repeats = []
    for step, total in turns_by_step.items():
        rows = index.query(f"select text, task, start {_TRAINING_TURNS} and step = ?", viewed.name, step)
        for completion, count in Counter(map(itemgetter(0), rows)).most_common(round(1 / REPEATED_SHARE)):
            if count < REPEATED_SHARE * total or not completion.strip():
                continue
            same = [row for row in rows if row[0] == completion]
            tasks = len({task for _, task, _ in same})
            if tasks >= REPEATED_TASKS:
                repeats.append((count / total, step, text_digest(completion), count, tasks, same[0][2]))

    repeats.sort(key=lambda repeat: (-repeat[0], repeat[1]))
    reported: set[str] = set()
    for _, step, digest, count, tasks, start in repeats:
        if digest not in reported and len(reported) < MAX_LEADS_PER_KIND:
            reported.add(digest)
            text = f"At step {step}, {count} of {turns_by_step[step]} completions, to {tasks} different tasks, were:"
            quote = beginning(read_reply(_record(viewed, step, start), viewed.decoder).text, 300)
            yield Lead("Repeated completions", text, "search", _in_step(step) | {"repeated": digest}, quote)


def _tied_groups(viewed: ViewedRun, groups: Sequence[_ScoredGroup]) -> Iterator[Lead]:
    """Steps in which most groups have equal returns, and so no advantage to learn from."""
    ties_by_step = {
        step: [group.is_tied for group in members] for step, members in groupby(groups, key=lambda group: group.step)
    }
    tied_steps = [step for step, ties in ties_by_step.items() if sum(ties) >= TIED_SHARE * len(ties)]
    if not tied_steps:
        return
    first = next(group for group in groups if group.is_tied and group.step == tied_steps[0])
    if _has_advantages(viewed, first):  # A critic, a teacher or the two sides of a game give a tied group signal.
        return
    text = (
        f"In {len(tied_steps)} of {len(ties_by_step)} steps, first at step {first.step}, at least "
        f"{TIED_SHARE:.0%} of the groups had equal rewards."
    )
    yield Lead("Groups without signal", text, "step", {"step": first.step})


def _has_advantages(viewed: ViewedRun, group: _ScoredGroup) -> bool:
    file = viewed.rollout_files(TRAINING)[group.step]
    records = whole_group(file, group.number, TaskFile(viewed.run.path)) or []
    return any(abs(value) > 1e-6 for record in records for value in token_values(record, "advantage"))


def _in_step(step: int) -> dict[str, Any]:
    """The search for a step's training rollouts."""
    return {"in": "training", "min_step": step, "max_step": step}


def _record(viewed: ViewedRun, step: int, start: int) -> Record:
    [record] = records_at(viewed.rollout_files(TRAINING)[step], [start], TaskFile(viewed.run.path))
    return record
