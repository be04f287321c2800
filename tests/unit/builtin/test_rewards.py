"""How rewards combine, and the exact and math rewards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_turn, rollouts

import rlplug
from rlplug import RlplugError, Stop, Task
from rlplug.builtin.rewards.exact import Exact


def reply(text, answer, **fields):
    return make_turn(text=text, task=Task("the-task", "prompt", answer), **fields)


def scripted(*values, weight=1.0):
    reward = rlplug.Reward(weight=weight)
    reward.score_batch = lambda turns, runtime: [values[index % len(values)] for index in range(len(turns))]
    return reward


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("18 - 2 = 16.", "16", 1),
        ("16, or maybe 17", "16", 0),
        ("18-2", "2", 1),
        ("It is -2", "2", 0),
        ("It is \N{MINUS SIGN}2", "-2", 1),
        ("That costs $1,000.00!", "1000", 1),
        ("1000", "1,000", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.5", 1),
        ("1/2", "2", 0),
        ("7", "007", 0),
        ("Agent 007", "007", 1),
        ("", "0", 0),
        (r"\boxed{4} of 9", "4", 1),
        (r"\boxed{\frac{1}{2}}", "2", 0),
        (r"\boxed{3} no, \boxed{\frac{1}{2}} \boxed{}", r"\frac{1}{2}", 1),
        (r"\boxed 7.", "7", 1),
        ("<ANSWER> Paris </ANSWER> or Rome", "Paris", 1),
        ("Paris.", "Paris", 1),
        ("Not Paris", "Paris", 0),
        ("NA", "NA", 1),
        ("#### Step 1\nSo 42", "42", 1),
        ("#### 1. Add\n#### 12. Check\nIt is 42.", "42", 1),
        *((rf"\boxed{{{formula}}}", "2", 0) for formula in (r"\sqrt{2}", "x^2", r"2\pi", "- 2", "2x")),
        *((rf"\boxed{{{plain}}}", "-1000", 1) for plain in (r"-1,\!000", r"-\$1\,000", r"x = -1000 \text{ cm}")),
        ("anything", None, None),
    ],
)
def test_exact(text, answer, expected):
    assert Exact().score(reply(text, answer)) == expected


def test_exact_can_require_the_reply_to_end():
    cut = reply("16", "16", stop=Stop.LENGTH)
    assert (Exact().score(cut), Exact(zero_truncated=True).score(cut)) == (1, 0)


def test_math_gives_the_same_scores_on_and_off_the_main_thread(start, caplog):
    """Faults 21 and 23."""
    cases = [
        (r"So it is \boxed{0.5}.", r"\frac{1}{2}", 1),
        ("The answer is $(x+1)^2$", "x^2+2x+1", 1),
        ("She makes 1,000 dollars.", "1000", 1),
        (r"\boxed{3}", "4", 0),
        ("No idea", "4", 0),
        ("#### 42\n" + "Then 7 more. " * 50, "42", 1),
        ("<answer>42.</answer>", "42", 1),
        ("<answer>The answer is 42</answer> of 50", "42", 1),
        ("4", None, None),
        ("4", "$ $", None),
    ]
    runtime, turns = start("reward=math"), [reply(text, answer) for text, answer, _ in cases]
    math = runtime.config.reward["math"]
    with ThreadPoolExecutor(1) as thread:
        elsewhere = thread.submit(math.score_batch, turns, runtime).result()
    assert elsewhere == math.score_batch(turns, runtime) == [score for *_, score in cases]
    assert "'math' has no score for task the-task" in caplog.text
    assert Exact().score(turns[5]) == 1 and [turn.reward_failed for turn in turns[-2:]] == [False, True]


def test_math_survives_an_answer_that_takes_for_ever(start, caplog):
    runtime = start("reward=math", "reward.math.timeout=1")
    turns = [reply(r"\boxed{9^{9^{9^{9}}}}", "4"), reply("4", "4")]
    assert runtime.config.reward["math"].score_batch(turns, runtime) == [None, 1]
    assert "took over 1 s on task the-task" in caplog.text


def test_a_missing_reward_stays_out_of_the_baseline(train):
    """Fault 18."""
    result = train("generator.group_size=3", "advantage.scale=none", reward=scripted(1, None, 0))
    assert [(turn["reward"], turn["advantage"]) for turn in rollouts(result)[:3]] == [(1, 0.5), (None, 0), (0, -0.5)]
    assert result.series("reward/mean") == [0.5, 0.5]


def test_rewards_are_weighted_summed_and_logged_by_name(train):
    result = train("generator.group_size=2", reward={"a": scripted(1, 3, weight=2), "b": scripted(None, 10, weight=-1)})
    assert [(t["reward"], t["rewards"]) for t in rollouts(result)[:2]] == [
        (2, {"a": 1, "b": None}),
        (-4, {"a": 3, "b": 10}),
    ]
    assert (result.metrics[0]["reward/a/mean"], result.metrics[0]["reward/b/mean"]) == (2, 10)


def test_a_nan_reward_is_named_and_counts_as_missing(train, caplog):
    """Fault 19."""
    result = train(reward={"shaky": scripted(1, np.nan, 0, 0)})
    assert "The reward 'shaky' gave NaN on task row-" in caplog.text
    assert result.series("reward/shaky/nan") == [4, 4] and rollouts(result)[1]["advantage"] == 0
    assert all(0 < norm < np.inf for norm in result.series("grad_norm"))


def test_a_failed_reward_or_verifier_leaves_the_episode_unscored_though_others_score(train):
    checked = scripted(1, 1, 0)
    checked.verifiers = {"shaky": scripted(1, np.nan, 1)}
    for rewards in ({"shaky": scripted(1, np.nan, 0), "other": scripted(0)}, checked):
        turns = rollouts(train("generator.group_size=3", "advantage.scale=none", reward=rewards))[:3]
        assert [(turn["reward"], turn["advantage"]) for turn in turns] == [(1, 0.5), (None, 0), (0, -0.5)]
    first = make_turn(reward=1.0)
    group = rlplug.Group(first.task, [first, make_turn(parent=first, reward_failed=True)])
    assert np.isnan(group.returns()).all() and set(group.credit([5]).values()) == {0}


def test_any_of_a_tasks_answers_is_right(start):
    runtime, task = start("reward=[exact,math]"), Task("t", "p", "4", alternatives=["-4"])
    turns = [make_turn(text=text, task=task) for text in ("4", "-4", "5")]
    assert [list(reward.score_batch(turns, runtime)) for reward in runtime.config.reward.values()] == [[1, 1, 0]] * 2


@pytest.mark.parametrize("value", [(1.0, [1, 2]), np.inf, -np.inf, "1.0", [1.0] * 9, {"score": 1}])
def test_a_reward_that_is_no_finite_number_is_named_with_its_task(train, value):
    with pytest.raises(RlplugError, match=r"The reward 'odd' gave .* on task row-1\."):
        train("task.shuffle=false", reward={"odd": scripted(0, value)})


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
    result = train(*options, "reward.length.verifiers.keyword.keywords=[a]", "generator.group_size=16")
    failed = ["a" not in turn["text"] for turn in rollouts(result, 1)]
    assert [turn["reward"] == -6 for turn in rollouts(result, 1)] == failed and not all(failed)
    assert result.metrics[0]["reward/length/gated"] == pytest.approx(np.mean(failed))


@pytest.mark.parametrize(("length", "penalty"), [(384, 0), (480, 0.75), (512, 1)])
def test_the_overlong_penalty(length, penalty):
    turn = make_turn([5] * length, reward=1.0, token_rewards=np.eye(length)[-1], sampling=rlplug.Sampling(512))
    rlplug.configure("shaping.overlong_share=0.25").shaping.apply(turn)
    assert (turn.reward, turn.token_rewards.sum(), turn.rewards) == (1 - penalty, 1 - penalty, {"overlong": -penalty})
