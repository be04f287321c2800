"""What several test modules share."""

import json
import subprocess
import sys
import sysconfig
import venv
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import rlplug
from rlplug import Group, Request, Sampling, Stop, Task
from rlplug.backends.tensor_files import TensorFiles
from rlplug.runs.records import read_records
from rlplug.runs.task_file import TaskFile
from rlplug.training.loop import score
from rlplug.training.metrics import Metrics
from rlplug.training.update import update

ROOT = Path(__file__).parents[1]
TASK = Task("task", "prompt", "42")


@dataclass
class Echo(rlplug.Reward):
    """The share of a full-length reply that repeats the answer's letter."""

    noise: float = 0.0

    def score(self, turn):
        jitter = zlib.crc32(bytes(turn.ids)) % 1000 / 1000
        return turn.text.count(turn.task.answer) / turn.sampling.max_new_tokens + self.noise * jitter


class Opening(rlplug.Reward):
    """How many of the reply's first two letters are the prompt's last."""

    def score(self, turn):
        return turn.text[:2].count(turn.task.answer) / 2


def quick_if(condition, *values):
    return pytest.param(*values, marks=() if condition else pytest.mark.slow)


def make_turn(ids=(5,), prompt=(1, 4), text="", task=TASK, stop=Stop.END, temperature=1.0, **fields):
    turn = Request(task, list(prompt), Sampling(temperature=temperature)).reply(
        list(ids), [-1.0] * len(ids), text, stop
    )
    for name, value in fields.items():
        setattr(turn, name, value)
    if "advantages" in fields:
        turn.advantages = np.broadcast_to(np.asarray(turn.advantages, float), len(turn.ids))
    return turn


def make_group(rewards, lengths=None):
    lengths = lengths or [1] * len(rewards)
    return Group(TASK, [make_turn([5] * n, reward=reward) for reward, n in zip(rewards, lengths, strict=True)])


def forest(seed=0, temperature=0.7):
    """Turns that share a system prompt, prompts, whole replies and earlier turns, with unequal lengths."""
    rng = np.random.default_rng(seed)

    def tokens(low, high):
        return rng.integers(4, 48, rng.integers(low, high)).tolist()

    system, groups = tokens(5, 9), []
    for prompt in (system + tokens(2, 9), system + tokens(2, 9), system, tokens(1, 2)):
        replies = [tokens(1, 12) for _ in range(3)]
        replies += [replies[0], replies[1][:1] + tokens(2, 4)]
        turns = [make_turn(ids, prompt, temperature=temperature) for ids in replies]
        turns += [
            make_turn(tokens(1, 6), prompt + replies[2] + [9], parent=turns[2], temperature=1.0) for _ in range(2)
        ]
        for turn in turns:
            turn.advantages = rng.normal(size=len(turn.ids))
        groups.append(Group(TASK, turns))
    return groups


def turns_of(groups):
    return [turn for group in groups for turn in group.turns]


def update_with(runtime, groups, apply=False):
    """Runs the real update. Returns its unclipped gradient and its metrics; the weights move only with `apply`."""
    optimizer, metrics, seen = runtime.policy("default").optimizer, Metrics(), []
    real = optimizer.step
    optimizer.step = lambda *args: (seen.append(optimizer.gradients()), apply and real(*args))
    try:
        score(turns_of(groups), runtime)
        update(groups, runtime, metrics)
    finally:
        del optimizer.step
    if not apply:
        runtime.policy("default").version = 0
    return seen[0] if seen else None, metrics.take()


def flat_scores(runtime, turns, output="logprobs", **options):
    scores = runtime.score(turns, **options)[output]
    return np.concatenate([scores[turn] for turn in turns])


def assert_close(actual, expected, tolerance=1e-4):
    """Each named array, relative to its own size. One that is zero in theory is measured against the whole."""
    assert actual.keys() == expected.keys()
    whole = np.sqrt(sum(np.square(value, dtype=float).sum() for value in expected.values()))
    assert whole > 0
    for name, value in expected.items():
        error = np.linalg.norm((actual[name] - value).astype(float))
        size = np.linalg.norm(value.astype(float))
        assert error <= tolerance * (size if size > 1e-5 * whole else 1e-2 * whole), name


def final_weights(result, learner="policies/default"):
    return saved_weights(max(result.run_dir.glob("checkpoints/step-*")) / learner)


def saved_weights(folder):
    files = TensorFiles(folder, "weights", "numpy")
    return {name: np.concatenate(parts) if len(parts := files.parts(name)) > 1 else parts[0] for name in files.shapes}


def rollouts(result, step=None):
    pattern = "step-*.jsonl" if step is None else f"step-{step:06d}.jsonl"
    files = sorted((result.run_dir / "rollouts").glob(pattern))
    return [record for file in files for record in read_records(file, TaskFile(result.run_dir))]


def timeless(rows):
    return [{k: v for k, v in row.items() if "time/" not in k and not k.startswith("memory/")} for row in rows]


def command(*arguments, **options):
    """Runs the real `rlplug` command in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "rlplug", *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def assert_resumes_exactly(train, *overrides):
    """A run that stops after two of four steps ends like one that does not. Returns the latter."""
    whole, first = train(*overrides, "trainer.steps=4"), train(*overrides, "trainer.steps=2")
    resumed = train(*overrides, "trainer.steps=4", "resume=true", run_dir=first.run_dir)
    assert timeless(resumed.metrics) == timeless(whole.metrics)
    assert rollouts(resumed) == rollouts(whole)
    last = max(whole.run_dir.glob("checkpoints/step-*"))
    for learner in (str(folder.relative_to(last)) for folder in last.glob("*/*")):
        np.testing.assert_equal(final_weights(resumed, learner), final_weights(whole, learner))
    return whole


def run(*arguments, **options):
    """The output of a program that must succeed."""
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip_install(*arguments, python=sys.executable):
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *arguments)


def borrowing_environment(folder):
    """A new virtual environment with this one's packages, except the plugins. Returns its Python."""
    venv.create(folder, symlinks=True)
    site, plugins = next(folder.glob("lib/*/site-packages")), [x.name for x in ROOT.glob("plugins/*/rlplug_*")]
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name != "__pycache__" and not any(name in entry.name for name in plugins):
            (site / entry.name).symlink_to(entry)
    return folder / "bin/python"


def wandb_runs(run_dir):
    """What W&B itself reads back from each offline start: its last record of each type, and all its history."""
    runs = []
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        records = list(
            map(json.loads, run(sys.executable, "-m", "wandb", "leet", "inspect", "--json", file).splitlines())
        )
        history = [record["history"] for record in records if record["type"] == "history"]
        first_run = next((record["run"] for record in records if record["type"] == "run"), None)
        if first_run is None:  # The client was killed before it had written anything.
            continue
        runs.append(
            {x["type"]: x.get(x["type"]) for x in records} | {"run": first_run, "history": history, "file": file}
        )
    return runs
