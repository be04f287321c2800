import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml
from helpers import command

from rlplug.cli import main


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
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["list", "losses"], "Did you mean loss?"),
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


def test_a_mistyped_hub_model_gets_the_nearest_name(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = command("train", "model.name=HuggingFaceTB/SmolLM2-135M-Instrct", env=offline, cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Did you mean HuggingFaceTB/SmolLM2-135M-Instruct" in done.stderr


def test_text_in_an_override_reaches_the_run_as_text(toy, tmp_path):
    text = r"a ${x} \${y} ${x^2} [bold]"
    assert main(["train", *toy, f"task.system='{text}'", f"run_dir={tmp_path}"]) == 0
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["task"]["system"] == text


def test_a_terminal_shows_a_bar_and_samples_as_text(toy, tmp_path):
    rows = [{"prompt": f"[red]{n}\x1b[2J", "answer": "a"} for n in range(9)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    reader, writer = pty.openpty()
    arguments = [sys.executable, "-m", "rlplug", "train", *toy, "task.path=rows.json", "trainer.eval_every=2"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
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
