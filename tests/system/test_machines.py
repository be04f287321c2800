"""torchrun across two network namespaces, of which only the first has the model, the task and the run's folder."""

import json
import os
import shutil
import time

import numpy as np
import on_machines
import on_processes
import pytest
import tiny
from helpers import ROOT, assert_close, final_weights, rollouts
from safetensors.numpy import load_file, save_file
from two_machines import two_machines

import rlplug
from rlplug.runs.folder import RunFolder
from rlplug.training import checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]
SCRIPT = ROOT / "tests/on_machines.py"


@pytest.fixture
def machines(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{os.environ['PYTHONPATH']}")
    with two_machines(tmp_path) as made:
        yield made


@pytest.fixture
def options(machines, toy, model):
    shutil.copytree(model(), machines.disk / "model")
    task = tiny.save_toy_task(machines.disk / "toy.jsonl")
    return [*toy, f"model.name={machines.disk}/model", f"task.path={task}", "backend.device=cpu"]


def with_other_weights(source, target):
    shutil.copytree(source, target)
    for file in target.rglob("*.safetensors"):
        save_file({name: 1.1 * values for name, values in load_file(file).items()}, file, {"format": "pt"})


def assert_same_run(run_dir, expected):
    result = rlplug.Result(run_dir, RunFolder(run_dir).metrics())
    assert [turn["ids"] for turn in rollouts(result)] == [turn["ids"] for turn in rollouts(expected)]
    gradients, wanted = (np.load(each.run_dir / "gradients.npz") for each in (result, expected))
    assert_close(dict(gradients), {name: wanted[name] for name in gradients}, 1e-5)
    assert_close(final_weights(result), final_weights(expected), 1e-5)


def test_two_machines_train_as_one_process_does_and_either_resumes_the_other(machines, options):
    disk = machines.disk
    one = on_processes.train(disk, "refill", "one", *options)
    for shard in ("false", "true"):
        on_processes.train(disk, "refill", f"from-one-{shard}", *options, "+trainer.steps=2")
    lora = on_processes.train(disk, "refill", "lora", *options, *on_processes.LORA.split(), "+trainer.steps=1")
    rlplug.export(lora.run_dir, disk / "adapter", adapter=True)
    with_other_weights(disk / "model", disk / "other")
    adapted = on_processes.train(disk, "refill", "adapted-one", *options, *on_machines.adapter_options(disk))
    # Earlier work has left the second machine other files under the same paths.
    for name in ("model", "from-one-false", "from-one-true"):
        with_other_weights(disk / name, machines.second_disk / name)
    (machines.second_disk / "two/checkpoints/.draft/policies/default").mkdir(parents=True)

    with machines.torchrun(2, SCRIPT, "train", disk, *options) as started:
        machines.finish(started)

    assert RunFolder(disk / "two").info()["hardware"]["processes"] == 4
    on_processes.train(disk, "refill", "for-one", *options, "resume=true")
    for name in ("two", "for-one", "from-one-false", "from-one-true"):
        assert_same_run(disk / name, one)
    assert_same_run(disk / "adapted", adapted)
    assert len(list(machines.second_disk.glob("cache/received/*"))) == 3, "the model, the adapter and the reference"
    assert not list(machines.second_disk.glob("two/**/*.safetensors")) and not (disk / "cache/received").exists()


@pytest.mark.parametrize(
    ("ranks", "arguments", "saved"),
    [
        pytest.param(2, ["cut_in_second_save", "backend.shard=true"], [1], id="in a save"),
        pytest.param(1, ["command", "backend.shard=true", "tracker=on_machines:Stalling"], [1], id="while busy"),
        pytest.param(1, ["command", "tracker=on_machines:Pausing", "trainer.checkpoint_every=9"], [2], id="replicas"),
    ],
)
def test_a_cut_link_ends_the_run_on_both_machines_and_it_resumes(machines, options, ranks, arguments, saved):
    run_dir = machines.disk / "run"
    options += ["reward=on_machines:Noisy", "trainer.steps=3", "trainer.eps=1e-3", "trainer.checkpoint_every=1"]
    function, *own = arguments
    with machines.torchrun(ranks, SCRIPT, function, *options, *own, f"run_dir={run_dir}") as started:
        while not (machines.disk / "waiting").exists():
            assert [each.poll() for each in started] == [None, None], machines.logs()
            time.sleep(0.1)
        machines.cut_link()
        cut = time.monotonic()
        (machines.disk / "cut").touch()
        assert [each.wait(cut + 120 - time.monotonic()) for each in started] == [1, 1]
        print(f"Both machines have ended {time.monotonic() - cut:.0f} s after the cut.")
    assert not machines.processes()
    assert all("the link between the machines is cut" in log for log in machines.logs()), machines.logs()
    assert json.loads((run_dir / "run.json").read_text())["status"] != "finished"
    assert list(checkpoints.checkpoints(run_dir)) == saved
    resumed = rlplug.train(*options, "resume=true", "tracker=none", run_dir=run_dir)
    assert_close(final_weights(resumed), final_weights(rlplug.train(*options, run_dir=machines.root / "one")), 1e-5)
