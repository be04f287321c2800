import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import hydra
import pytest
import yaml
from helpers import command

import rlplug
from rlplug.cli import main
from rlplug.runs.folder import RunFolder


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["train", "--help"], ["train", "--cfg", "job"]])
def test_looking_around_imports_no_framework(arguments):
    done = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout and "rlplug" in imported
    assert not imported & {"torch", "mlx", "transformers", "datasets", "sympy", "matplotlib"}


def test_list_shows_packages_and_options(capsys):
    assert main(["list", "loss"]) == 0
    listing = capsys.readouterr().out
    assert "clipped (rlplug)" in listing and "clip_high=0.2" in listing and "arithmetic" not in listing


@pytest.mark.parametrize(
    ("subject", "shown", "absent"),
    [
        ("loss=clipped", "loss.clip_high=0.2\n    The ratio is clipped", "cispo"),
        ("loss=clipped", "loss.kl.estimator=k3\n    One of 'k1', 'k2', 'k3'.", "cispo"),
        ("reward=python", "reward.python.workers=1\n    Calls at a time.", "remote"),
        ("trainer.optimizer=muon", "trainer.optimizer.ns_steps=5\n    Newton-Schulz", "sgd"),
        ("algorithm=dapo", "clip_high: 0.28", "grpo.yaml"),
        ("eval", "eval.samples=1\n    Episodes for each task.", "trainer.lr="),
        ("trainer.epochs", "trainer.epochs=1\n    Passes", "trainer.lr="),
    ],
)
def test_list_describes_one_component_preset_or_section(capsys, subject, shown, absent):
    assert main(["list", subject]) == 0
    listing = capsys.readouterr().out
    assert shown in listing and absent not in listing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["list", "losses"], "Did you mean loss?"),
        (["list", "loss.clip_high"], "rlplug list loss=NAME"),
        (["list", "loss=cliped"], "Did you mean clipped?"),
        (["train", "loss=cliped"], "Did you mean clipped?"),
        (["train", "-m", "loss=clipped,cliped", "run_dir=sweep"], "Did you mean clipped?"),
        (["train", "hydra/launcher=nothing"], "nothing"),
        (["train", "task=file", "task.path=dta/rows.csv"], "Did you mean data/rows.csv?"),
        (["train", "model.name=./dat"], "Did you mean data?"),
        (["train", "model.name=data"], "has no config.json"),
        (["train", "backend=torch", "backend.device=cuda:99"], "is not available"),
        (["train", "run_dir=data"], "is not empty"),
    ],
)
def test_a_mistake_is_one_short_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").touch()
    assert main(arguments) == 1
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error and len(error) < 400
    assert not list(tmp_path.rglob("run.json")) and not list(tmp_path.glob("runs/*"))


def test_a_mistyped_hub_model_gets_the_nearest_name(without_torch, tmp_path):
    offline = without_torch() | {"HF_HUB_OFFLINE": "1"}
    done = command("train", "backend=mlx", "model.name=HuggingFaceTB/SmolLM2-135M-Instrct", env=offline, cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Did you mean HuggingFaceTB/SmolLM2-135M-Instruct" in done.stderr


def test_text_in_an_override_reaches_the_run_as_text(toy, tmp_path):
    text = r"a ${x} \${y} ${x^2} [bold]"
    assert main(["train", *toy, f"task.system='{text}'", f"run_dir={tmp_path}"]) == 0
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["task"]["system"] == text


def test_a_terminal_shows_a_bar_and_samples_as_text(toy, without_torch, tmp_path):
    rows = [{"prompt": f"[red]{n}\x1b[2J", "answer": "a"} for n in range(40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    reader, writer = pty.openpty()
    options = "backend=mlx", "task.path=rows.json", "trainer.eval_every=2"
    arguments = [sys.executable, "-m", "rlplug", "train", *toy, *options]
    environment = without_torch() | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(arguments, stderr=writer, cwd=tmp_path, env=environment) as process:
        os.close(writer)
        screen = b""
        with open(reader, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with an error.
            while chunk := terminal.read(4096):
                screen += chunk
    shown = screen.decode()
    assert process.returncode == 0
    assert all(part in shown for part in ("━", "2/2", "reward 0.", " left", "eval/reward", "[red]", r"\x1b[2J"))
    assert "\x1b[2J" not in shown


IDEAS = """
from dataclasses import dataclass
import rlplug

@dataclass
class MyLoss(rlplug.Loss):
    factor: float = 1.0

    def compute(self, inputs, xp):
        return rlplug.LossOutput(-inputs.advantages * inputs.logprobs, {"factor": inputs.mask * self.factor})

@dataclass
class Letters(rlplug.TaskSource):
    letters: str = "ab"

    def load(self):
        tasks = [rlplug.Task(letter, letter, letter) for letter in self.letters]
        return rlplug.Split(tasks[1:], tasks[:1])

@dataclass
class Constant(rlplug.Reward):
    value: float = 0.0

    def score(self, turn):
        return self.value
"""


def test_components_from_a_file_train_resume_evaluate_and_export_after_cd(toy, tmp_path, monkeypatch, capsys):
    (project := tmp_path / "project").mkdir()
    (project / "ideas.py").write_text(IDEAS)
    shutil.copytree(toy[0].partition("=")[2], project / "tiny")
    monkeypatch.chdir(project)
    own = "loss=ideas.py:MyLoss", "loss.factor=3", "task=ideas.py:Letters", "task.letters=abcdef", "model.name=tiny"
    own += "reward=ideas.py:Constant", "reward.constant.value=0.25"
    assert main(["train", *(x for x in toy if not x.startswith("task")), *own, f"run_dir={tmp_path}/run"]) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["train", "run_dir=run", "resume=true", "trainer.steps=3"]) == 0
    assert [row["factor"] for row in RunFolder(tmp_path / "run").metrics()] == [3, 3, 3]
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == main(["export", "run", "out"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/reward"] == 0.25

    (project / "ideas.py").write_text(IDEAS.replace("return self.value", "return 2 * self.value"))
    assert main(["train", "run_dir=run", "resume=true", "trainer.steps=4"]) == main(["eval", "run"]) == 1
    assert "accept_changes=true" in capsys.readouterr().err
    assert main(["eval", "run", "--json", "accept_changes=true"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/reward"] == 0.5


def test_a_users_own_hydra_app_trains(toy, tmp_path, monkeypatch):
    (tmp_path / "app.yaml").write_text("run_dir: ${hydra:runtime.output_dir}/run\ntask: {seed: '${seed}'}\nseed: 0")
    quiet = "hydra/job_logging=none", "hydra/hydra_logging=none"
    monkeypatch.setattr(sys, "argv", ["app.py", "seed=3", f"hydra.run.dir={tmp_path}/out", *quiet])

    @hydra.main(str(tmp_path), "app", version_base="1.3")
    def app(cfg):
        rlplug.train(cfg, *toy)

    app()
    folder = RunFolder(tmp_path / "out/run")
    assert (folder.info()["status"], folder.config()["task"]["seed"]) == ("finished", 3)


@pytest.mark.parametrize("place", [[], ["hydra.run.dir=out"]])
def test_a_dry_run_writes_nothing(toy, tmp_path, monkeypatch, capsys, place):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--dry-run", *toy, "tracker=wandb", *place]) == 0
    assert "dry run" in capsys.readouterr().err and not any(tmp_path.iterdir())
