"""Places in a run that are worth a look. They prove nothing: the rollouts do."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, groupby
from statistics import median
from typing import Any

from rlplug.viewer.index import Index
from rlplug.viewer.library import TRAINING, Shown

EACH_KIND = 3
LENGTH_FACTOR, EARLIER_STEPS = 1.5, 5
REPEATED_SHARE, REPEATED_TASKS = 0.25, 3
TIED_SHARE = 0.75
_TRAINED = "from turns join files on file = id where run = ? and split = ''"


@dataclass(frozen=True)
class Lead:
    kind: str
    text: str
    page: str
    query: dict[str, Any]


def leads(shown: Shown, index: Index) -> list[Lead]:
    index.update(shown, [TRAINING])
    return [*_disagreements(shown, index), *_jumps(shown), *_repeats(shown, index), *_ties(shown)]


def _disagreements(shown: Shown, index: Index) -> Iterator[Lead]:
    """Groups in which one reward prefers the completions that another ranks lower."""
    both: Counter[tuple[str, str]] = Counter()
    opposed: dict[tuple[str, str], list[tuple[float, int, int]]] = defaultdict(list)
    rows = index.query(f"select step, grp, rewards {_TRAINED} order by step, start", shown.name)
    for (step, group), own in groupby(rows, key=lambda row: row[:2]):
        scores = [_totals(row[2]) for row in own]
        for pair in combinations(sorted({name for each in scores for name in each}), 2):
            points = [(each[pair[0]], each[pair[1]]) for each in scores if each.keys() >= set(pair)]
            if abs(covariance := _covariance(points)) > 1e-9:
                both[pair] += 1
                if covariance < 0:
                    opposed[pair].append((covariance, step, group))
    for pair in sorted(opposed, key=lambda pair: -len(opposed[pair]))[:EACH_KIND]:
        _, step, group = min(opposed[pair])
        text = (
            f"{pair[0]} and {pair[1]} pull apart in {len(opposed[pair]):,} of the {both[pair]:,} groups in which they "
            f"vary together, most of all at step {step}."
        )
        yield Lead("Rewards disagree", text, "group", {"step": step, "group": group})


@lru_cache(4096)
def _totals(rewards: bytes) -> dict[str, float]:
    named = ((name, value) for name, value in json.loads(rewards).items() if value is not None)
    return {name: sum(filter(None, value)) if isinstance(value, list) else value for name, value in named}


def _covariance(points: Sequence[tuple[float, float]]) -> float:
    mean = sum(y for _, y in points) / max(len(points), 1)
    return sum(x * (y - mean) for x, y in points)


def _jumps(shown: Shown) -> Iterator[Lead]:
    rows, found = shown.run.series("length/mean"), []
    for place, row in enumerate(rows[1:], 1):
        before, now = median(x["length/mean"] for x in rows[max(place - EARLIER_STEPS, 0) : place]), row["length/mean"]
        if (factor := max(now / before, before / now)) >= LENGTH_FACTOR:
            found.append((factor, int(row["step"]), before, now))
    told: list[int] = []
    for _, step, before, now in sorted(found, key=lambda jump: -jump[0]):
        if len(told) < EACH_KIND and all(abs(step - other) > EARLIER_STEPS for other in told):
            told.append(step)
            text = f"At step {step}, completions went from {before:.0f} tokens to {now:.0f}."
            yield Lead("A jump in length", text, "step", {"step": step})


def _repeats(shown: Shown, index: Index) -> Iterator[Lead]:
    sizes, told = dict(index.query(f"select step, count(*) {_TRAINED} group by step", shown.name)), set[str]()
    same = (
        f"select step, text, count(*), count(distinct task) as tasks {_TRAINED} group by step, text having tasks >= ?"
    )
    found = index.query(same, shown.name, REPEATED_TASKS)
    for step, text, count, tasks in sorted(found, key=lambda row: -row[2] / sizes[row[0]]):
        if text and text not in told and len(told) < EACH_KIND and count / sizes[step] >= REPEATED_SHARE:
            told.add(text)
            said = (
                f"At step {step}, {count} of {sizes[step]} completions, to {tasks} different tasks, were: {text:.200}"
            )
            yield Lead("Repeated completions", said, "search", {"text": text[:200], "min_step": step, "max_step": step})


def _ties(shown: Shown) -> Iterator[Lead]:
    rows = shown.run.series("groups/tied")
    if tied := [int(row["step"]) for row in rows if row["groups/tied"] >= TIED_SHARE]:
        text = (
            f"In {len(tied)} of {len(rows)} steps, first at step {tied[0]}, at least {TIED_SHARE:.0%} of the groups "
            "had equal rewards."
        )
        yield Lead("Groups without signal", text, "step", {"step": tied[0]})
