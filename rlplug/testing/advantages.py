"""What must hold of an advantage estimator. It sees episodes that the run's generator sampled, with set rewards."""

import copy
from collections.abc import Sequence

import numpy as np

from rlplug.interfaces.component import components
from rlplug.interfaces.types import Floats, Group
from rlplug.testing.bench import Subject, expect
from rlplug.training.loop import per_token, score

Rewards = Sequence[float | None]


def finite(subject: Subject) -> None:
    _estimate(subject, [1000, 0, 1e-9], [0, 0], [None, None])


def direction(subject: Subject) -> None:
    (first,), (second,) = _estimate(subject, [1, 0]), _estimate(subject, [0, 1])
    expect(
        first[0] > second[0] and second[1] > first[1],
        f"The higher reward should get the higher advantage. The rewards [1, 0] give {_shown(first)}, "
        f"and [0, 1] give {_shown(second)}.",
    )


def baseline(subject: Subject) -> None:
    found = _estimate(subject, [1, 0], [11, 10])
    expect(
        all(worse <= 1e-6 < better for better, worse in found),
        "A completion is compared with the others to its own prompt, so in the groups [1, 0] and [11, 10] each first "
        f"advantage should be positive, and no second one. They are {_shown(found[0])} and {_shown(found[1])}.",
    )


def order(subject: Subject) -> None:
    rewards = [1, 0, 0.5], [0, 0.2], [3, 1, 1, 0]
    forwards, backwards = (np.concatenate(_estimate(subject, *rewards, reverse=reverse)) for reverse in (False, True))
    expect(
        np.allclose(forwards, backwards, rtol=1e-4, atol=1e-5),
        f"The order of groups should not matter. The groups {rewards} give {_shown(forwards)}, "
        f"and handed over in reverse, {_shown(backwards)}.",
    )


def missing_rewards(subject: Subject) -> None:
    (without,), (found,) = _estimate(subject, [1, 0.2]), _estimate(subject, [1, 0.2, None])
    # A tenth is room for weights that read all the completions, scored or not. A None taken for 0 moves them more.
    expect(
        found[2] == 0 and np.allclose(found[:2], without, rtol=0.1, atol=1e-5),
        f"An unscored turn should get 0, and stay out of the baseline. The rewards [1, 0.2] give {_shown(without)}, "
        f"but [1, 0.2, None] give {_shown(found)}.",
    )


def ties(subject: Subject) -> None:
    found = np.concatenate(_estimate(subject, [0.1] * 3, [0.7] * 6))
    expect(
        np.abs(found).max() < 1e-6,
        "Equal rewards say nothing, so the groups [0.1] * 3 and [0.7] * 6 should give zeros. "
        f"They give {_shown(found)}.",
    )


def groups_of_one(subject: Subject) -> None:
    """Whatever the group size, missing rewards can leave one scored episode."""
    _estimate(subject, [1, None])
    if all(part.needs().group_size == 1 for part in components(subject.configure().advantage).values()):
        _estimate(subject, [1])


def _estimate(subject: Subject, *rewards: Rewards, reverse: bool = False) -> list[Floats]:
    """The mean advantage of each episode's last turn, from a new estimator."""
    parts = subject.shared()
    runtime, estimator = parts.runtime, subject.configure().advantage
    parts.state.critics.clear()
    for part in components(estimator).values():
        subject.stack.callback(part.close)
        part.setup(runtime)
    if parts.state.critics:  # A new one says 0 to everything, which would hide what it is used for.
        lesson = _group(subject, 0, [1, 0, 1])
        score(lesson.turns, runtime)
        estimator.estimate([lesson], runtime)
    groups = [_group(subject, place, each) for place, each in enumerate(rewards)]
    turns = [turn for group in groups for turn in group.turns]
    score(turns, runtime)
    before = [turn.reward for turn in turns]
    try:
        with np.errstate(all="ignore"):  # The result tells.
            given = estimator.estimate(groups[::-1] if reverse else groups, runtime)
        advantages = {turn: per_token(given, turn, estimator, "advantage") for turn in turns}
    except Exception as error:
        error.add_note(f"The groups had the rewards {', '.join(map(str, rewards))}.")
        raise
    expect([turn.reward for turn in turns] == before, "It changed its turns' rewards, which a buffer may bring again.")
    return [np.array([advantages[episode[-1]].mean() for episode in group.episodes()]) for group in groups]


def _group(subject: Subject, place: int, rewards: Rewards) -> Group:
    parts = subject.shared()
    runtime, generator = parts.runtime, parts.runtime.config.generator
    parts.state.begin()  # So that the same episodes are sampled each time.
    task = runtime.tasks[place % len(runtime.tasks)]
    (sampled,) = generator.variant(6, generator.temperature).generate([task], runtime)
    episodes = sampled.episodes()[: len(rewards)]
    group = Group(sampled.task, [turn for turn in sampled.turns if any(turn in episode for episode in episodes)])
    scored = [reward for reward in rewards if reward is not None]
    group.greedy = Group(group.task, copy.deepcopy(episodes[0]))
    greedy = float(np.median(scored)) if scored else None
    for episode, reward in zip([*episodes, group.greedy.turns], [*rewards, greedy], strict=True):
        for turn in episode:
            turn.rewards, turn.token_rewards = {}, np.zeros(len(turn.ids))
        turn.reward = turn.rewards["reward"] = reward
        turn.token_rewards = np.append(np.zeros(len(turn.ids) - 1), reward or 0.0)
    return group


def _shown(values: Floats) -> str:
    return f"[{', '.join(f'{value:.3g}' for value in values)}]"


CHECKS = (finite, direction, baseline, order, missing_rewards, ties, groups_of_one)
