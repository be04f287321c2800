"""The rewards, and distinct@k."""

from itertools import combinations

import numpy as np
import pytest
from helpers import make_turn
from rlplug_maxent import BoxedAccuracy, PureAccuracy
from rlplug_maxent.answers import canonical
from rlplug_maxent.diversity import diversity

from rlplug import Group, RlplugError, Task
from rlplug.toolkit import pass_rates


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r" $\boxed{\frac{1}{2}}$ ", "1/2"),
        (r"\frac{x+1}{2}", "(x+1)/2"),
        (r"\frac{π}{2}", r"\pi/2"),
        (r"\left( 1,\, 2 \right)", "(1,2)"),
        (r"a \rightarrow b", r"a\rightarrowb"),
        ("{5}", "5"),
        ("(-3.00)", "-3"),
        ("-0.0", "0"),
        ("300", "300"),
        ("0.5", "0.5"),
        ("2(3)", "2(3)"),
        ("(2) 3", "(2)3"),
        ("(2)(3)", "(2)(3)"),
        (r"2\frac{1}{2}", "2(1)/2"),
    ],
)
def test_the_canonical_form(text, expected):
    assert canonical(text) == expected


@pytest.mark.parametrize(
    ("text", "score", "correct"),
    [
        (" <think>so</think>\n<ANSWER>42.0</answer>\n", 1, True),
        (r"<think>so</think><answer>\boxed{42}</answer>", 1, True),
        (r"It is \boxed{42}.", 0.05, True),
        ("so\n42\n", 0.05, True),
        ("</think>\n42", 0.125, True),
        ("<answer>42</answer>", 0.25, True),
        ("so</think><answer>42</answer>", 0.375, True),
        ("<think>so</think><answer>42</answer> done", 0.5, True),
        ("<think>so</think><answer>it is\n42</answer>", 0.5, True),
        ("<think><think>so</think><answer>42</answer>", 0.25, True),
        ("<think>so</think><answer>41</answer>", 0.05, False),
        ("42 or so", 0, False),
        ("", 0, False),
    ],
)
def test_the_shaped_reward(text, score, correct):
    turn = make_turn(text=text)
    turn.reward = PureAccuracy().score(turn)
    assert turn.reward == pytest.approx(score)
    assert pass_rates([(turn.task.id, Group(turn.task, [turn]).passed())]) == {"pass@1": correct}


def test_the_boxed_reward_and_gold_alternatives():
    def score(text, answer, **more):
        return BoxedAccuracy().score(make_turn(text=text, task=Task("t", "p", answer, **more)))

    assert [score(text, "42") for text in (r"\boxed{1} \fbox{42}", "42", "<answer>42</answer>")] == [1, 0, 0]
    assert score(r"\boxed{2}", "1", alternatives=["2"]) == 1
    assert (score(r"\boxed{2}", "[1, 2]"), score(r"\boxed{[1,2]}", "[1, 2]")) == (0, 1)
    assert score(r"\boxed{2}", None) is None


def test_distinct_at_k_is_the_mean_over_all_subsets():
    replies = [(r"\boxed{3.0}", 1), ("so\n3", 1), ("<answer>4</answer>", 1), ("5", 0), ("6", None), ("7", 1)]
    group = Group(Task("t", "p", data={"valid_answers": "6"}), [make_turn(text=t, reward=r) for t, r in replies])
    metrics = diversity(group, None)
    for k in (1, 2, 4, 6):
        expected = np.mean([len(set(chosen) - {0}) for chosen in combinations([3, 3, 4, 0, 0, 7], k)])
        assert (metrics[f"distinct@{k}"], metrics[f"coverage@{k}"]) == pytest.approx((expected, expected / 6))
    group.task.data["valid_answers"] = "many"
    with pytest.raises(RlplugError, match="'many' as valid_answers"):
        diversity(group, None)


def test_phrasings_of_the_one_right_answer_are_not_distinct():
    turns = [make_turn(text=text, reward=1) for text in ("7", "The answer is 7", r"\boxed{7}", "3 + 4 = 7")]
    assert diversity(Group(Task("t", "p", "7"), turns), None)["distinct@4"] == 1


def test_an_evaluation_logs_it(train, toy_file):
    options = "trainer.steps=0", "trainer.eval_every=1", "eval.samples=4", "eval.pass_reward=0", "eval.limit=4"
    (row,) = train(*options, "eval.tasks.mine=file", f"eval.tasks.mine.path={toy_file}").metrics
    assert row["eval/distinct@4"] == row["eval/mine/distinct@4"] == pytest.approx(1)


def test_diversity_follows_a_sets_own_number_of_samples(train):
    options = "trainer.steps=0", "trainer.eval_every=1", "eval.limit=2"
    for_all = train(*options, "eval.samples=3").metrics[0]
    for_one = train(*options, "eval.sets.held_out.samples=3").metrics[0]
    assert for_one.keys() == for_all.keys() and any("distinct" in key for key in for_one)
