"""Runs as a release stored them. Never write them again: every later version must open them as they are.

Each `stored/format-N` holds a tiny model, its rows, and runs of two steps. `expected.json` has what that version
measured when it took each a step further.
"""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, final_weights, timeless
from safetensors.numpy import load_file

import rlplug
from rlplug import toolkit
from rlplug.runs.folder import RunFolder
from rlplug.runs.format import FORMAT
from rlplug.training.checkpoints import checkpoints

runs = pytest.mark.parametrize("run", ["torch-ppo", "mlx-lora"])


@pytest.fixture(autouse=True, params=sorted(ROOT.glob("tests/stored/format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads((tmp_path / "stored/expected.json").read_text())


@runs
def test_it_resumes(stored, run):
    *_, last = rlplug.train("trainer.steps=3", run_dir=run, resume=True).metrics
    assert {name: last[name] for name in stored[run]} == pytest.approx(stored[run], rel=1e-3, abs=1e-6)


def test_it_resumes_from_its_own_checkpoint_and_from_a_new_one_beside_it(tmp_path):
    """`torch-ppo` has a buffer of groups, whose arrays the formats store differently."""
    whole = rlplug.train("trainer.steps=4", run_dir=shutil.copytree("torch-ppo", "whole"), resume=True)
    folder = rlplug.train("trainer.steps=3", "trainer.keep_checkpoints=9", run_dir="torch-ppo", resume=True).run_dir
    assert RunFolder(folder).info()["format"] == FORMAT and "model.name" in RunFolder(folder).info()["sources"]
    for step, checkpoint in checkpoints(folder).items():
        assert rlplug.evaluate(checkpoint)["step"] == step
    from_new = rlplug.train("trainer.steps=4", run_dir=folder, resume=True)
    for step in (3, 4):
        shutil.rmtree(checkpoints(folder)[step])
    RunFolder(folder).update_info(status="interrupted")
    from_old = rlplug.train(run_dir=folder, resume=True)
    assert timeless(from_new.metrics)[-1] == timeless(from_old.metrics)[-1] == timeless(whole.metrics)[-1]


@runs
def test_it_evaluates_as_it_did_and_its_rollouts_read(tmp_path, run):
    assert rlplug.evaluate(run)["eval/reward"] == pytest.approx(
        RunFolder(tmp_path / "stored" / run).metrics()[-1]["eval/reward"]
    )
    assert [len(group.turns) for group in toolkit.read_rollouts(run, 2)] == [3, 3]


def test_it_compares_also_with_a_new_run():
    """The command that made `torch-ppo` still makes the same method, whatever options have been added."""
    command = """model.name=model backend=torch backend.device=cpu backend.precision=fp32 task=file task.path=rows.jsonl
        generator.group_size=3 generator.max_new_tokens=6 trainer.prompts_per_step=2 trainer.steps=2 trainer.lr=0.01
        trainer.eval_every=2 reward=keyword reward.keyword.keywords=[a,b,c,d,e,f,g,h,i,j,k,l,m,0,1,2,3,4] algorithm=ppo
        advantage.critic.lr=0.01 advantage.kl.target=0.001 selector=recent selector.episodes=9"""
    rlplug.train(*command.split(), "seed=1", "run_dir=new")
    summary = rlplug.compare("torch-ppo", "mlx-lora", "new", html="page.html")
    assert sorted(len(method["finals"]) for method in summary["methods"]) == [1, 2] and not summary["left_out"]


def test_a_checkpoint_of_three_sharded_ranks_resumes_in_one_process(stored):
    if "torch-sharded" not in stored:
        pytest.skip("this format has no shards")
    test_it_resumes(stored, "torch-sharded")


def test_it_exports(tmp_path):
    merged = load_file(rlplug.export("torch-ppo", "merged") / "model.safetensors")
    np.testing.assert_equal(merged, final_weights(rlplug.Result(tmp_path / "stored/torch-ppo", [])))
    adapter = load_file(rlplug.export("mlx-lora", "adapter", adapter=True) / "adapter_model.safetensors")
    trained = final_weights(rlplug.Result(tmp_path / "stored/mlx-lora", []))
    np.testing.assert_equal(adapter, {f"base_model.model.{name}.weight": x for name, x in trained.items()})
    assert (rlplug.export("mlx-lora", "with-adapter") / "model.safetensors").is_file()
