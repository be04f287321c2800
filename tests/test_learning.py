"""Reward rises on held-out tasks."""

import pytest

import rlplug


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_run_learns(seed, tmp_path):
    first, *_, last = rlplug.train(seed=seed, run_dir=tmp_path).series("eval/reward")
    assert last - first >= 0.4
