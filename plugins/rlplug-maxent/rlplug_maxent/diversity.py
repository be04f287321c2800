"""How many different right answers a policy finds."""

import json
from collections import Counter
from math import comb

from rlplug import Group, RlplugError, Turn
from rlplug_maxent.answers import canonical, extracted, gold_answers, last_line


def diversity(group: Group, pass_reward: float) -> dict[str, float]:
    """distinct@k: the expected number among k of the group's episodes. coverage@k: as a share of the valid ones."""
    episodes, passed = group.episodes(), group.passed(pass_reward)
    size, valid, golds, metrics = len(episodes), _valid_answers(group), gold_answers(group.task), {}
    only = golds.pop() if len(golds) == 1 and valid <= 1 else None
    counts = Counter(_answer(episode, only) for episode, right in zip(episodes, passed, strict=True) if right)
    for k in sorted({2**power for power in range(size.bit_length())} | {size}):
        metrics[f"distinct@{k}"] = float(sum(1 - comb(size - count, k) / comb(size, k) for count in counts.values()))
        if valid:
            metrics[f"coverage@{k}"] = metrics[f"distinct@{k}"] / valid
    return metrics


def answering_turn(episode: list[Turn]) -> Turn:
    return next((turn for turn in reversed(episode) if turn.graded), episode[-1])


def _answer(episode: list[Turn], only: str | None) -> str:
    """A right completion that marks no answer has given the `only` one, in whatever words."""
    text = answering_turn(episode).text
    return canonical(extracted(text) or only or last_line(text))


def _valid_answers(group: Group) -> int:
    given = group.task.data.get("valid_answers") or 0
    try:
        given = json.loads(given) if isinstance(given, str) else given  # As in a table's cell.
        return len(given) if isinstance(given, list) else int(given)
    except (TypeError, ValueError):
        raise RlplugError(
            f"Task {group.task.id} has {given!r:.40} as valid_answers. Give their number, or a list of them."
        ) from None
