"""Calls the reward components, checks what they return, and totals it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Floats, Group, Turn
from rlplug.toolkit.messages import name_tasks

logger = logging.getLogger(__name__)


def reward_groups(groups: Sequence[Group], runtime: Runtime) -> None:
    """Each by the rewards of its task. A reward gets all its turns in one call."""
    alike: dict[tuple[int, ...], list[Group]] = {}
    for group in groups:
        alike.setdefault(tuple(map(id, runtime.rewards_of(group.task).values())), []).append(group)
    for part in alike.values():
        turns = [turn for group in part for turn in group.turns]
        reward_turns(turns, runtime.rewards_of(part[0].task), runtime, part)


def reward_turns(
    turns: Sequence[Turn], rewards: Mapping[str, Reward], runtime: Runtime, groups: Sequence[Group] | None = None
) -> None:
    """Fills in each turn's named rewards and total. Those that the generator gave have weight 1.

    `groups` are those that the turns make up. Without them, the turns of one task count as a group.
    """
    for turn in turns:
        turn.rewards = dict(turn.rewards)  # A generator may give several turns one dictionary.
    for name in dict.fromkeys(name for turn in turns for name in turn.rewards):
        having = [turn for turn in turns if name in turn.rewards]
        for turn, score in zip(having, _checked([x.rewards[name] for x in having], name, having, runtime), strict=True):
            turn.rewards[name] = score
    graded = [turn for turn in turns if turn.graded]
    for name, reward in rewards.items() if graded else ():
        for turn, score in zip(graded, _scores(reward, graded, runtime), strict=True):
            if name in turn.rewards:
                raise RlplugError(f"The generator already gives a reward named '{name}'. Label this one differently.")
            turn.rewards[name] = score
    for turn in turns:
        _total(turn, rewards)
    if any(turn.at_fault for turn in turns):
        for group in _by_task(turns) if groups is None else groups:
            _give_lowest(group, rewards, runtime.evaluating)
    unrewarded = all(turn.reward is None and not turn.reward_failed for turn in turns)
    if unrewarded and any(turn.sampled for turn in turns) and (rewards or runtime.config.advantage.uses_rewards):
        logger.warning("No reward applies to %s. Check the config's rewards and the tasks' answers.", name_tasks(turns))


def _scores(reward: Reward, turns: Sequence[Turn], runtime: Runtime) -> list[float | Floats | None]:
    with blame(reward):
        given = reward.score_batch(turns, runtime)
    if not hasattr(given, "__len__") or isinstance(given, Mapping) or len(given) != len(turns):
        got = f"{len(given)} scores" if isinstance(given, list) else f"{given!r:.80}"
        raise RlplugError(
            f"The reward '{reward.label}' returned {got} for {len(turns)} completions ({name_tasks(turns)}). "
            "Return a list with one score for each."
        )
    scores = _checked(given, reward.label, turns, runtime)
    verdicts = [_scores(verifier, turns, runtime) for verifier in reward.verifiers.values()]
    for place, values in enumerate(zip(*verdicts, strict=True)):
        failed = any(value is not None and np.sum(value) < 1 - 1e-6 for value in values)
        runtime.log(f"reward/{reward.label}/gated", failed)
        if failed and scores[place] is not None:
            scores[place] = reward.verifier_penalty
    return scores


def _checked(given: Sequence[Any], name: str, turns: Sequence[Turn], runtime: Runtime) -> list[float | Floats | None]:
    """With None in place of NaN, which marks its turn's reward as failed."""
    scores = [_as_numbers(score, name, turn) for turn, score in zip(turns, given, strict=True)]
    failed = []
    for place, (turn, score) in enumerate(zip(turns, scores, strict=True)):
        if score is not None and np.isnan(score).any():
            scores[place], turn.reward_failed = None, True
            failed.append(turn)
    if failed:
        logger.warning("The reward '%s' gave NaN on %s, which counts as no score.", name, name_tasks(failed))
        runtime.count(f"reward/{name}/nan", len(failed))
    return scores


def _as_numbers(score: Any, name: str, turn: Turn) -> float | Floats | None:
    if score is None:
        return None
    try:
        values = np.asarray(score.tolist() if hasattr(score, "tolist") else score)
    except ValueError:  # It is ragged.
        values = np.asarray(None)
    if values.dtype.kind not in "biuf" or values.shape not in ((), (len(turn.ids),)) or np.isinf(values).any():
        raise RlplugError(
            f"The reward '{name}' gave {score!r:.80} on task {turn.task.id}. "
            "Return a finite number, or None where it does not apply."
        )
    return values.astype(np.float64) if values.ndim else float(values)


def _total(turn: Turn, rewards: Mapping[str, Reward]) -> None:
    parts = [
        value * _weight(name, rewards)
        for name, value in turn.rewards.items()
        if value is not None and not turn.reward_failed  # The others alone would count the failed one as 0.
    ]
    turn.token_rewards = np.zeros(len(turn.ids))
    for part in parts:
        turn.token_rewards[slice(None) if np.ndim(part) else -1] += part
    turn.reward = float(turn.token_rewards.sum()) if parts else None


def _give_lowest(group: Group, rewards: Mapping[str, Reward], evaluating: bool) -> None:
    """An episode whose completion kept a reward from scoring gets the lowest return among the group's others.

    It stays unscored if there is none. It also does in evaluation, where another's return would flatter it.
    """
    at_fault = [turn for turn in group.turns if turn.at_fault and not turn.reward_failed]
    for turn in at_fault:
        turn.reward_failed, turn.reward, turn.token_rewards = True, None, np.zeros(len(turn.ids))
        turn.correct, turn.correct_by_answer = False, False
    scored = group.returns()
    if evaluating or np.isnan(scored).all():
        return
    for turn in at_fault:
        # For estimators that compare each named reward apart.
        for name in [name for name, value in turn.rewards.items() if value is None]:
            others = (other.rewards.get(name) for other in group.turns if not other.at_fault)
            values = [float(np.sum(value)) for value in others if value is not None]
            turn.rewards[name] = (min if _weight(name, rewards) >= 0 else max)(values, default=None)
    for turn in at_fault:
        turn.reward_failed, turn.reward = False, 0.0
    for turn in at_fault:
        # The episode's other turns may have rewards of their own, so this one makes up the difference.
        through = group.returns()[[turn in episode for episode in group.episodes()]]
        if not np.isnan(through).all():
            turn.reward = float(np.nanmin(scored) - np.nanmax(through))
            turn.token_rewards = np.append(np.zeros(len(turn.ids) - 1), turn.reward)


def _by_task(turns: Sequence[Turn]) -> list[Group]:
    groups: dict[str, Group] = {}
    for turn in turns:
        task = turn.path()[0].task
        groups.setdefault(task.id, Group(task, [])).turns.append(turn)
    return list(groups.values())


def _weight(name: str, rewards: Mapping[str, Reward]) -> float:
    return rewards[name].weight if name in rewards else 1.0
