"""How rewards combine, what a failure gets, and the rewards on a completion's text."""

import numpy as np
import pytest
from helpers import make_turn, rollouts
from rewarded import reply, reward_runtime

import rlplug
from rlplug import Group, RlplugError, Task
from rlplug.training.rewarding import reward_turns


def scripted(*values, weight=1.0):
    reward = rlplug.Reward(weight=weight)
    reward.score_batch = lambda turns, runtime: [values[index % len(values)] for index in range(len(turns))]
    return reward


def test_a_missing_reward_stays_out_of_the_baseline(train):
    """Other trainers have turned a completion that could not be scored into a reward of 0."""
    result = train("generator.group_size=3", "advantage.scale=none", reward=scripted(1, None, 0))
    assert [(turn["reward"], turn["advantage"]) for turn in rollouts(result)[:3]] == [(1, 0.5), (None, 0), (0, -0.5)]
    assert result.series("reward/mean") == [0.5, 0.5]


def test_rewards_are_weighted_summed_and_logged_by_name(train):
    result = train(
        "trainer.steps=1",
        "generator.group_size=2",
        reward={"a": scripted(1, 3, weight=2), "b": scripted(None, 10, weight=-1)},
    )
    assert [(t["reward"], t["rewards"]) for t in rollouts(result)[:2]] == [
        (2, {"a": 1, "b": None}),
        (-4, {"a": 3, "b": 10}),
    ]
    assert (result.metrics[0]["reward/a/mean"], result.metrics[0]["reward/b/mean"]) == (2, 10)


def test_a_nan_reward_is_named_and_ranks_with_the_wrong(train, caplog):
    """In other trainers, one NaN has poisoned a whole batch while training went on."""
    result = train(reward={"shaky": scripted(1, np.nan, 0, 0)})
    assert caplog.text.count("The reward 'shaky' gave NaN on tasks row-") == 2  # Once a step.
    assert result.series("reward/shaky/nan") == [4, 4]
    assert rollouts(result)[1]["advantage"] == rollouts(result)[2]["advantage"] < 0
    assert all(0 < norm < np.inf for norm in result.series("grad_norm"))


def test_a_failed_reward_leaves_the_whole_episode_unscored():
    first = make_turn(reward=1.0)
    group = rlplug.Group(first.task, [first, make_turn(parent=first, reward_failed=True)])
    assert np.isnan(group.returns()).all() and set(group.credit([5]).values()) == {0}


@pytest.mark.parametrize("value", [(1.0, [1, 2]), np.inf, -np.inf, "1.0", [1.0] * 9, {"score": 1}])
def test_a_reward_that_is_no_finite_number_is_named_with_its_task(value):
    turns = [make_turn(task=Task(name, "")) for name in ("row-1", "row-2")]
    with pytest.raises(RlplugError, match=r"The reward 'odd' gave .* on task row-2\."):
        rewarded(turns, odd=scripted(0, value))


def test_clipping_and_zeroing_change_training_totals_only(train):
    result = train("shaping.clip=2", "shaping.zero_truncated=true", "trainer.eval_every=2", reward=scripted(-5))
    assert {(turn["stop"], turn["reward"]) for turn in rollouts(result)} == {("end", -2), ("length", 0)}
    assert result.series("eval/reward") == [-5, -5]


@pytest.mark.parametrize(
    ("name", "options", "text", "expected"),
    [
        ("format", {}, " <think>a\nb</think>\n<answer>4</answer>\n", 1),
        ("format", {}, "<think>a</think><answer>4</answer> more", 0),
        ("format", {}, "<think>a<answer>4</think></answer>", 0),
        ("format", {}, "<think>a</think><answer>3</answer><answer>4</answer>", 0),
        ("format", {"opened": True}, "a</think><answer>4</answer>", 1),
        ("length", {}, "word " * 40, 1),
        ("length", {}, "word " * 80, 0.5),
        ("length", {}, "word " * 200, 0),
        ("length", {}, " ", 0),
        ("words", {}, "word " * 9, 0),
        ("words", {"min": 1, "max": None}, "word", 1),
        ("keyword", {"keywords": ["Prompt", "a", "b", "c", "d"]}, "PROMPT A", 2 / 5 + 1 / 4),
        ("keyword", {"keywords": ["x", "y"]}, "x", 1),
        ("keyword", {"keywords": ["x", "y"], "bonus": 0}, "x", 0.5),
        ("keyword", {"keywords": ["x"]}, "", 0),
    ],
)
def test_rewards_on_the_text(name, options, text, expected):
    assert rlplug.component("reward", name, **options).score(reply(text, None)) == pytest.approx(expected)


def test_a_failing_verifier_puts_the_penalty_in_the_rewards_place(train):
    options = ["reward=length", "reward.length.target=1", "reward.length.weight=2", "reward.length.verifier_penalty=-3"]
    options += ["reward.length.verifiers=[keyword,words]", "reward.length.verifiers.words.min=0"]
    result = train(
        *options, "reward.length.verifiers.keyword.keywords=[a]", "generator.group_size=16", "trainer.steps=1"
    )
    failed = ["a" not in turn["text"] for turn in rollouts(result, 1)]
    assert [turn["reward"] == -6 for turn in rollouts(result, 1)] == failed and not all(failed)
    assert result.metrics[0]["reward/length/gated"] == pytest.approx(np.mean(failed))


@pytest.mark.parametrize(("length", "penalty"), [(384, 0), (480, 0.75), (512, 1)])
def test_the_overlong_penalty(length, penalty):
    turn = make_turn([5] * length, reward=1.0, token_rewards=np.eye(length)[-1], sampling=rlplug.Sampling(512))
    rlplug.configure("shaping.overlong_share=0.25").shaping.apply(turn)
    assert (turn.reward, turn.token_rewards.sum(), turn.rewards) == (1 - penalty, 1 - penalty, {"overlong": -penalty})


def test_bounds_that_no_word_count_meets_are_refused():
    with pytest.raises(RlplugError, match=r"words\.min must be at most reward\.words\.max, which is 3"):
        rlplug.configure("reward=words", "reward.words.min=9", "reward.words.max=3")


class Brittle(rlplug.Reward):
    """The number that the completion says. One that says "hang" keeps it from scoring, and "down" is an outage."""

    def score(self, turn):
        turn.at_fault, turn.reward_failed = turn.text == "hang", turn.text == "down"
        return None if turn.text in ("hang", "down") else float(turn.text)


def rewarded(turns, groups=None, evaluating=False, **rewards):
    with reward_runtime(reward=rewards or {"brittle": Brittle()}, evaluating=evaluating) as runtime:
        reward_turns(turns, runtime.config.reward, runtime, groups)
    return [turn.reward for turn in turns]


def test_a_completion_that_breaks_a_reward_gets_0_or_its_groups_lowest_and_an_outage_stays_unscored():
    groups = {"a": ["3", "hang", "-2", "down"], "b": ["hang", "5", "7"], "c": ["hang", "down"]}
    turns = [make_turn([5, 6], text=text, task=Task(name, "")) for name, texts in groups.items() for text in texts]
    assert rewarded(turns) == [3, -2, -2, None, -2, 5, 7, None, None]
    assert turns[1].token_rewards.tolist() == [0, -2] and turns[1].rewards == {"brittle": -2}
    for threshold in (None, -9):
        assert Group(turns[4].task, turns[4:7]).passed(threshold) == [False, True, True]


@pytest.mark.parametrize(("peers", "expected"), [(["1", "1"], -1), (["1", "0"], 0), (["1", "-0.5"], -0.5)])
def test_where_all_its_peers_may_be_right_it_gets_what_a_wrong_answer_got_in_another_group(peers, expected):
    groups = {"a": ["hang", *peers], "b": ["1", "-1"]}
    turns = [make_turn(text=text, task=Task(name, "")) for name, texts in groups.items() for text in texts]
    assert rewarded(turns)[0] == expected and turns[0].rewards == {"brittle": expected}


def test_two_groups_of_one_task_each_have_their_own_lowest():
    turns = [make_turn(text=text) for text in ("-1", "hang", "-4", "hang")]
    assert rewarded(turns, [Group(turns[0].task, turns[:2]), Group(turns[0].task, turns[2:])]) == [-1, -1, -4, -4]


def test_its_other_rewards_do_not_lift_it_above_the_lowest_and_a_penalty_counts_at_its_worst():
    turns = [make_turn(text=text) for text in ("1", "3", "hang")]
    assert rewarded(turns, cost=Brittle(weight=-1), style=scripted(0, 0, 10)) == [-1, -3, -3]
    assert turns[2].rewards == {"cost": 3, "style": 10}


def test_in_a_dialogue_the_whole_episode_gets_the_lowest_return():
    first, other = make_turn(text="10"), make_turn(text="-4")
    turns = [first, make_turn(text="hang", parent=first), other, make_turn(text="1", parent=other)]
    rewarded(turns)
    assert Group(first.task, turns).returns().tolist() == [-3, -3]


@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize("failure", ["hang", "nan"])
def test_it_borrows_no_reward_from_right_completions(failure, evaluating):
    turns = [make_turn(text=text) for text in ("1", "1", failure)]
    assert rewarded(turns, evaluating=evaluating) == [1, 1, 0] and turns[2].rewards == {"brittle": 0}


def test_it_escapes_no_penalty_that_a_wrong_answer_would_pay():
    turns = [make_turn(text=text) for text in ("1", "hang")]
    assert rewarded(turns, brittle=Brittle(), cost=scripted(0, 2, weight=-1)) == [1, -2]


def test_a_lone_episode_is_compared_with_the_batch_and_a_whole_group_of_nan_stays_unscored():
    groups = {"a": ["-2"], "b": ["nan"], "c": ["nan", "nan"]}
    turns = [make_turn(text=text, task=Task(name, "")) for name, texts in groups.items() for text in texts]
    assert rewarded(turns) == [-2, -2, None, None]


def test_a_failed_episode_that_no_reward_read_is_last_under_each_of_them():
    turns = [make_turn(text="1"), make_turn(graded=False, at_fault=True)]
    assert rewarded(turns) == [1, 0] and Group(turns[0].task, turns).returns("brittle").tolist() == [1, 0]


WRONG, RIGHT, UNTIDY = "<think></think><answer>5</answer>", "<think></think><answer>4</answer>", "It is 4."


@pytest.mark.parametrize(
    ("overrides", "pass_reward", "expected"),
    [
        (["reward=[exact,format]"], None, [False, True, True]),
        (["reward=[exact,format]"], 1, [True, True, True]),
        (["reward=[format,exact]", "reward.exact.weight=0.1", "reward.format.weight=0.1"], None, [False, True, True]),
        (["reward=[exact,format]"], 2, [False, True, False]),
        (["reward=[exact,format]", "reward.exact.verifiers=[format]"], None, [False, True, False]),
        (["reward=format"], None, [True, True, False]),
    ],
)
def test_pass_at_k_goes_by_the_answer_unless_a_threshold_is_set(overrides, pass_reward, expected):
    turns = [reply(text, "4") for text in (WRONG, RIGHT, UNTIDY)]
    with reward_runtime(*overrides) as runtime:
        reward_turns(turns, runtime.config.reward, runtime)
    assert Group(turns[0].task, turns).passed(pass_reward) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_one_answer_reward_that_finds_it_right_suffices(order):
    rewards = [("strict", rlplug.component("reward", "exact"))]
    rewards += [("lenient", rlplug.component("reward", "exact", ignore_case=True))]
    turns = [reply(text, "Rome") for text in ("rome", "Paris")]
    assert rewarded(turns, **dict(rewards[::order])) == [1, 0] and [turn.correct for turn in turns] == [True, False]
