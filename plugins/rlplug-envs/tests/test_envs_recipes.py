"""The recipes reach what the manual says."""

import pytest

import rlplug


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_cartpole_is_solved(backend, seed, tmp_path):
    result = rlplug.train("experiment=cartpole", backend, seed=seed, run_dir=tmp_path)
    assert result.series("eval/reward")[-1] >= 475


@pytest.mark.slow
def test_pendulum_swings_up(backend, tmp_path):
    returns = rlplug.train("experiment=pendulum", backend, run_dir=tmp_path).series("eval/reward")
    assert returns[0] < -1000 and returns[-1] > -300


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "least"), [("dialogue", 0.2), ("tools", 0.05)])
def test_smollm2_gains_held_out_reward(recipe, least, tmp_path):
    result = rlplug.train(f"experiment={recipe}", "backend=torch", "trainer.checkpoint_every=0", run_dir=tmp_path)
    rewards = result.series("eval/reward")
    assert rewards[-1] >= rewards[0] + least
