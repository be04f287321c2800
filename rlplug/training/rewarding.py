"""Runs the rewards on a rollout's turns, and gives each turn its total. `LiveRuntime.rollout` calls `reward_groups`.

A reward reports in several ways: by a score, None or NaN, and by setting `turn.reward_failed` or `turn.at_fault`.
These are read into one `RewardOutcome` right after the reward has run. Outcomes are combined by pure functions, and the
turn's total is written from the result. A failure that a completion can cause never pays better than a wrong answer,
and any other failure gives no score.

A turn is one completion, a group is the tree of turns for one task, and an episode is a path from a root to a leaf of
it (see `interfaces/types.py`). A *verifier* is a second reward that gates another: see `Reward.verifiers`.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Floats, Group, Turn, turns_of
from rlplug.toolkit.messages import name_tasks
from rlplug.training.statistics import has_failed, reward_names

logger = logging.getLogger(__name__)
Score: TypeAlias = float | Floats | None
"""A number for the turn, a number for each of its tokens, or None."""


class RewardStatus(IntEnum):
    """Whether a reward could do its work on a turn. When outcomes are combined, the highest status holds."""

    OK = 0
    """It gave a score, or it does not apply."""
    AT_FAULT = 1
    """The completion kept it from scoring, as with an endless loop or NaN. The episode ranks last in its group."""
    FAILED = 2
    """It failed for another reason, such as an outage. The episode is unscored."""


@dataclass(frozen=True)
class RewardOutcome:
    """What became of one reward on one turn, or of all the turn's rewards together."""

    score: Score
    status: RewardStatus

    def gated_by(self, verifiers: Sequence[RewardOutcome], penalty: float) -> RewardOutcome:
        """Replaces the score by `penalty` if a verifier rejects the turn. A verifier's failure is the reward's too."""
        status = max([self.status, *(verifier.status for verifier in verifiers)])
        applies = self.score is not None or self.status is RewardStatus.AT_FAULT
        if applies and any(verifier.rejects for verifier in verifiers):
            return RewardOutcome(penalty, status)
        return RewardOutcome(self.score, status)

    @property
    def rejects(self) -> bool:
        """For a verifier's outcome: whether it scored the turn below 1, or the completion kept it from scoring."""
        if self.score is None:
            return self.status is RewardStatus.AT_FAULT
        return bool(np.sum(self.score) < 1 - 1e-6)


def total_outcome(
    scores: Mapping[str, Score], rewards: Mapping[str, Reward], status: RewardStatus, tokens: int
) -> RewardOutcome:
    """The weighted sum of a turn's scores, with the shape [tokens]. A score for the whole turn falls on the last token.

    Unless `status` is OK, the total is None: a sum of only the other rewards would treat the missing score as 0.
    """
    given = {name: score for name, score in scores.items() if score is not None}
    if status is not RewardStatus.OK or not given:
        return RewardOutcome(None, status)
    total = np.zeros(tokens)
    for name, score in given.items():
        if np.ndim(score) == 0:
            total[-1] += score * _weight(name, rewards)
        else:
            total += score * _weight(name, rewards)
    return RewardOutcome(total, status)


def reward_groups(groups: Sequence[Group], runtime: Runtime) -> None:
    """Scores each group with the rewards of its task. Groups that share their rewards are scored in one batch."""
    batches: dict[tuple[int, ...], list[Group]] = defaultdict(list)
    for group in groups:
        rewards = runtime.rewards_of(group.task)
        identities = tuple(id(reward) for reward in rewards.values())
        batches[identities].append(group)
    for batch in batches.values():
        turns = turns_of(batch)
        rewards = runtime.rewards_of(batch[0].task)
        reward_turns(turns, rewards, runtime, batch)
        if runtime.evaluating and all(has_failed(group) for group in batch):
            raise RlplugError(
                f"Nothing was scored in evaluation: the rewards ({', '.join(rewards) or 'none'}) or the episodes "
                f"failed on {name_tasks(turns)}. Check them, and any service that they call."
            )


def reward_turns(
    turns: Sequence[Turn], rewards: Mapping[str, Reward], runtime: Runtime, groups: Sequence[Group] | None = None
) -> None:
    """Sets each turn's `rewards`, `reward` and `token_rewards`.

    `groups` are the groups that the turns belong to. By default, the turns of one task count as a group.
    """
    statuses = dict.fromkeys(turns, RewardStatus.OK)

    def record(name: str, scored: Sequence[Turn], outcomes: Sequence[RewardOutcome]) -> None:
        for turn, outcome in zip(scored, outcomes, strict=True):
            turn.rewards[name] = outcome.score
            statuses[turn] = max(statuses[turn], outcome.status)

    # The generator may have given scores already, such as an environment's.
    scored_by_generator = defaultdict(list)
    for turn in turns:
        turn.rewards = dict(turn.rewards)  # It may have given several turns the same dictionary.
        for name in turn.rewards:
            scored_by_generator[name].append(turn)
    for name, scored in scored_by_generator.items():
        record(name, scored, _read_outcomes([turn.rewards[name] for turn in scored], name, scored, runtime))

    # The generator marks the turns that the rewards score, such as only the last of a dialogue.
    graded = [turn for turn in turns if turn.graded]
    if graded:
        for name, reward in rewards.items():
            outcomes = _run_reward(reward, graded, runtime)
            if any(name in turn.rewards for turn in graded):
                raise RlplugError(f"The generator already gives a reward named '{name}'. Label this one differently.")
            record(name, graded, outcomes)

    for turn in turns:
        status = max(statuses[turn], _reported_status(turn))  # A generator may report on a turn that is not graded.
        _write_total(turn, total_outcome(turn.rewards, rewards, status, len(turn.ids)))
    if any(turn.at_fault for turn in turns):
        if groups is None:
            groups = _group_by_task(turns)
        whole_batch = _Peers.of(groups)
        for group in groups:
            # Evaluation takes a mean over all tasks, and a lone episode can only be compared with other tasks'.
            compares_tasks = runtime.evaluating or len(group.episodes()) == 1
            peers = whole_batch if compares_tasks else _Peers.of([group])
            if peers.lowest_return > 0:
                # They may all be right. What a wrong answer gets, such as -1, then shows only in other groups.
                peers = whole_batch
            _rank_faults_last(group, peers, rewards)
    _warn_if_no_reward_applies(turns, rewards, runtime)


def _run_reward(reward: Reward, turns: Sequence[Turn], runtime: Runtime) -> list[RewardOutcome]:
    """Calls a reward, and then its verifiers."""
    with blame(reward):
        returned = reward.score_batch(turns, runtime)
    is_sequence = hasattr(returned, "__len__") and not isinstance(returned, Mapping)
    if not is_sequence or len(returned) != len(turns):
        description = f"{len(returned)} scores" if isinstance(returned, list) else f"{returned!r:.80}"
        raise RlplugError(
            f"The reward '{reward.label}' returned {description} for {len(turns)} completions ({name_tasks(turns)}). "
            "Return a list with one score for each."
        )
    outcomes = _read_outcomes(returned, reward.label, turns, runtime)
    if not reward.verifiers:
        return outcomes

    by_verifier = [_run_reward(verifier, turns, runtime) for verifier in reward.verifiers.values()]
    gated = []
    for index, outcome in enumerate(outcomes):
        verdicts = [verifier_outcomes[index] for verifier_outcomes in by_verifier]
        runtime.log(f"reward/{reward.label}/gated", any(verdict.rejects for verdict in verdicts))
        gated.append(outcome.gated_by(verdicts, reward.verifier_penalty))
    return gated


def _read_outcomes(returned: Sequence[Any], name: str, turns: Sequence[Turn], runtime: Runtime) -> list[RewardOutcome]:
    """Reads what the reward called `name` has returned for each turn, and the flags that it has set on it."""
    outcomes = []
    turns_with_nan = []
    for turn, value in zip(turns, returned, strict=True):
        score = _checked_score(value, name, turn)
        if score is not None and np.isnan(score).any():
            outcomes.append(RewardOutcome(None, max(RewardStatus.AT_FAULT, _reported_status(turn))))
            turns_with_nan.append(turn)
        else:
            outcomes.append(RewardOutcome(score, _reported_status(turn)))
    if turns_with_nan:
        logger.warning("The reward '%s' gave NaN on %s.", name, name_tasks(turns_with_nan))
        runtime.count(f"reward/{name}/nan", len(turns_with_nan))
    return outcomes


def _reported_status(turn: Turn) -> RewardStatus:
    if turn.reward_failed:
        return RewardStatus.FAILED
    if turn.at_fault:
        return RewardStatus.AT_FAULT
    return RewardStatus.OK


def _checked_score(value: Any, name: str, turn: Turn) -> Score:
    """Converts a number, a list or any framework's array to a `Score`. NaN is allowed, and infinity is not."""
    if value is None:
        return None
    message = "The reward '{}' gave {!r:.80} on task {}. Return a finite number, or None where it does not apply."
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError as error:  # Nested lists of unequal lengths.
        raise RlplugError(message.format(name, value, turn.task.id)) from error
    is_numeric = array.dtype.kind in "biuf"  # Booleans, signed and unsigned integers, and floats.
    has_valid_shape = array.ndim == 0 or array.shape == (len(turn.ids),)
    if not is_numeric or not has_valid_shape or np.isinf(array).any():
        raise RlplugError(message.format(name, value, turn.task.id))
    if array.ndim == 0:
        return float(array)
    return array.astype(np.float64)


def _write_total(turn: Turn, total: RewardOutcome) -> None:
    """Copies the outcome into the turn's fields. A turn at fault also counts as wrong in pass@k."""
    if total.score is None:
        turn.token_rewards = np.zeros(len(turn.ids))
        turn.reward = None
    else:
        turn.token_rewards = np.asarray(total.score)
        turn.reward = float(turn.token_rewards.sum())
    turn.reward_failed = total.status is RewardStatus.FAILED
    if total.status is RewardStatus.AT_FAULT:
        turn.at_fault = True
        turn.correct = False
        turn.correct_by_answer = False


@dataclass(frozen=True)
class _Peers:
    """The scored episodes with which one at fault is compared."""

    turns: list[Turn]
    lowest_return: float
    """NaN if there is none."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> _Peers:
        turns = []
        returns = []
        for group in groups:
            for episode, episode_return in zip(group.episodes(), group.returns(), strict=True):
                if not np.isnan(episode_return) and not any(turn.at_fault for turn in episode):
                    turns.extend(episode)
                    returns.append(float(episode_return))
        return cls(turns, min(returns, default=np.nan))

    def worst_score(self, name: str, weight: float) -> float | None:
        """The worst of 0 and their scores under one reward, which is the highest if its `weight` is negative."""
        given = [turn.rewards.get(name) for turn in self.turns]
        scores = [float(np.sum(score)) for score in given if score is not None]
        if not scores:
            return None
        return min(0.0, *scores) if weight >= 0 else max(0.0, *scores)


def _rank_faults_last(group: Group, peers: _Peers, rewards: Mapping[str, Reward]) -> None:
    """Scores the turns at fault, so that their episodes get no more than 0, a peer, or a wrong answer in their place.

    Without any peer the episodes are left unscored, since the task or an outage may be the cause.
    """
    at_fault = [turn for turn in group.turns if _reported_status(turn) is RewardStatus.AT_FAULT]
    if not peers.turns:
        for turn in at_fault:
            turn.reward_failed = True
        return

    for turn in at_fault:
        # Each missing score is filled in, since estimators such as GDPO compare each reward separately.
        for name in reward_names(peers.turns):
            if turn.rewards.get(name) is None:
                turn.rewards[name] = peers.worst_score(name, _weight(name, rewards))
        turn.reward = 0.0  # A placeholder, so that `group.returns()` is the sum of the other turns below.
    for turn in at_fault:
        # Its own total holds if that is lower, so that it escapes no penalty. A turn before a branch is in several
        # episodes. The best of them decides, so that none ends up above a peer.
        own_total = total_outcome(turn.rewards, rewards, RewardStatus.OK, len(turn.ids)).score
        contains_turn = [turn in episode for episode in group.episodes()]
        limits = min(peers.lowest_return, 0.0) - group.returns()[contains_turn]
        turn.reward = float(np.nanmin([np.sum(0.0 if own_total is None else own_total), *limits]))
        turn.token_rewards = np.zeros(len(turn.ids))
        turn.token_rewards[-1] = turn.reward


def _group_by_task(turns: Sequence[Turn]) -> list[Group]:
    groups: dict[str, Group] = {}
    for turn in turns:
        task = turn.path()[0].task
        groups.setdefault(task.id, Group(task, [])).turns.append(turn)
    return list(groups.values())


def _weight(name: str, rewards: Mapping[str, Reward]) -> float:
    """A score that the generator gave has the weight 1."""
    return rewards[name].weight if name in rewards else 1.0


def _warn_if_no_reward_applies(turns: Sequence[Turn], rewards: Mapping[str, Reward], runtime: Runtime) -> None:
    if any(turn.reward is not None or turn.reward_failed for turn in turns):
        return
    # Completions from a data set, as in SFT, are not sampled and need no reward.
    if any(turn.sampled for turn in turns) and (rewards or runtime.config.advantage.uses_rewards):
        logger.warning("No reward applies to %s. Check the config's rewards and the tasks' answers.", name_tasks(turns))
