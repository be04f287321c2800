"""`fork=CHECKPOINT`, and resuming with other options."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import tiny
from helpers import Echo, command, final_weights, quick_if, rollouts, saved_weights, timeless
from safetensors.numpy import load_file

import rlplug
from rlplug import RlplugError
from rlplug.runs.component_state import read_state
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import read_records, recorded_files
from rlplug.runs.task_file import TaskFile
from rlplug.training.best_checkpoint import find_best
from rlplug.training.checkpoints import checkpoints

KEEP_ALL = "trainer.checkpoint_every=1", "trainer.keep_checkpoints=9"
METHODS = {
    "grpo": ["loss.kl.coef=0.1", "loss.kl.target=0.001", "selector=recent", "trainer.schedule=cosine"],
    "ppo": ["algorithm=ppo", "model.lora.rank=2", "advantage.kl.target=0.001", "trainer.lr=0.01"],
    "sft": ["algorithm=sft", "reward=[]", "task.completion_key=answer"],
    "ema": ["algorithm=distill", "teacher=self", "teacher.weights=ema", "teacher.hint='{answer}'"],
    "muon": ["trainer.optimizer=muon"],
}


@pytest.fixture
def train(train):
    """Names the usual reward, since a fork would need an object again."""

    def run(*overrides, **settings):
        if not any(override.startswith("reward") for override in overrides):
            overrides += ("reward=helpers:Echo", "reward.echo.noise=0.1")
        return train(*overrides, **settings)

    return run


@pytest.fixture
def fork(tmp_path):
    """Forks a run at a step, with nothing but these overrides."""

    def run(parent, step, *overrides, **settings):
        settings.setdefault("run_dir", tmp_path / f"fork{len(list(tmp_path.glob('fork*')))}")
        return rlplug.train(*overrides, fork=parent.run_dir / f"checkpoints/step-{step:06d}", **settings)

    return run


def files_of(folder):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in folder.rglob("*")}


def tensors_of(result, step):
    """All the weights and optimiser states of a checkpoint."""
    folder = checkpoints(result.run_dir)[step]
    return {str(file.relative_to(folder)): load_file(file) for file in folder.rglob("*.safetensors")}


def assert_same_run(one, other):
    assert timeless(one.metrics) == timeless(other.metrics) and rollouts(one) == rollouts(other)
    last = int(one.metrics[-1]["step"])
    np.testing.assert_equal(tensors_of(one, last), tensors_of(other, last))


def prompts(result, evaluation=None, after=-1):
    files = [file for step, file in recorded_files(result.run_dir, evaluation).items() if step > after]
    return [str(turn["task"]["prompt"]) for file in files for turn in read_records(file, TaskFile(result.run_dir))]


def changes_of(result):
    return [(change["after_step"], change["options"]) for change in rlplug.load(result.run_dir).info["changes"]]


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        quick_if((method, name) in [("grpo", "mlx"), ("ppo", "torch"), ("ema", "torch")], method, f"backend={name}")
        for method in METHODS
        for name in ("torch", "mlx")
    ],
)
def test_a_fork_with_no_change_equals_its_parent(train, fork, method, backend):
    parent = train(backend, *METHODS[method], *KEEP_ALL, "trainer.steps=4", "trainer.eval_every=2", "eval.limit=2")
    before = files_of(parent.run_dir)
    forked = fork(parent, 2)
    assert_same_run(forked, parent)
    assert all(parent.series("grad_norm")) and changes_of(forked) == [(2, {})]
    assert files_of(parent.run_dir) == before and not list(forked.run_dir.glob(".*"))


def test_another_loss_differs_from_its_first_update_on_and_has_the_same_tasks(train, fork):
    parent = train(*KEEP_ALL, "trainer.steps=3", "trainer.minibatches=2")
    forked = fork(parent, 1, "loss=reinforce")
    assert forked.metrics[0] == parent.metrics[0] and prompts(forked) == prompts(parent)
    assert [turn["ids"] for turn in rollouts(forked, 2)] == [turn["ids"] for turn in rollouts(parent, 2)]
    np.testing.assert_equal(tensors_of(forked, 1), tensors_of(parent, 1))
    ours, theirs = (saved_weights(checkpoints(run.run_dir)[2] / "policies/default") for run in (forked, parent))
    assert not any(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert changes_of(forked)[0][1]["loss.type"] == {"was": "clipped", "now": "reinforce"}


@dataclass
class StopAtStart(rlplug.Tracker):
    @rlplug.hookimpl
    def rlplug_run_start(self):
        raise KeyboardInterrupt


def test_a_fork_needs_no_parent_from_its_start_on_and_can_be_forked(train, fork, tmp_path):
    parent = train(*KEEP_ALL, "trainer.steps=1", "trainer.eval_every=3", "eval.limit=2")
    change = "algorithm=ppo", "trainer.optimizer=sgd", "trainer.steps=3"  # A new critic, reference and optimiser.
    whole = fork(parent, 1, *change)
    with pytest.raises(KeyboardInterrupt):
        fork(parent, 1, *change, tracker=StopAtStart(), run_dir=tmp_path / "stopped")
    shutil.rmtree(parent.run_dir)
    resumed = fork(parent, 1, *change, tracker="none", run_dir=tmp_path / "stopped", resume=True)
    assert_same_run(resumed, whole)
    assert rlplug.evaluate(resumed.run_dir)["eval/reward"] == whole.metrics[-1]["eval/reward"]
    assert (rlplug.export(resumed.run_dir, tmp_path / "model") / "config.json").is_file()
    for step in (1, 2):
        assert_same_run(again := fork(whole, step), whole)
        assert [after_step for after_step, _ in changes_of(again)] == [1, step]


def test_a_new_reference_and_teacher_are_those_of_the_whole_run_and_of_the_fork(train, fork):
    parent = train(*KEEP_ALL, "trainer.steps=1", "model.lora.rank=2", "trainer.lr=0.01")
    with_kl = train("trainer.steps=2", "model.lora.rank=2", "trainer.lr=0.01", "loss.kl.coef=1e-30")
    forked = fork(parent, 1, "loss.kl.coef=0.1", "trainer.steps=2")
    assert forked.series("kl") == pytest.approx(with_kl.series("kl")[1:], rel=1e-3) and forked.series("kl")[0] > 0

    taught = tensors_of(fork(parent, 1, "advantage=sdpo", "trainer.steps=2"), 1)  # It suggests a moving average.
    np.testing.assert_equal(
        taught["copies/teacher/weights.safetensors"], taught["policies/default/weights.safetensors"]
    )


def test_models_from_the_parent_are_the_forks_own(train, fork, tmp_path):
    parent = train(*KEEP_ALL, "trainer.lr=0.01")
    before = files_of(parent.run_dir)
    options = f"model.reference={checkpoints(parent.run_dir)[1]}", "loss.kl.coef=0.1"
    with pytest.raises(RlplugError, match="Set it above 1"):
        fork(parent, 1, *options, "trainer.steps=1")
    assert not list(tmp_path.glob("fork*"))
    forked = fork(parent, 1, *options)
    assert forked.series("kl") == [pytest.approx(0, abs=1e-9)] and files_of(parent.run_dir) == before

    shutil.rmtree(parent.run_dir)
    again = fork(forked, 2, "trainer.steps=3")
    resumed = fork(parent, 1, *options, "trainer.steps=3", run_dir=forked.run_dir, resume=True)
    assert_same_run(again, resumed)
    assert changes_of(again)[-1] == (2, {})
    shutil.rmtree(forked.run_dir)
    assert rlplug.train("trainer.steps=4", run_dir=again.run_dir, resume=True).series("kl")[-1] > 0


@pytest.mark.slow
def test_regrading_leaves_out_a_set_that_the_fork_has_dropped(train, fork):
    sets = "eval.tasks.a=arithmetic", "eval.tasks.b=arithmetic", "eval.sets.b.reward=words", "eval.limit=1"
    parent = train(*KEEP_ALL, *sets, "trainer.steps=1", "trainer.eval_every=1")
    forked = fork(parent, 1, "~eval.tasks.b", "~eval.sets.b", "trainer.steps=2")
    rows = rlplug.evaluate_all(forked.run_dir, regrade=True)
    assert len(rows) == 3 and not any("eval/b/reward" in row for row in rows)


@dataclass
class Counting(rlplug.Reward):
    """Its state counts the steps, from `start` on."""

    start: int = 0
    scale: float = 1.0
    count: int = field(default=0, init=False)

    def setup(self, runtime):
        self.count = self.start

    def score_batch(self, turns, runtime):
        self.count += 1
        return [self.scale * sum(turn.ids) for turn in turns]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class OtherCounting(Counting):
    pass


def test_state_carries_over_unless_the_change_would_be_lost_or_the_state_wrong(train, fork):
    options = "selector=curriculum", "loss.kl.coef=0.1", "loss.kl.target=0.001", "trainer.steps=1"
    parent = train(*KEEP_ALL, *options, "reward=[]", "reward.mine=test_forks:Counting")
    was = read_state(checkpoints(parent.run_dir)[1])["components"]

    def states(*overrides, **settings):
        forked = fork(parent, 1, "trainer.steps=2", *overrides, **settings)
        return read_state(checkpoints(forked.run_dir)[1])["components"]

    assert was["loss.kl"]["adapted"] != 1 and was["selector"]["rates"]
    assert states("loss=gspo", "selector.floor=0.5") == was
    rescaled = states("reward.mine.scale=2", "loss.kl.target=null")
    assert rescaled == {"reward.mine": {"count": 1}, "selector": {"rates": {}, "draws": 0}, "loss.kl": {"adapted": 1}}
    assert states("reward.mine.start=7")["reward.mine"] == {"count": 7}
    assert states("reward.mine=test_forks:OtherCounting")["reward.mine"] == {"count": 0}


def test_a_setting_of_another_optimiser_takes_effect_beside_its_state(train, fork):
    parent = train(*KEEP_ALL, "trainer.optimizer=sgd", "trainer.optimizer.momentum=0.9", "trainer.lr=0.1")
    forked = fork(parent, 1, "trainer.weight_decay=0.5")
    start = saved_weights(checkpoints(parent.run_dir)[1] / "policies/default")
    ours, theirs = final_weights(forked), final_weights(parent)
    for name, weight in start.items():
        np.testing.assert_allclose(theirs[name] - ours[name], 0.1 * 0.5 * weight, atol=1e-6)


@pytest.mark.slow
def test_another_seed_samples_otherwise_from_the_same_random_start(fork, tmp_path):
    options = "experiment=cartpole", "backend=torch", "loss.kl.coef=0.1", "trainer.eval_every=0", "trainer.lr=0"
    parent = rlplug.train(*options, *KEEP_ALL, "trainer.steps=2", "generator.max_new_tokens=8", run_dir=tmp_path / "a")
    forked = fork(parent, 1, "seed=1")
    assert rollouts(forked, 2) != rollouts(parent, 2)
    assert rlplug.train("trainer.steps=3", run_dir=forked.run_dir, resume=True).series("kl") == [0, 0, 0]


def test_other_tasks_keep_trained_and_evaluated_rows_apart(train, fork, tmp_path):
    file = tiny.save_toy_task(tmp_path / "few.jsonl", rows=24)
    options = f"task.path={file}", "task.eval_fraction=0.3", "trainer.prompts_per_step=8", "trainer.eval_every=4"
    parent = train(*KEEP_ALL, *options, "generator.group_size=2")
    forked = fork(parent, 1, "task.seed=5", "task.eval_fraction=0.6", "trainer.steps=2")
    resumed = rlplug.train("trainer.steps=3", run_dir=forked.run_dir, resume=True)
    evaluated = set(prompts(resumed, "held_out", after=1))
    assert evaluated - set(prompts(parent, "held_out")) and not set(prompts(resumed)) & set(
        prompts(resumed, "held_out")
    )
    assert read_state(checkpoints(forked.run_dir)[1])["drawn"] == 0

    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(RlplugError, match=r"the tasks .*accept_changes=true"):
        fork(parent, 1, "loss=gspo")


def test_what_cannot_be_forked_is_refused(train, fork, tmp_path, model):
    parent = train(*KEEP_ALL, "trainer.steps=3", "trainer.keep_optimizer=latest")
    other_model = shutil.copytree(model(num_hidden_layers=1), tmp_path / "other")
    before = files_of(parent.run_dir)
    for step, overrides, message in [
        (3, [], "Set it above 3"),
        (3, ["trainer.steps=4", "trainer.token_budget=5"], "Set trainer.token_budget above"),
        (9, [], "no checkpoint of step 9, only of 1, 2, 3"),
        (2, [], "no longer has the optimiser's state"),
        (3, ["trainer.steps=4", "model.lora.rank=2"], "model.lora.rank: 0 -> 2.*model.name="),
        (3, ["trainer.steps=4", "backend=mlx"], "backend: torch -> mlx"),
        (3, ["trainer.steps=4", f"model.name={other_model}"], "cannot change these: model.name"),
    ]:
        with pytest.raises(RlplugError, match=message):
            fork(parent, step, *overrides)
    for settings, message in [
        ({"run_dir": parent.run_dir / "inner"}, "outside"),
        ({"run_dir": parent.run_dir, "resume": True}, "no fork of"),
    ]:
        with pytest.raises(RlplugError, match=message):
            fork(parent, 3, "trainer.steps=4", **settings)
    with pytest.raises(RlplugError, match="neither a run nor a checkpoint"):
        rlplug.train(fork=other_model)
    with pytest.raises(RlplugError, match="fork starts a training run"):
        rlplug.evaluate(fork=parent.run_dir)
    assert files_of(parent.run_dir) == before and not list(tmp_path.glob("fork*"))


def test_a_resumed_run_changes_its_rate_length_and_evaluation_as_a_fork_does(train, fork):
    parent = train(*KEEP_ALL, "trainer.eval_every=1", "eval.limit=2")
    first_part = train(*KEEP_ALL, "trainer.eval_every=1", "eval.limit=2", "trainer.steps=1")
    change = "trainer.lr=1e-4", "generator.max_new_tokens=3", "eval.limit=3", "eval.samples=2"
    with pytest.raises(RlplugError, match="has finished"):
        rlplug.train(*change, run_dir=parent.run_dir, resume=True)
    forked = fork(parent, 2, *change, "trainer.steps=3")
    resumed = rlplug.train(*change, "trainer.steps=3", run_dir=parent.run_dir, resume=True)
    assert_same_run(resumed, forked)
    assert resumed.series("lr") == [1e-3, 1e-3, 1e-4] and max(len(turn["ids"]) for turn in rollouts(resumed, 3)) == 3
    assert len(prompts(resumed, "held_out", after=2)) == 6
    ((step, options),) = changes_of(resumed)
    assert step == 2 and options.keys() == {item.partition("=")[0] for item in change}
    assert options["trainer.lr"] == {"was": 1e-3, "now": 1e-4}

    # A fork from before the change has the options of that time.
    assert_same_run(fork(resumed, 1), fork(first_part, 1, "trainer.steps=2"))
    # A change whose steps are lost is replaced, and not added to.
    shutil.rmtree(checkpoints(resumed.run_dir)[3])
    back = "trainer.lr=1e-5", "generator.max_new_tokens=6", "eval.limit=2", "eval.samples=1"
    again = rlplug.train(*back, "trainer.steps=4", run_dir=parent.run_dir, resume=True)
    assert changes_of(again) == [(2, {"trainer.lr": {"was": 1e-3, "now": 1e-5}})]


@dataclass
class ByStep(rlplug.Reward):
    """It falls from step to step."""

    offset: float = 0.0

    def score_batch(self, turns, runtime):
        return [self.offset - runtime.step] * len(turns)


@pytest.mark.parametrize(("change", "kept"), [("eval.reward.mine.offset=-9", [1, 3, 5]), ("trainer.lr=1e-4", [1, 5])])
def test_the_best_checkpoint_is_never_chosen_across_measures(train, change, kept):
    options = "trainer.checkpoint_every=1", "trainer.keep_checkpoints=1", "trainer.eval_every=1", "eval.limit=1"
    first = train(*options, "trainer.prompts_per_step=1", "eval.reward.mine=test_forks:ByStep")
    rlplug.train(change, "trainer.steps=5", run_dir=first.run_dir, resume=True)
    assert list(checkpoints(first.run_dir)) == kept
    assert find_best(RunFolder(first.run_dir))[1].step == kept[-2]


@pytest.mark.slow
def test_a_run_whose_evaluation_failed_resumes_with_another(train, fork, tmp_path):
    def failing(completions, trainer_state):
        if trainer_state.global_step == 2:
            raise MemoryError
        return [0.0] * len(completions)

    options = *KEEP_ALL, "trainer.steps=3", "trainer.eval_every=2"
    with pytest.raises(Exception, match=r"MemoryError|memory"):
        train(*options, eval={"reward": failing}, run_dir=tmp_path / "failed")
    whole = train(*options)
    failed = rlplug.load(tmp_path / "failed")
    for result in (
        fork(failed, 2, eval={"reward": {"echo": Echo(noise=0.1)}}),
        rlplug.train(run_dir=failed.run_dir, resume=True, eval={"reward": {"echo": Echo(noise=0.1)}}),
    ):
        assert timeless(result.metrics)[1:] == timeless(whole.metrics)[1:]
        assert rlplug.load(result.run_dir).info["changes"][0]["pending"]


@pytest.mark.slow
def test_a_sweep_forks_one_step_and_goes_on_without_its_parent(train, tmp_path):
    parent = train("reward=keyword", "reward.keyword.keywords=[a,b,c,d,e,f,g]", "trainer.eval_every=4", *KEEP_ALL)
    sweep = tmp_path / "sweep"
    arguments = "train", "-m", f"fork={parent.run_dir}", "algorithm=grpo,dr_grpo", "trainer.steps=4", f"run_dir={sweep}"
    assert (done := command(*arguments, "seed=0,1")).returncode == 0, done.stderr
    shutil.rmtree(parent.run_dir)
    assert (done := command(*arguments, "seed=0,1,2", "resume=true")).returncode == 0, done.stderr
    jobs = [rlplug.load(folder) for folder in sorted(sweep.glob("algorithm=*"))]
    assert [job.info["changes"][0]["after_step"] for job in jobs] == [2] * 6
    assert [job.config["loss"]["aggregation"] for job in jobs] == ["constant"] * 3 + ["sequence_mean"] * 3
    summary = rlplug.compare(sweep)
    assert summary["methods"][1]["difference"]["verdict"] == "too few seeds"
    assert any("From this one checkpoint of step 2" in note for note in summary["notes"])


KILLED = """
import os, pathlib, signal, sys
import rlplug
left = int(sys.argv[1])
def dying(real):
    def call(self, target):
        global left
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, target)
    return call
pathlib.Path.replace, pathlib.Path.rename = dying(pathlib.Path.replace), dying(pathlib.Path.rename)
import rlplug.api.run, rlplug.backends.torch.engine
for left in range(int(sys.argv[1])):
    if os.fork() == 0:
        rlplug.train(*sys.argv[3:], run_dir=f"{sys.argv[2]}/{left}")
        os._exit(0)
    assert os.wait()[1] == signal.SIGKILL
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has imported torch")
def test_a_fork_that_is_killed_at_any_point_of_its_start_resumes(train, fork, tmp_path):
    """Each file appears by a rename. The first 14 reach past the fork's first checkpoint."""
    parent = train("reward=keyword", "reward.keyword.keywords=[a,b,c,d,e,f,g]", "trainer.eval_every=1", *KEEP_ALL)
    before = files_of(parent.run_dir)
    overrides = f"fork={checkpoints(parent.run_dir)[1]}", "algorithm=ppo"
    whole = fork(parent, 1, "algorithm=ppo")
    subprocess.run([sys.executable, "-c", KILLED, "14", tmp_path / "killed", *overrides], check=True, env=os.environ)
    folders = sorted((tmp_path / "killed").iterdir())
    assert {bool(checkpoints(folder)) for folder in folders} == {False, True}
    for folder in folders:
        assert_same_run(rlplug.train(*overrides, run_dir=folder, resume=True), whole)
        assert len(json.loads((folder / "run.json").read_text())["changes"]) == 1 and not (folder / ".parent").exists()
    assert files_of(parent.run_dir) == before
