"""Rewards, advantages and evaluation metrics. "Bug N" is the list in the plugin's README."""

import math

import numpy as np
import pytest
import torch
from helpers import final_weights, rollouts, turns_of
from memory_helpers import conversations, row
from rlplug_memory.measures import with_shuffled_memory
from rlplug_memory.reward import Similarity, bleu
from rlplug_memory.vocabulary import ANSWER
from safetensors.numpy import load_file

G, R, S, ONE_HOT = [1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 7, 8], np.eye(9)


@pytest.mark.parametrize(
    ("options", "mode", "expected"),
    [
        ({}, "standard", 0.6462),
        ({}, "long_range", 0.6462),
        ({}, "negative", 0.6726),
        ({"bleu_weight": 1}, "negative", 0.6687),
        ({"bleu_weight": 0, "reference_weight": 1}, "standard", 0.8),
        ({"bleu_weight": 0, "reference_weight": 0}, "standard", 0.4472),
        ({"negative_bleu_weight": 0, "negative_reference_weight": 0}, "negative", 1 - 0.4472),
        ({"negative_bleu_weight": 0, "negative_reference_weight": 0}, "standard", 0.6462),
    ],
)
def test_the_worked_example(options, mode, expected):
    assert Similarity(**options).compare(G, R, S, mode, ONE_HOT) == pytest.approx(expected, abs=5e-5)


def test_bleu_clips_counts_and_charges_for_brevity():
    assert bleu([1, 2, 3, 4], [[1, 2, 3, 4, 5, 6]]) == pytest.approx(math.exp(-0.5))
    assert bleu([1, 2, 3, 4] * 2, [[1, 2, 3, 4]]) == pytest.approx((4 / 8 * 3 / 7 * 2 / 6 * 1 / 5) ** 0.25)
    assert bleu([1, 2, 3], [[1, 2, 3]]) == bleu([1, 2, 3, 5], [[1, 2, 3, 4]]) == 0
    assert Similarity(bleu_weight=1, saved_is_reference=True).compare(S, R, S, "standard", ONE_HOT) == 1


def test_bleu_matches_tokens_by_value():
    """Bug 11."""
    assert bleu(torch.tensor(G), [torch.tensor(R)]) == pytest.approx(0.6687, abs=5e-5)


def test_rewards_use_each_turns_own_tokens_and_the_embedding_that_the_warm_start_left(run, tmp_path):
    """Bugs 3 and 13: no padding enters a reward, and its embedding stands still while the policy's moves."""
    rows = conversations(tmp_path / "rows.jsonl", [row(number) for number in range(1, 8)])
    warm_start = "generator.warm_start.steps=3", "generator.warm_start.batch_size=4"
    result = run(*rows, *warm_start, "trainer.steps=3", "trainer.lr=0.05", "trainer.weight_decay=1")
    frozen, final = (
        load_file(result.run_dir / "warm_start/model.safetensors")["embedding.weight"],
        final_weights(result),
    )
    assert (final["reward_embedding"] == frozen).all()
    assert np.abs(final["embedding.weight"] - frozen).max() > 0.1
    for turn in rollouts(result, 3):
        info = turn["info"]
        expected = Similarity().compare([ANSWER, *turn["ids"]], info["reference"], info["saved"], info["mode"], frozen)
        assert turn["reward"] == pytest.approx(expected)


def test_advantages_are_standardised_within_a_depth_and_a_lone_turn_gets_0(load, tmp_path):
    """Bug 12: one row has no deviation."""
    rows = [row(1, 1), row(2, 2), row(3, 2), row(4, 3)]
    runtime = load(*conversations(tmp_path / "rows.jsonl", rows), "task.eval_fraction=0", "task.shuffle=false")
    advantage, groups = runtime.config.advantage, runtime.rollout(runtime.tasks)
    torch.nn.init.normal_(advantage._critic.network.module.head.weight)
    values = {turn: value[0] for turn, value in advantage._critic.predict(turns_of(groups)).items()}
    groups[0].turns[0].reward = None
    estimated = advantage.estimate(groups, runtime)
    for depth in (0, 1):
        turns = [group.turns[depth] for group in groups[1:]]
        surprise = np.array([turn.reward - values[turn] for turn in turns])
        expected = (surprise - surprise.mean()) / surprise.std(ddof=1)
        np.testing.assert_allclose([estimated[turn] for turn in turns], expected, atol=1e-4)
    assert estimated[groups[0].turns[0]] == estimated[groups[3].turns[2]] == 0


def test_the_critic_fits_each_turns_immediate_reward(load):
    runtime = load("advantage.critic.lr=0.01", "model.layers=1")
    advantage, groups = runtime.config.advantage, runtime.rollout(runtime.tasks[:3])
    turns = turns_of(groups)
    for number, turn in enumerate(turns):
        turn.reward, turn.ids = number / 5, turn.ids[: number + 1]
    advantage.estimate(groups, runtime)
    assert runtime._state.metrics.take()["critic/loss"] == pytest.approx(np.mean([t.reward**2 for t in turns]))
    for _ in range(80):
        advantage.estimate(groups, runtime)
    values = advantage._critic.predict(turns)
    np.testing.assert_allclose([values[turn][0] for turn in turns], [turn.reward for turn in turns], atol=0.08)


def test_shuffling_gives_every_episode_the_memory_of_another_task(load):
    runtime = load("generator.group_size=2", "task.strategies=[single_step]")
    tasks = [group.turns for group in runtime.rollout(runtime.tasks[:4])]
    owner = {id(turn.context): turn.task.id for turns in tasks for turn in turns}
    shuffled = with_shuffled_memory(tasks, runtime)
    assert sorted(id(turn.context) for turn in shuffled) == sorted(owner)
    assert all(owner[id(turn.context)] != turn.task.id for turn in shuffled)
    asked = {turns[0].task.id: (turns[0].prompt_ids, turns[0].info["reference"]) for turns in tasks}
    assert all((turn.prompt_ids, turn.info["reference"]) == asked[turn.task.id] for turn in shuffled)
