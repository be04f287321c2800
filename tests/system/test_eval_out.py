"""`rlplug eval --out`: what it keeps, how it continues, and grading it again."""

import html
import json
import os
import shutil
import signal
from dataclasses import dataclass
from urllib.request import urlopen

import pytest
from helpers import command, quick_if, timeless
from viewing import viewer_in_thread

import rlplug
from rlplug import RlplugError
from rlplug.backends.causal_lm import CausalLM
from rlplug.cli import main
from rlplug.runs.folder import RunFolder

SAVED = "trainer.checkpoint_every=1", "reward=length", "reward.length.target=1"
PARTS = """
import os, signal, zlib
from dataclasses import dataclass
import rlplug

def stop_at(place):
    if os.environ.get("KILL_AT") == place:
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("FAIL_AT") == place:
        raise KeyboardInterrupt
    with open(os.environ.get("CALLS", os.devnull), "a") as log:
        log.write(place + "\\n")

@dataclass
class Counting:
    def setup(self, runtime): self.calls = 0
    def state_dict(self): return {"calls": self.calls}
    def load_state_dict(self, state): self.calls = state["calls"]

@dataclass
class TwoTurns(Counting, rlplug.Generator):
    '''Scores its first turns itself, blames some, and logs a mean. Its hook samples again.'''
    def variant(self, episodes, temperature):
        other = super().variant(episodes, temperature)
        other.original = self
        return other

    def generate(self, tasks, runtime):
        self.original.calls += 1
        stop_at(f"sample {self.original.calls}")
        requests = [rlplug.Request(task, runtime.encode(task.prompt), self.sampling, graded=False) for task in tasks]
        first = runtime.sample([request for request in requests for _ in range(self.group_size)])
        second = runtime.sample([rlplug.Request(x.task, [*x.prompt_ids, *x.ids, 9], self.sampling, x) for x in first])
        for turn in first:
            turn.rewards["own"] = turn.ids[0] / 100
            turn.info["call"] = self.original.calls
            turn.at_fault = turn.ids[0] % 7 == 0
            runtime.log("first_token", turn.ids[0])
        return [rlplug.Group(task, [x for x in first + second if x.task is task]) for task in tasks]

    @rlplug.hookimpl
    def rlplug_evaluation(self, runtime, groups):
        (again,) = runtime.sample([rlplug.Request(groups[0].task, [5], self.sampling)])
        runtime.log("again", sum(again.ids))

@dataclass
class Hash(Counting, rlplug.Reward):
    salt: int = 0
    def score_batch(self, turns, runtime):
        self.calls += 1
        stop_at(f"grade {self.calls}")
        for turn in turns:
            turn.info[f"salt {self.salt}"] = True
            turn.correct = True if (sum(turn.ids) + self.salt) % 2 else turn.correct
        return [zlib.crc32(bytes([self.salt, self.calls, *turn.ids])) % 100 / 200 for turn in turns]
"""


@pytest.fixture
def options(toy, toy_file, tmp_path):
    """A model's evaluation on two sets, each of three batches, with components that have state."""
    (parts := tmp_path / "parts.py").write_text(PARTS)
    sets = [f"eval.tasks.{name}{option}" for name in "ab" for option in ("=file", f".path={toy_file}")]
    own = f"generator={parts}:TwoTurns", f"reward.mine={parts}:Hash"
    return [*toy, *sets, *own, "eval.limit=5", "eval.samples=2", "eval.max_new_tokens=4", "eval.top_p=0.9"]


def evaluate(options, out, *more):
    return rlplug.evaluate(*options, *more, out=out, save_every=4)


def interrupt(options, out, place, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("FAIL_AT", place)
        evaluate(options, out)


def content(folder):
    """All that a folder holds, but for times."""
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return files | {"metrics.jsonl": timeless(map(json.loads, files["metrics.jsonl"].splitlines()))}


@pytest.mark.parametrize(
    ("framework", "kills"),
    [
        ("mlx", ["sample 6"]),
        quick_if(False, "torch", ["sample 1", "sample 3", "grade 1", "sample 5", "grade 2"]),
    ],
)
def test_an_evaluation_that_is_killed_and_continued_equals_one_that_was_not(
    options, tmp_path, monkeypatch, without_torch, framework, kills
):
    options.append(f"backend={framework}")
    environment = without_torch() if framework == "mlx" else os.environ
    out = tmp_path / "killed"
    for place in kills:
        killed = command("eval", *options, "--out", out, "--save-every", 4, env={**environment, "KILL_AT": place})
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert rlplug.load(out).info["status"] == "running"
    whole = evaluate(options, tmp_path / "whole")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    assert timeless([evaluate(options, out)]) == timeless([whole])
    assert content(out) == content(tmp_path / "whole") and not (out / "progress").exists()
    redone = ["sample 6", "grade 2"] if framework == "mlx" else ["grade 2"]
    assert (tmp_path / "calls").read_text().splitlines() == redone


def test_it_continues_only_under_the_same_settings_weights_and_tasks(options, model, toy_file, tmp_path, monkeypatch):
    weights = shutil.copytree(model(), tmp_path / "model")
    rows = shutil.copy(toy_file, tmp_path / "rows.jsonl")
    options += [f"model.name={weights}", f"eval.tasks.b.path={rows}"]
    out = tmp_path / "out"
    interrupt(options, out, "sample 2", monkeypatch)
    before = content(out)
    assert rlplug.load(out).info["status"] == "interrupted"
    for change in ("eval.top_p=0.8", "seed=1", "reward.mine.salt=1"):
        with pytest.raises(RlplugError, match=f"under other settings .{change.partition('=')[0]}"):
            evaluate(options, out, change)
    with pytest.raises(RlplugError, match="under other settings"):
        evaluate(options, out, "eval.top_p=0.8", "accept_changes=true")
    rows.write_text(toy_file.read_text().replace('"prompt": "', '"prompt": "1'))
    with pytest.raises(RlplugError, match=r"on other tasks .eval/b"):
        evaluate(options, out)
    shutil.copy(model(seed=1) / "model.safetensors", weights)
    with pytest.raises(RlplugError, match=r"model\.safetensors"):
        evaluate(options, out)
    assert content(out) == before


@pytest.mark.slow
def test_a_mended_reward_grades_what_was_sampled_before_it_failed(options, tmp_path, monkeypatch):
    interrupt(options, tmp_path / "out", "grade 2", monkeypatch)
    expected = evaluate(options, tmp_path / "whole", "reward.mine.salt=1")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    mended = evaluate(options, tmp_path / "out", "reward.mine.salt=1", "accept_changes=true")
    assert timeless([mended]) == timeless([expected])
    assert (tmp_path / "calls").read_text().splitlines() == ["grade 1", "grade 2"]


def test_regrading_equals_an_evaluation_with_that_reward_and_loads_no_model(options, tmp_path, monkeypatch):
    first = evaluate(options, tmp_path / "first")
    expected = evaluate(options, tmp_path / "expected", "reward.mine.salt=1")
    before = content(tmp_path / "first")
    monkeypatch.delattr(CausalLM, "load")
    regraded = rlplug.evaluate(tmp_path / "first", "reward.mine.salt=1", regrade=True, out=tmp_path / "regraded")
    assert timeless([regraded]) == [{name: expected[name] for name in timeless([regraded])[0]}]
    assert regraded["eval/reward"] != first["eval/reward"] and "eval/b/pass@2_stderr" in regraded
    for file in ("eval/a/step-000000.jsonl", "eval/b/step-000000.jsonl"):
        assert content(tmp_path / "regraded")[file] == content(tmp_path / "expected")[file]
    assert rlplug.load(tmp_path / "regraded").config == rlplug.load(tmp_path / "expected").config
    assert content(tmp_path / "first") == before
    with pytest.raises(RlplugError, match=r"eval\.top_p cannot change"):
        rlplug.evaluate(tmp_path / "first", "eval.top_p=0.5", regrade=True)


@pytest.mark.slow
def test_a_runs_own_evaluations_are_regraded_into_a_curve(train, tmp_path):
    result = train(*SAVED, "trainer.eval_every=1", "eval.limit=3", "eval.reward=words")
    rows = rlplug.evaluate_all(result.run_dir, "eval.reward.words.min=0", regrade=True, out=tmp_path / "out")
    assert [(row["step"], row["eval/reward"]) for row in rows] == [(0, 1), (1, 1), (2, 1)]
    assert result.series("eval/reward") == [0, 0, 0]
    assert list(rlplug.load(tmp_path / "out").metrics["step"]) == [0, 1, 2]
    with pytest.raises(RlplugError, match=r"reward\.length grades none .* eval\.reward\.words"):
        rlplug.evaluate(result.run_dir, "reward.length.target=2", regrade=True)


def test_a_runs_checkpoints_make_one_folder_that_repeats_its_own_evaluation(train, tmp_path, capsys):
    result = train(*SAVED, "trainer.eval_every=1", "eval.limit=3", "eval.samples=2")
    first, last = map(str, sorted(result.run_dir.glob("checkpoints/*")))
    out = tmp_path / "out"
    assert main(["eval", last, "--out", str(out), "--save-every", "2"]) == 0
    row, took = result.metrics[-1], RunFolder(out).metrics()[0]["eval/time/sample"]
    assert f"{row['eval/reward']:.4g} ± {row['eval/reward_stderr']:.2g}" in capsys.readouterr().out
    assert main(["eval", last, "eval.samples=2", first, "--out", str(out), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [each["step"] for each in results] == [1, 2] and results[1]["eval/time/sample"] == took
    kept, run = rlplug.load(out), rlplug.load(result.run_dir)
    assert list(kept.metrics["eval/reward"]) == result.series("eval/reward")[1:]
    assert list(kept.rollouts["text"]) == list(run.turns([1, 2], "held_out")["text"])
    with viewer_in_thread(out) as address:

        def page(path):
            with urlopen(f"{address}/{path}") as response:
                return html.unescape(response.read().decode())

        assert "evaluation of step 1, 2" in page("") and "<td>eval/pass@2</td>" in page("")
        assert "/step?set=held_out&step=2" in page("") and kept.rollouts["task_id"][0] in page("search")
        assert (
            json.loads(urlopen(f"{address}/live").read())["panels"][0]["lines"][0]["values"]
            == result.series("eval/reward")[1:]
        )
        assert page("group?set=held_out&step=2&group=1") and page("leads")

    other = train(*SAVED, "trainer.eval_every=1", "eval.limit=3", "eval.samples=2", "trainer.steps=3", "trainer.lr=0.1")
    for checkpoint in other.run_dir.glob("checkpoints/step-00000[23]"):
        with pytest.raises(RlplugError, match="of other weights"):
            rlplug.evaluate(checkpoint, out=out)
    with pytest.raises(RlplugError, match="is not the evaluation of one run"):
        rlplug.evaluate(result.run_dir, out=other.run_dir)
    with pytest.raises(RlplugError, match="is an evaluation"):
        rlplug.evaluate(out)
    with pytest.raises(RlplugError, match="is an evaluation"):
        rlplug.train(run_dir=out, resume=True)


def test_compare_pools_an_evaluation_with_no_other_weights_and_takes_its_seed_from_the_run(train, toy, tmp_path):
    run = train(*SAVED, "eval.limit=2", "seed=3").run_dir
    rlplug.evaluate(run, "seed=4", out=tmp_path / "evals/last")
    rlplug.evaluate(run / "checkpoints/step-000001", out=tmp_path / "evals/earlier")
    rlplug.evaluate(*toy, *SAVED, "eval.limit=2", "task.eval_fraction=0.1", "seed=3", out=tmp_path / "evals/base")
    summary = rlplug.compare(tmp_path / "evals")
    by_label = {method["label"]: list(method["finals"]) for method in summary["methods"]}
    assert by_label == {f"checkpoint={step}": ["3"] for step in ("last", 1, "none")}
    assert all("too few seeds" in verdict for verdict in summary["verdicts"])


@dataclass
class Ids(rlplug.Reward):
    def score(self, turn):
        return sum(turn.ids) / 100


@pytest.mark.slow
def test_compare_takes_evaluations_for_the_runs_that_they_measure(train, tmp_path):
    runs, evals = tmp_path / "runs", tmp_path / "evals"
    small = "trainer.steps=1", "trainer.prompts_per_step=1", "eval.limit=2"
    for length in (2, 3):
        for seed in (0, 1):
            options = f"generator.max_new_tokens={length}", f"seed={seed}"
            train(*small, *options, reward=Ids(), run_dir=runs / f"{length}/{seed}")
    rlplug.evaluate_all(runs, "generator.max_new_tokens=5", "seed=7", reward=Ids(), out=evals)
    rlplug.evaluate(runs / "2/0", "generator.max_new_tokens=5", "seed=8", reward=Ids(), out=evals / "again")
    rlplug.evaluate(runs / "2/0", reward=Ids(), out=tmp_path / "shorter")
    shutil.rmtree(runs)

    summary = rlplug.compare(evals, html=tmp_path / "page.html")
    by_label = {method["label"]: list(method["finals"]) for method in summary["methods"]}
    assert by_label == {f"trained_with.generator.max_new_tokens={length}": ["0", "1"] for length in (2, 3)}
    assert "too few seeds" in summary["verdicts"][0] and all(method["tokens"] for method in summary["methods"])
    assert "one eval.max_new_tokens" in rlplug.compare(evals / "3", tmp_path / "shorter")["verdicts"][0]
    assert "Compare the runs themselves" in rlplug.compare(evals, metric="reward/mean")["verdicts"][0]
