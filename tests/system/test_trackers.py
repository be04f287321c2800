"""Several trackers at once. What they wrote is read back by TensorBoard's and MLflow's own clients."""

import json
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from html import unescape
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from helpers import Echo, command, wandb_runs

import rlplug
from rlplug import RlplugError
from rlplug.builtin.trackers.mlflow_run import valid_key
from rlplug.testing import assert_conforms

HOSTILE = "a\n```\n# b <script>c</script> ![d](e)\n`\0```\n`\x02```\n\n| f |\n|---|\n**g**"
SECRET = "hunter2-0123456789abcdef"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One for all the tests, since MLflow takes seconds to create its tables."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def tensorboard_of(run_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sizes = {"scalars": 0, "tensors": 0}  # Keeps all.
    return EventAccumulator(str(run_dir / "tensorboard"), sizes, purge_orphaned_data=False).Reload()


def mlflow_of(run_dir, store):
    from mlflow import MlflowClient

    client = MlflowClient(store)
    return client, client.get_run((run_dir / "mlflow/run-id").read_text())


def assert_both_have_just_these(rows, run_dir, store):
    """Each value once, at its step, and nothing else."""
    series = {}
    for row in rows:
        for name, value in row.items():
            series.setdefault(name, []).append((row["step"], value))
    print(f"{len(series)} metrics, {sum(map(len, series.values()))} values")

    events = tensorboard_of(run_dir)
    found = {name: [(x.step, x.value) for x in events.Scalars(name)] for name in events.Tags()["scalars"]}
    expected = {name: [(step, np.float32(value)) for step, value in series[name]] for name in series.keys() - {"step"}}
    assert found == expected

    client, run = mlflow_of(run_dir, store)
    found = {}
    for key in run.data.metrics:
        found[key] = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, key))
    assert found == {valid_key(name): values for name, values in series.items()}
    assert run.info.status == "FINISHED"


def completion_steps(run_dir, store):
    """In TensorBoard, and in MLflow."""
    client, run = mlflow_of(run_dir, store)
    files = client.list_artifacts(run.info.run_id, "completions")
    in_tensorboard = [event.step for event in tensorboard_of(run_dir).Tensors("completions/held_out")]
    return in_tensorboard, sorted(int(file.path[-11:-5]) for file in files)


@dataclass
class Talkative(Echo):
    def score(self, turn):
        turn.text += HOSTILE + SECRET
        return super().score(turn)


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.seen = set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.seen.add(tag)


def test_they_get_the_metrics_config_and_completions_and_follow_a_resume(train, store, monkeypatch):
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    monkeypatch.setenv("SOME_API_KEY", SECRET)
    options = "trainer.eval_every=1", "eval.limit=2", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=9"
    folder = train(*options, "trainer.steps=1", reward=Talkative(noise=0.1)).run_dir

    def resume(*overrides):
        return train("resume=true", *options, *overrides, reward=Talkative(noise=0.1), run_dir=folder).metrics

    # They are added to a run that began without them.
    rows = resume("tracker=[tensorboard,mlflow]", f"tracker.mlflow.uri={store}", "trainer.steps=3")
    assert_both_have_just_these(rows, folder, store)
    client, first = mlflow_of(folder, store)
    assert "eval/pass_at_1" in first.data.metrics and first.info.run_name == folder.name
    assert first.data.params["trainer.lr"] == "0.001" and "packages.torch" in first.data.params
    turn = rlplug.load(folder).turns([3], "held_out").iloc[0]
    table = client.load_table(first.info.experiment_id, "completions/step-000003.json", [first.info.run_id])
    assert table.iloc[0][["set", "completion", "reward"]].tolist() == ["held_out", turn["text"], turn["reward"]]
    assert turn["text"].endswith(HOSTILE + "***")

    events = tensorboard_of(folder)
    shown = markdown_to_safe_html(events.Tensors("completions/held_out")[-1].tensor_proto.string_val[0])
    assert Tags(shown).seen == {"hr", "p", "pre", "code"}
    assert "<script>c</script> ![d](e)" in unescape(shown) and turn["prompt"] in unescape(shown)
    (config,) = events.Tensors("config")
    assert yaml.safe_load(config.tensor_proto.string_val[0].decode().strip("`"))["trainer"]["lr"] == 1e-3
    (content,) = events.PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(content).hparams["trainer.lr"].number_value == 1e-3
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    # The stored config has the list. A run that only goes on keeps its MLflow run.
    assert_both_have_just_these(resume("trainer.steps=4"), folder, store)
    _, second = mlflow_of(folder, store)
    assert second.info.run_id == first.info.run_id and second.data.tags["resumed.trainer.steps"] == "4"

    # Steps 3 and 4 are taken again, and this time not evaluated.
    for step in (3, 4):
        shutil.rmtree(folder / f"checkpoints/step-{step:06d}")
    (file,) = (folder / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes()[:-7])
    assert_both_have_just_these(resume("trainer.steps=5", "trainer.eval_every=5"), folder, store)
    assert completion_steps(folder, store) == ([2, 5], [2, 5])
    _, third = mlflow_of(folder, store)
    assert third.data.tags["replaces"] == first.info.run_id
    assert client.get_run(first.info.run_id).info.lifecycle_stage == "deleted"


@pytest.mark.slow
def test_a_copy_of_a_run_leaves_the_originals_mlflow_run_alone_and_a_moved_one_keeps_it(train, store, tmp_path):
    options = "trainer.checkpoint_every=1", "trainer.keep_checkpoints=9"
    original = train(*options, "tracker=[tensorboard,mlflow]", f"tracker.uri={store}")
    run_id = mlflow_of(original.run_dir, store)[1].info.run_id
    copy = shutil.copytree(original.run_dir, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/step-000002")
    assert_both_have_just_these(train("resume=true", "trainer.steps=3", run_dir=copy).metrics, copy, store)
    assert_both_have_just_these(original.metrics, original.run_dir, store)

    moved = original.run_dir.rename(tmp_path / "moved")
    train("resume=true", "trainer.steps=3", run_dir=moved)
    assert mlflow_of(moved, store)[1].info.run_id == run_id


@dataclass
class Tally(rlplug.Tracker):
    steps: int = field(default=0, init=False)

    def rlplug_step_end(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_trackers_state_follows_it_into_a_list_and_out_and_goes_to_no_other(train):
    options = "trainer.eval_every=0", "trainer.checkpoint_every=1"
    folder = train(*options, "trainer.steps=1", tracker=Tally()).run_dir
    listed = Tally()
    train(*options, "resume=true", "trainer.steps=2", tracker=[Listener(), listed], run_dir=folder)
    alone = Tally()
    train(*options, "resume=true", "trainer.steps=3", tracker=alone, run_dir=folder)
    assert (listed.steps, alone.steps) == (2, 3)
    train(*options, "resume=true", "trainer.steps=4", tracker=Listener(), run_dir=folder)


def test_mlflow_takes_any_name_and_keeps_names_apart():
    from mlflow.utils.validation import _validate_metric_name

    names = ["a(b)", "a[b]", "a//b", "/a", "a/", "../a", "..a", ".", "a/./b", "é@1", "a\n", "x" * 300, "x" * 301]
    for name in names:
        _validate_metric_name(valid_key(name))
    assert len(set(map(valid_key, names))) == len(names)


@dataclass
class Listener(rlplug.Tracker):
    """Its methods lack `@hookimpl`, which is easily forgotten."""

    fails: bool = False
    events: list = field(default_factory=list, init=False)

    def hear(self, event):
        self.events.append(event)
        if self.fails:
            raise ConnectionError(f"no answer to {SECRET}")

    def rlplug_run_start(self):
        self.hear("start")

    def rlplug_evaluation(self, name):
        self.hear(name)

    def rlplug_step_end(self, metrics):
        self.hear(metrics["step"])

    def rlplug_run_end(self, status):
        self.hear(status)

    def close(self):
        self.hear("close")


@pytest.mark.tracker_faults
def test_a_failing_tracker_costs_neither_the_run_nor_the_others(train, caplog, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", SECRET)
    trackers = {"a": Listener(), "b": Listener(fails=True), "c": Listener()}
    assert len(train("trainer.eval_every=2", "eval.limit=1", tracker=trackers).metrics) == 3
    for tracker in trackers.values():
        assert tracker.events == ["start", "held_out", 0, 1, "held_out", 2, "finished", "close"]
    assert caplog.text.count("failed in rlplug_step_end. The run goes on") == 1
    assert "failed in rlplug_step_end 3 times" in caplog.text and SECRET not in caplog.text


@pytest.mark.tracker_faults
def test_the_conformance_kit_still_sees_a_trackers_error():
    with pytest.raises(AssertionError, match="no answer"):
        assert_conforms(Listener(fails=True))


def test_a_missing_client_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(RlplugError, match=r"pip install '\.\[tensorboard\]'"):
        rlplug.configure("tracker=[wandb,tensorboard]")


@pytest.mark.slow
def test_a_silent_mlflow_server_holds_up_nothing_and_a_resume_sends_the_rest(train, store, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # So that its thread ends with the server.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        folder = train("tracker=[mlflow,tensorboard]", f"tracker.uri={uri}", "tracker.timeout=0.5").run_dir
    assert "lacks the run's end and 2 steps" in caplog.text
    rows = train("resume=true", "trainer.steps=3", f"tracker.uri={store}", "tracker.timeout=60", run_dir=folder).metrics
    assert_both_have_just_these(rows, folder, store)


@pytest.mark.slow
def test_mlflow_gets_all_after_a_fault_in_the_middle(train, store, monkeypatch, caplog):
    from mlflow import MlflowClient

    log_batch = MlflowClient.log_batch
    faults = [ConnectionError("the answer was lost")]

    def losing_an_answer(self, run_id, **content):
        log_batch(self, run_id, **content)
        if faults and "metrics" in content:
            raise faults.pop()

    monkeypatch.setattr(MlflowClient, "log_batch", losing_an_answer)
    result = train("tracker=[mlflow,tensorboard]", f"tracker.uri={store}")
    assert "the answer was lost" in caplog.text
    assert_both_have_just_these(result.metrics, result.run_dir, store)


KILLER = """
import os, signal, time
from pathlib import Path
import mlflow
import rlplug

class Killer(rlplug.Tracker):
    @rlplug.hookimpl(trylast=True)
    def rlplug_step_end(self, runtime):
        if runtime.step == 5 and not Path("killed").exists():
            Path("killed").touch()
            id_file = runtime.run_dir / "mlflow/run-id"
            while not id_file.exists() or mlflow.get_run(id_file.read_text()).data.metrics.get("step") != 5:
                time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_after_a_kill_no_step_is_stale_or_there_twice(toy, tmp_path, without_torch):
    """With MLflow's default store, and from the command line."""
    (tmp_path / "killer.py").write_text(KILLER)
    options = [*toy, "backend=mlx", "tracker=[wandb,tensorboard,mlflow,killer.py:Killer]", "run_dir=out"]
    options += ["trainer.steps=6", "trainer.checkpoint_every=3", "trainer.eval_every=2", "eval.limit=2"]
    place = {"cwd": tmp_path, "env": without_torch()}
    done = command("train", *options, **place)
    assert done.returncode == -signal.SIGKILL, done.stderr
    (tmp_path / "killer.py").write_text(KILLER + "\n# A tracker may be edited before the run resumes.\n")
    done = command("train", "run_dir=out", "resume=true", "trainer.eval_every=5", **place)
    assert done.returncode == 0 and "Resumed after step 3" in done.stderr and "MLflow failed" not in done.stderr

    folder, store = tmp_path / "out", f"sqlite:///{tmp_path}/mlflow.db"
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert_both_have_just_these(rows, folder, store)
    assert completion_steps(folder, store) == ([0, 2, 5, 6], [0, 2, 5, 6])
    client, run = mlflow_of(folder, store)
    assert len(client.search_runs([run.info.experiment_id])) == 1
    for entry, row in zip(wandb_runs(folder)[-1]["history"], rows[4:], strict=True):
        assert {name: entry["item"][name] for name in row} == pytest.approx(row)


@pytest.mark.slow
def test_parallel_runs_share_a_new_local_store(toy, tmp_path, without_torch):
    def train(name):
        options = "backend=mlx", "tracker=[tensorboard,mlflow]", f"run_dir={name}"
        return command("train", *toy, *options, cwd=tmp_path, env=without_torch())

    with ThreadPoolExecutor() as threads:
        for name, done in zip("ab", threads.map(train, "ab"), strict=True):
            assert done.returncode == 0 and "warning: MLflow" not in done.stderr, done.stderr
            rows = list(map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines()))
            assert_both_have_just_these(rows, tmp_path / name, f"sqlite:///{tmp_path}/mlflow.db")
