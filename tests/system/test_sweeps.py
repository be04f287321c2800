"""Sweeps, with real launchers, processes and a third party's components."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from unittest.mock import patch

import pytest
import yaml
from helpers import command, wandb_runs
from in_process import REWARD

from rlplug import RlplugError
from rlplug.api.run import run
from rlplug.cli import main, prove
from rlplug.cli.devices import own_gpu
from rlplug.config.compose import rebuild
from rlplug.runs.folder import RunFolder
from rlplug.runs.run_dirs import claim

FAULTY = """
import os, pathlib

def score(completions, mode):
    with open("processes", "a") as file:
        print(os.getpid(), file=file)
    if not pathlib.Path("mended").exists():
        if mode == "raises":
            raise ValueError("no luck")
        if mode == "dies":
            os.kill(os.getpid(), 9)
    return [len(text) for text in completions]
"""


def statuses(root):
    return {file.parent.name: json.loads(file.read_text())["status"] for file in root.glob("*/run.json")}


def test_failing_jobs_end_no_others_and_only_they_are_resumed(toy, tmp_path, without_torch, monkeypatch, capfd):
    """Nor do jobs share a W&B run: each has its own, with its own config and finished, though one raises."""
    (tmp_path / "faulty.py").write_text(FAULTY)
    reward = "reward=python", "reward.python.function=faulty.py:score", "reward.python.timeout=0"
    sweep = "train", *toy, *reward, "reward.python.kwargs.mode=raises,dies,works", "-m", "task.system='say ${x}'"
    sweep += "tracker=wandb", "run_dir=sweep", "task.chat=false", "backend=mlx"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", without_torch()["PYTHONPATH"])
    root = tmp_path / "sweep"
    raises, dies, works = (f"reward.python.kwargs.mode={mode}" for mode in ("raises", "dies", "works"))
    assert main(sweep) == 1
    shown = capfd.readouterr().err
    assert "Traceback" not in shown
    summary = shown.partition("These jobs failed")[2]
    assert "no luck" in summary and "status -9" in summary and "works" not in summary
    assert statuses(root) == {raises: "failed", dies: "running", works: "finished"}
    assert len(set((tmp_path / "processes").read_text().split())) == 3, "a process a job frees all its memory"
    assert RunFolder(root / works).config()["task"]["system"] == "say ${x}"

    (failed,), (finished,) = wandb_runs(root / raises), wandb_runs(root / works)
    assert failed["run"]["run_id"] != finished["run"]["run_id"]
    for tracked, mode, code in ((failed, "raises", 1), (finished, "works", 0)):
        assert (tracked["run"]["display_name"], tracked["run"]["run_group"]) == (
            raises.replace("raises", mode),
            "sweep",
        )
        assert tracked["run"]["config"]["update"]["reward"]["python"]["kwargs"] == {"mode": mode}
        assert tracked["exit"].get("exit_code", 0) == code

    assert main(sweep) == 1 and "Add resume=true" in capfd.readouterr().err
    (tmp_path / "mended").touch()
    before = (root / works / "metrics.jsonl").stat().st_mtime_ns
    assert main([*sweep, "resume=true", "tracker=none"]) == 0
    assert set(statuses(root).values()) == {"finished"} and not list(root.glob("*.error"))
    assert (root / works / "metrics.jsonl").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("generator.group_size=4,1", "group_size to 2"),
        ("hydra/sweeper=optuna trainer.eval_every=1 loss.clip_low=interval(-1.0,1.0)", "must be at least 0"),
        ("hydra/sweeper=optuna seed=0,1", "Set trainer.eval_every above 0"),
        ("hydra/sweeper=optuna seed=0,1 trainer.eval_every=1 task.eval_fraction=0", "holds nothing out"),
        ("hydra/sweeper=optuna seed=0,1 trainer.eval_every=1 eval.tasks=[arithmetic]", "would tune on a benchmark"),
        ("hydra/sweeper=optuna trainer.eval_every=1 trainer.lr=tag(log,interval(0,1e-4))", "Check the swept ranges"),
    ],
)
def test_every_job_is_checked_before_the_first_starts(toy, tmp_path, capsys, overrides, message):
    assert main(["train", "-m", *toy, *overrides.split(), f"run_dir={tmp_path}/sweep"]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "sweep").exists()


@pytest.fixture
def jobs(monkeypatch):
    """The results of a sweep's jobs, which train in this process, since each other process takes seconds to start."""
    results = []

    def run_job(job, **_):
        results.append(run(rebuild(job | {"resume": True})))
        rewards = results[-1].series("eval/reward")
        return rewards[-1] if rewards else None

    monkeypatch.setattr("rlplug.cli.hydra_app.run_job", run_job)
    return results


def test_a_resumed_sweep_finds_its_jobs_though_other_keys_are_swept(toy, tmp_path, jobs):
    sweep = ["train", "-m", *toy, "trainer.steps=1", f"run_dir={tmp_path}"]
    assert main([*sweep, "loss=choice(sapo)", "trainer.max_tokens=9,99", "seed=0"]) == 0
    # As if the job had been stored before an option was added.
    file = jobs[1].run_dir / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    del stored["loss"]["mismatch"]
    file.write_text(yaml.safe_dump(stored))
    assert main([*sweep, "seed=0,1", "trainer.max_tokens=99", "loss=sapo", "resume=true"]) == 0
    assert [job.run_dir.name for job in jobs[2:]] == ["loss=sapo,trainer.max_tokens=99", "seed=1"]


def test_parallel_jobs_are_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    auto = {"backend": {"device": "auto"}}
    with own_gpu(auto, tmp_path) as first:
        with own_gpu(auto, tmp_path) as second, own_gpu(auto, tmp_path) as third:
            assert [job["CUDA_VISIBLE_DEVICES"] for job in (first, second, third)] == ["2", "5", "2"]
        with own_gpu(auto, tmp_path) as later:
            assert later == second, "it takes the GPU that has come free"
    for config in ({"backend": {"device": "cpu"}}, auto | {"reward": {"model": {"device": "cuda:1"}}}):
        with own_gpu(config, tmp_path) as environment:
            assert not environment


@pytest.mark.parametrize(
    ("overrides", "asked"),
    [
        ([], ["#SBATCH --gpus-per-node=1"]),
        (["hydra.launcher.gres=gpu:2"], ["#SBATCH --gres=gpu:2"]),
        (["backend.device=cpu"], []),
    ],
)
def test_a_slurm_job_asks_for_a_gpu(tmp_path, monkeypatch, overrides, asked):
    """Up to the script that submitit hands to sbatch, which here refuses it."""
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\necho refused >&2\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(RuntimeError, match="refused"):
        main(["train", "-m", "hydra/launcher=submitit_slurm", *overrides, f"run_dir={tmp_path}/sweep"])
    lines = (tmp_path / "script").read_text().splitlines()
    assert [line for line in lines if line.startswith(("#SBATCH --gpus", "#SBATCH --gres"))] == asked


@pytest.fixture
def on_loopback(with_example, tmp_path):
    """Ray stays on this machine. Any web request would come to a proxy here, and fail the test."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks cloud metadata services.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {name: value for name, value in with_example.items() if not name.lower().endswith("_proxy")}
        environment |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        yield environment | {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


RAY = "{_node_ip_address:127.0.0.1,include_dashboard:false,num_cpus:2}"


@pytest.mark.parametrize(
    "launcher", ["joblib", "submitit_local", f"ray +hydra.launcher.ray.init={RAY}"], ids=lambda x: x[:3]
)
def test_launchers(launcher, on_loopback, without_torch, toy, tmp_path):
    chosen = f"hydra/launcher={launcher}".split()
    # A worker has to find a user's config file and component again, and the job's number.
    (tmp_path / "idea.py").write_text("import rlplug\nclass Mine(rlplug.Selector): pass")
    (tmp_path / "mine.yaml").write_text("selector: idea.py:Mine\ntask: {seed: '${hydra:job.num}'}")
    chosen += "--config-name", "mine", "backend=mlx"
    (tmp_path / "empty.jsonl").touch()  # Its job fails before it imports a framework.
    rows = next(override for override in toy if override.startswith("task.path=")).replace("=", "=empty.jsonl,")
    swept = "loss=glob(scal*)", "reward=[exact,vowels]", rows
    done = command("train", "-m", *toy, *chosen, *swept, "run_dir=sweep", env=without_torch(on_loopback), cwd=tmp_path)
    assert done.returncode == 1 and "task.path=empty.jsonl" in done.stderr.partition("These jobs failed")[2]
    ((job, status),) = statuses(tmp_path / "sweep").items()
    assert (
        status == "finished"
        and {"factor", "reward/vowels/mean"} < RunFolder(tmp_path / "sweep" / job).metrics()[0].keys()
    )
    config = RunFolder(tmp_path / "sweep" / job).config()
    assert (config["selector"]["type"], config["task"]["seed"]) == (f"{tmp_path}/idea.py:Mine", 1)


def test_optuna_maximises_the_final_evaluation_reward(toy, tmp_path, jobs):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra/sweeper/sampler=random"
    search += "hydra.sweeper.sampler.seed=1", "reward.python.weight=1,5", "trainer.eval_every=1"
    assert main(["train", "-m", *toy, *REWARD, *search, f"run_dir={tmp_path}/sweep"]) == 0
    finals = {
        job: RunFolder(tmp_path / "sweep" / job).metrics()[-1]["eval/reward"] for job in statuses(tmp_path / "sweep")
    }
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert len(finals) == 2, "three trials of two values repeat one, which is not run again"
    assert best["best_value"] == finals["reward.python.weight=5"] > finals["reward.python.weight=1"]


@pytest.mark.parametrize("ending", ["Ctrl-C", "killed"])
def test_a_job_ends_with_its_sweep(toy, tmp_path, ending):
    arguments = [
        sys.executable,
        "-m",
        "rlplug",
        "train",
        "-m",
        *toy,
        "trainer.steps=99999",
        "seed=0,1",
        "run_dir=sweep",
    ]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while not list(tmp_path.glob("sweep/*/rollouts/step-*")):
                assert process.poll() is None
                time.sleep(0.1)
        finally:
            os.killpg(process.pid, signal.SIGINT) if ending == "Ctrl-C" else process.kill()
    with claim(tmp_path / "sweep/seed=0", resume=True, wait=True):
        assert statuses(tmp_path / "sweep") == {"seed=0": "interrupted"}


def test_prove_keeps_no_run_of_a_method_as_it_was_before(toy, tmp_path):
    code = "import rlplug\nclass Mine(rlplug.Advantage):\n    def compare(self, returns): return returns - {}\n"
    (file := tmp_path / "mine.py").write_text(code.format(0))

    def job(*shared):
        common = [*toy, "loss=xdr", "trainer.checkpoint_every=0", *shared]
        return prove.job_in(tmp_path / "proof", common, [f"advantage={file}:Mine"])

    folder = RunFolder(run(job()).run_dir)
    with patch.object(prove, "run_job", return_value=0.0):
        prove.run_jobs(tmp_path / "proof", [job()])
        with pytest.raises(RlplugError, match=r"trainer\.steps\. Choose another --run-dir"):
            prove.run_jobs(tmp_path / "proof", [job("trainer.steps=1")])
        file.write_text(code.format(0.5))
        folder.update_info(plugins={"rlplug-maxent": {"version": "0.1", "source_hash": "older"}})
        with pytest.raises(RlplugError, match=r"advantage \(mine\.py.*the code of rlplug-maxent"):
            prove.run_jobs(tmp_path / "proof", [job()])
        folder.update_info(status="failed")
        prove.run_jobs(tmp_path / "proof", [job()])
