import numpy as np
import pytest
from helpers import TASK, make_group, make_turn
from hypothesis import given
from hypothesis import strategies as st

from rlplug import Group, component

rewards = st.floats(-100, 100, allow_subnormal=False)


def estimate(name, *groups, **options):
    """Each group's advantages, from lists of rewards or from groups."""
    groups = [group if isinstance(group, Group) else make_group(group) for group in groups]
    advantages = component("advantage", name, **options).estimate(groups, None)
    return [[advantages[turn] for turn in group.turns] for group in groups]


def test_grpo():
    assert estimate("grpo", [1, 0, 0, 0])[0] == pytest.approx([1.4997, -0.4999, -0.4999, -0.4999], abs=1e-4)


def test_the_baseline_is_the_groups_own():
    assert estimate("grpo", [1, 0], [11, 10, 12], scale="none") == [[0.5, -0.5], [0, -1, 1]]


@given(rewards, st.integers(1, 16), st.sampled_from(["group", "batch", "none"]))
def test_equal_rewards_give_exact_zeros(reward, size, scale):
    """Fault 20."""
    tied, fifths, _ = estimate("grpo", [reward] * size + [None], [0.2] * 8, [0, 1], scale=scale)
    assert not np.any(tied) and not np.any(fifths)


def test_an_inner_turn_gets_the_mean_of_the_episodes_through_it():
    first, second = make_turn(), make_turn(reward=1.0)
    leaves = [make_turn(parent=first, reward=r) for r in (1.0, 0.0, None)] + [make_turn(parent=second, reward=4.0)]
    assert estimate("grpo", Group(TASK, [first, second, *leaves]), scale="none") == [[-1.5, 3, -1, -2, 0, 3]]
