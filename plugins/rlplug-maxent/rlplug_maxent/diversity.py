"""The evaluation metrics distinct@k and coverage@k: how many different right answers a policy finds."""

import json
from collections import Counter
from math import comb

from rlplug import Group, RlplugError
from rlplug_maxent.answers import answering_turn, canonical, gold_answers, last_line, marked_answer


def diversity(group: Group, pass_reward: float | None) -> dict[str, float]:
    """distinct@k is the expected number of different right answers among k of the group's episodes.

    As for pass@k, an answer that c of n episodes give is among k of them with probability 1 - C(n - c, k) / C(n, k).
    coverage@k is distinct@k over the number of valid answers, if the task states that.
    """
    episodes = group.episodes()
    valid = _count_valid_answers(group)
    gold = gold_answers(group.task)
    only_answer = gold.pop() if len(gold) == 1 and valid <= 1 else None

    counts: Counter[str] = Counter()
    for episode, is_right in zip(episodes, group.passed(pass_reward), strict=True):
        if is_right:
            text = answering_turn(episode).text
            # A right completion that marks no answer has given the only one, in whatever words.
            counts[canonical(marked_answer(text) or only_answer or last_line(text))] += 1

    n = len(episodes)
    powers_of_two = {2**power for power in range(n.bit_length())}
    metrics = {}
    for k in sorted(powers_of_two | {n}):
        distinct = float(sum(1 - comb(n - count, k) / comb(n, k) for count in counts.values()))
        metrics[f"distinct@{k}"] = distinct
        if valid:
            metrics[f"coverage@{k}"] = distinct / valid
    return metrics


def _count_valid_answers(group: Group) -> int:
    """From the task's column `valid_answers`, or 0 without one."""
    given = group.task.data.get("valid_answers") or 0
    try:
        if isinstance(given, str):  # A CSV cell holds it as JSON.
            given = json.loads(given)
        return len(given) if isinstance(given, list) else int(given)
    except (TypeError, ValueError):
        raise RlplugError(
            f"Task {group.task.id} has {given!r:.40} as valid_answers. Give their number, or a list of them."
        ) from None
