"""The recipes reach what the manual says, and the manual's examples run."""

import re

import pytest
from helpers import ROOT

import rlplug

MANUAL = ROOT / "docs/environments.md"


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
@pytest.mark.parametrize("recipe", ["dialogue", "tools"])
def test_smollm2_gains_held_out_reward(recipe, tmp_path):
    result = rlplug.train(f"experiment={recipe}", "backend=torch", "trainer.checkpoint_every=0", run_dir=tmp_path)
    rewards = result.series("eval/reward")
    assert rewards[-1] >= rewards[0] + 0.2


@pytest.mark.parametrize("recipe", ["dialogue", "tools"])
def test_the_manuals_examples_run(recipe, model, tmp_path, monkeypatch):
    manual = MANUAL.read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    (line,) = re.findall(rf"^rlplug train (experiment={recipe} .*\.py:.*)$", manual, re.MULTILINE)
    small = "trainer.steps=1", "trainer.prompts_per_step=1", "trainer.eval_every=0", "generator.max_new_tokens=3"
    name = f"model.name={model(max_position_embeddings=2048)}"
    few = ["task.count=2"] if recipe == "dialogue" else ["task=arithmetic", "task.largest=2"]
    (row,) = rlplug.train(*line.replace("'", "").split(), *small, *few, name, "backend=torch", run_dir="run").metrics
    assert row["episode/turns"] >= 1 and row["reward/unscored"] == 0
