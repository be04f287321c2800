"""The real W&B client, offline or against a faulty server on loopback."""

import json
import shutil
import socket

import pytest
from helpers import command, wandb_runs

import rlplug


def test_it_records_a_run_and_keeps_it_on_resuming(train):
    options = "tracker=wandb", "tracker.mode=offline", "tracker.completions=2", "trainer.eval_every=2"
    folder = train(*options).run_dir
    result = train(*options, "resume=true", "trainer.steps=3", "tracker.upload_checkpoint=true", run_dir=folder)
    first, second = wandb_runs(folder)
    assert first["run"]["run_id"] == second["run"]["run_id"]
    assert (first["run"]["display_name"], first["run"]["project"]) == (folder.name, "rlplug")
    config = first["run"]["config"]["update"]
    assert config["trainer"]["lr"] == 1e-3 and "torch" in config["packages"] and "rlplug" in config["plugins"]

    logged = [entry["item"] for entry in first["history"] + second["history"]]
    assert [item["_step"] for item in logged] == [0, 1, 2, 3]
    for item, row in zip(logged, result.metrics, strict=True):
        assert {name: item[name] for name in row} == pytest.approx(row)

    table = json.loads((first["file"].parent / "files" / logged[2]["completions.path"]).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["set"] for row in rows] == ["held_out"] * 2 + ["train"] * 2
    turn = rlplug.load(folder).turns([2], "held_out").iloc[0]
    assert [rows[0][key] for key in ("prompt", "completion", "reward")] == [
        turn["prompt"],
        turn["text"],
        turn["reward"],
    ]

    assert first["artifact"]["type"] != "model" == second["artifact"]["type"]
    assert "policies/default/weights.safetensors" in [x["path"] for x in second["artifact"]["manifest"]["contents"]]


def test_steps_that_a_resumed_run_repeats_are_logged_again(train):
    options = "tracker=wandb", "trainer.steps=3", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=3"
    folder = train(*options).run_dir
    for step in (2, 3):
        shutil.rmtree(folder / f"checkpoints/step-{step:06d}")
    train(*options, "trainer.steps=4", "resume=true", run_dir=folder)
    first, second = wandb_runs(folder)
    logged = [entry["item"] for entry in first["history"] + second["history"]]
    assert [item["step"] for item in logged] == [1, 2, 3, 2, 3, 4]
    assert [item["_step"] for item in logged] == [1, 2, 3, 4, 5, 6], "W&B drops a row whose number does not rise"
    assert (second["metric"]["glob_name"], second["metric"]["step_metric"]) == ("*", "step")


@pytest.mark.parametrize("trouble", ["no key", "a silent server"])
def test_training_goes_on_offline(toy, tmp_path, without_torch, trouble):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ours = "WANDB_MODE", "WANDB_API_KEY", "WANDB_SERVICE"
        environment = {name: value for name, value in without_torch().items() if name not in ours}
        environment |= {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "HOME": str(tmp_path)}
        environment |= {} if trouble == "no key" else {"WANDB_API_KEY": "f" * 40}
        options = "backend=mlx", "tracker=wandb", "tracker.timeout=2", "run_dir=out"
        done = command("train", *toy, *options, env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "so it records offline" in done.stderr, done.stderr
    assert ("no API key" in done.stderr) == (trouble == "no key")
    assert len(wandb_runs(tmp_path / "out")[-1]["history"]) == 2
    assert not any(b"f" * 40 in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_a_fault_in_the_client_ends_no_run(train, monkeypatch, caplog):
    import wandb

    def fail(*_, **__):
        raise ConnectionError("the service is gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    assert len(train("tracker=wandb").metrics) == 2
    assert "W&B could not log a step (the service is gone)" in caplog.text
