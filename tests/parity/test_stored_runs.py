"""Runs as releases stored them. Never write them again: every later version must open them as they are.

In `stored/`, each `format-N` holds a tiny Llama, its rows, and runs of two steps. `torch-dialogue-lora` there is by
41c6e63, with options that are gone. 94d89b6 wrote `format-1-families`, whose models have a vision tower or experts, and
`first-reader`, a run of the model in `format-1` on rows that are read differently today.

`expected.json` has what the writing version measured when it took a run a step further. `exports.json` has the
`fingerprints` of what 41c6e63 exported from each run.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import ROOT, quick_if, timeless
from safetensors.numpy import load_file

import rlplug
from rlplug import RlplugError, toolkit
from rlplug.config.values import describe
from rlplug.runs.folder import RunFolder
from rlplug.runs.migrations import FORMAT, changed_prompts
from rlplug.training.best_checkpoint import find_best
from rlplug.training.checkpoints import checkpoints

STORED = ROOT / "tests/stored"
RUNS = sorted(str(file.parent.relative_to(STORED)) for file in STORED.glob("*/*/run.json"))
MISREAD = "first-reader/run"
OTHER_TASKS = (MISREAD,)


def fingerprints(folder):
    """A number for each exported weight. Its name does not depend on a tower, or on Mixtral's two spellings."""
    numbers = {}
    for file in folder.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            name = name.replace("model.language_model.", "model.").replace("block_sparse_moe", "mlp")
            numbers[name] = float(weight.ravel() @ np.random.default_rng(zlib.crc32(name.encode())).random(weight.size))
    return numbers


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Copies a run's project, goes there, and returns the run's name."""

    def copy(run):
        project, name = run.split("/")
        monkeypatch.chdir(shutil.copytree(STORED / project, tmp_path / project))
        if run == MISREAD:
            shutil.copytree(STORED / "format-1/model", "model")
        return name

    return copy


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("run", RUNS)
def test_it_evaluates_exports_and_resumes(opened, tmp_path, run):
    name = opened(run)
    stored = rlplug.load(name)
    before = files_of(stored.run_dir)
    assert len(stored.rollouts) and len(toolkit.read_rollouts(name, 1)) == stored.config["trainer"]["prompts_per_step"]

    reward = rlplug.evaluate(name)["eval/reward"]
    if run not in OTHER_TASKS and "dialogue" not in run:  # Its episodes were seeded in lockstep.
        assert reward == pytest.approx(stored.metrics["eval/reward"].iloc[-1])

    for kind, expected in json.loads((STORED / "exports.json").read_text())[run].items():
        exported = fingerprints(rlplug.export(name, tmp_path / kind, adapter=kind == "adapter", dtype="float32"))
        if kind == "adapter":  # A tower's adapter never moved, and is dropped.
            assert not any(value for key, value in expected.items() if "vision" in key and "lora_B" in key)
            expected = {key: value for key, value in expected.items() if "vision" not in key}
        else:  # A tower that was left out is now taken from the base model.
            exported = {key: value for key, value in exported.items() if key in expected or "visual" not in key}
        assert exported == pytest.approx(expected, abs=1e-5)
    assert files_of(stored.run_dir) == before

    steps = stored.config["trainer"]["steps"] + 1
    result = rlplug.train(f"trainer.steps={steps}", run_dir=name, resume=True, accept_changes=run in OTHER_TASKS)
    assert result.metrics[-1]["step"] == steps and result.metrics[-1]["grad_norm"] > 0
    assert stored.info["format"] == FORMAT and "model.name" in stored.info["sources"] and not stored.info["changes"]
    expected = stored.run_dir.with_name("expected.json")
    if expected.exists() and (measured := json.loads(expected.read_text()).get(name)):
        assert {key: result.metrics[-1][key] for key in measured} == pytest.approx(measured, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("run", [quick_if(run == "format-1/torch-ppo", run) for run in RUNS])
def test_its_fork_goes_on_as_it_would(opened, run):
    name = opened(run)
    before = files_of(Path(name))
    steps = f"trainer.steps={rlplug.load(name).config['trainer']['steps'] + 1}"
    forked = rlplug.train(steps, fork=name, run_dir="fork", accept_changes=run in OTHER_TASKS)
    assert files_of(Path(name)) == before and not rlplug.load("fork").info["changes"][0]["options"]
    resumed = rlplug.train(steps, run_dir=name, resume=True, accept_changes=run in OTHER_TASKS)
    assert timeless(forked.metrics) == timeless(resumed.metrics)
    shutil.rmtree(name)
    assert rlplug.evaluate("fork")["eval/reward"] == forked.metrics[-1]["eval/reward"]


@pytest.mark.parametrize("run", ["format-1/torch-ppo", "format-1-families/torch-qwen3_moe-lora"])
def test_it_resumes_from_its_own_checkpoint_and_from_a_new_one_beside_it(opened, run):
    """One has a buffer of groups, whose arrays are stored differently today. The other gains adapters."""
    name = opened(run)
    folder = rlplug.train("trainer.steps=3", "trainer.keep_checkpoints=9", run_dir=name, resume=True).run_dir
    from_new = rlplug.train("trainer.steps=4", run_dir=folder, resume=True)
    assert rlplug.evaluate(checkpoints(folder)[2])["eval/reward"] == pytest.approx(from_new.series("eval/reward")[1])
    for step in (3, 4):
        shutil.rmtree(checkpoints(folder)[step])
    RunFolder(folder).update_info(status="interrupted")
    from_old = rlplug.train(run_dir=folder, resume=True)
    assert timeless(from_new.metrics)[-1] == timeless(from_old.metrics)[-1]


@pytest.mark.parametrize("run", ["torch-qwen3_moe-lora", "mlx-qwen3_moe-lora"])
def test_experts_gain_adapters_that_take_ordinary_steps(opened, run):
    name = opened(f"format-1-families/{run}")
    folder = rlplug.train("trainer.steps=3", run_dir=name, resume=True).run_dir
    old, new = (load_file(checkpoints(folder)[step] / "policies/default/weights.safetensors") for step in (2, 3))
    added = [np.abs(weight).max() for key, weight in new.items() if key not in old and key.endswith("lora_B")]
    assert old.keys() < new.keys() and len(added) == 4
    assert 0 < max(added) < 0.02, "AdamW moves a weight by about trainer.lr"


def test_a_run_whose_rows_are_read_differently_resumes_only_with_consent(opened):
    name = opened(MISREAD)
    with pytest.raises(RlplugError, match=r"the tasks .*accept_changes=true"):
        rlplug.train("trainer.steps=9", run_dir=name, resume=True)


def test_a_run_whose_prompts_are_tokenised_differently_resumes_only_with_consent(opened):
    name = opened("format-1/mlx-lora")
    file = RunFolder(rlplug.load(name).run_dir).path / "rollouts/step-000002.jsonl"
    file.write_text(file.read_text().replace('"prompt_ids": [', '"prompt_ids": [3, '))
    with pytest.raises(RlplugError, match=r"the prompts .*accept_changes=true"):
        rlplug.train("trainer.steps=3", run_dir=name, resume=True)
    rlplug.train("trainer.steps=3", run_dir=name, resume=True, accept_changes=True)
    assert "prompts" in rlplug.load(name).info["accepted_changes"][0]["change"]
    rlplug.train("trainer.steps=4", run_dir=name, resume=True)


@pytest.mark.parametrize(
    ("prompt", "model", "differs"),
    [
        ([{"role": "user", "content": "hi"}], {}, False),
        ([{"role": "user", "content": "hi"}], {"adapter": "theirs"}, True),
        ([{"role": "user", "content": "hi</s>"}], {}, True),
        ([{"role": "user", "content": [{"type": "text", "text": "hi"}]}], {}, True),
    ],
)
def test_where_a_generator_adds_to_its_prompts_each_known_cause_needs_consent(prompt, model, differs):
    tokenizer = rlplug.component("model", "causal_lm", name=str(STORED / "format-1/model")).tokenizer()
    config = {"model": model, "generator": {"type": "given"}, "task": {"chat_template_kwargs": {}}}
    record = {"parent": None, "task": {"id": "a", "prompt": prompt}, "prompt_ids": [5, 5]}
    assert bool(changed_prompts({"format": 1}, config, [record], tokenizer)) == differs


def test_wandb_goes_on_after_the_rows_that_a_run_has_sent(opened):
    name = opened("format-1/mlx-lora")
    Path(name, "wandb").mkdir()
    Path(name, "wandb/run-id").write_text("abc")
    rlplug.train("trainer.steps=3", run_dir=name, resume=True)
    assert Path(name, "wandb/next-row").read_text() == "3"


def test_a_stored_judge_does_not_name_openais_key_for_another_host(opened):
    file = Path(opened("format-3/mlx-lora"), "config.yaml")
    config = yaml.safe_load(file.read_text())
    config["eval"]["reward"] = {"judge": {"type": "judge", "key_variable": "OPENAI_API_KEY"}}
    file.write_text(yaml.safe_dump(config))
    assert rlplug.load(file.parent).config["eval"]["reward"]["judge"]["key_variable"] is None


def test_options_that_are_gone_are_named_and_dropped(opened, caplog):
    name = opened("format-3/torch-dialogue-lora")
    assert not hasattr(rlplug.configure(f"experiment={name}/config.yaml", "run_dir=new").generator, "lockstep")
    config = rlplug.configure(run_dir=name, resume=True)
    assert "generator.lockstep=True" in caplog.text and "layout_version" not in caplog.text
    assert not hasattr(config.eval, "count_unscored") and not config.generator.threads


def test_a_pass_reward_of_1_is_a_threshold_only_in_a_new_run(opened):
    name = opened("format-3/torch-dialogue-lora")
    assert rlplug.configure(run_dir=name, resume=True).eval.pass_reward is None
    again = f"experiment={name}/config.yaml", "run_dir=new"
    assert rlplug.configure(*again).eval.pass_reward is None
    Path(name, "config.yaml").write_text(yaml.safe_dump(describe(rlplug.configure(*again, "eval.pass_reward=1"))))
    assert rlplug.configure(*again).eval.pass_reward == 1


def test_an_earlier_run_has_a_best_checkpoint(opened):
    checkpoint, best = find_best(RunFolder(Path(opened("format-1/torch-ppo"))))
    assert checkpoint.name == "step-000002" and best.metrics == ["eval/reward"]


def test_runs_that_differ_in_an_option_that_is_gone_stay_apart(opened):
    name = opened("format-3/torch-dialogue-lora")
    file = Path(shutil.copytree(name, "other"), "config.yaml")
    config = yaml.safe_load(file.read_text())
    config["generator"]["lockstep"] = False
    file.write_text(yaml.safe_dump(config | {"seed": 1}))
    assert len(rlplug.compare(name, "other")["methods"]) == 2


def test_runs_of_all_formats_compare_with_a_new_one(opened):
    """The command that made `torch-ppo` still makes the same method, whatever options have come and gone."""
    opened("format-1/torch-ppo")
    command = """model.name=model backend=torch backend.device=cpu backend.precision=fp32 task=file task.path=rows.jsonl
        generator.group_size=3 generator.max_new_tokens=6 trainer.prompts_per_step=2 trainer.steps=2 trainer.lr=0.01
        trainer.eval_every=2 reward=keyword reward.keyword.keywords=[a,b,c,d,e,f,g,h,i,j,k,l,m,0,1,2,3,4] algorithm=ppo
        advantage.critic.lr=0.01 advantage.kl.target=0.001 selector=recent selector.episodes=9"""
    rlplug.train(*command.split(), "seed=1", "run_dir=new")
    summary = rlplug.compare("torch-ppo", "mlx-lora", "new", html="page.html")
    assert sorted(len(method["finals"]) for method in summary["methods"]) == [1, 2] and not summary["left_out"]


@pytest.mark.parametrize("project", sorted({run.split("/")[0] for run in RUNS}))
def test_each_run_compares(project):
    summary = rlplug.compare(STORED / project)
    runs = sum(len(method["finals"]) for method in summary["methods"])
    assert runs == sum(run.startswith(f"{project}/") for run in RUNS) and not summary["left_out"]


def test_an_adapter_that_a_release_exported_loads(opened, backend):
    """41c6e63 exported this one from `mlx-mixtral-lora`, with mlx-lm's name for the routers."""
    name = opened("format-1-families/mlx-mixtral-lora")
    options = "model.lora.rank=0", "model.adapter=mixtral-adapter", "trainer.lr=0", "trainer.steps=1", "run_dir=new"
    rlplug.train(f"experiment={name}/config.yaml", backend, "backend.device=cpu", *options)
    expected = json.loads((STORED / "exports.json").read_text())[f"format-1-families/{name}"]["merged"]
    assert fingerprints(rlplug.export("new", "merged", dtype="float32")) == pytest.approx(expected, abs=1e-5)
