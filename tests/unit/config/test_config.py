from dataclasses import dataclass, field

import pytest
import yaml
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import rlplug
from rlplug import RlplugError, configure
from rlplug.builtin.losses.clipped import Clipped
from rlplug.config.compose import escaped, rebuild
from rlplug.config.registry import Entry, registry
from rlplug.config.values import describe


@dataclass
class Narrow(Clipped):
    clip_high: float = 0.001


@dataclass
class Wrapper(rlplug.Advantage):
    base: rlplug.Advantage = field(default_factory=lambda: rlplug.component("advantage", "grpo", eps=0.5))


@pytest.fixture
def presets(tmp_path, monkeypatch):
    """Registers two more components. Returns a function that writes a preset file."""
    monkeypatch.setitem(registry().entries["loss"], "narrow", Entry(Narrow, "tests"))
    monkeypatch.setitem(registry().entries["advantage"], "wrapper", Entry(Wrapper, "tests"))

    def write(kind, content):
        (file := tmp_path / f"{kind}.yaml").write_text(yaml.safe_dump(content))
        return f"{kind}={file}"

    return write


def test_precedence(presets):
    algorithm = presets("algorithm", {"trainer": {"steps": 1, "epochs": 2, "minibatches": 2}})
    experiment = presets("experiment", {"algorithm": algorithm.partition("=")[2], "trainer": {"steps": 3, "epochs": 3}})
    trainer = configure("trainer.steps=4", experiment).trainer
    assert (trainer.steps, trainer.epochs, trainer.minibatches, trainer.prompts_per_step) == (4, 3, 2, 8)
    assert configure(experiment, "algorithm=grpo").trainer.minibatches == 1


def test_a_presets_options_reach_only_the_component_that_it_names(presets):
    algorithm = presets("algorithm", {"loss": {"type": "clipped", "clip_high": 0.28}})
    assert configure(algorithm).loss.clip_high == configure(algorithm, "loss=clipped").loss.clip_high == 0.28
    assert configure(algorithm, "loss=narrow").loss.clip_high == 0.001
    assert configure(algorithm, presets("experiment", {"loss": "narrow"})).loss.clip_high == 0.001
    assert configure("loss.clip_high=0.5", algorithm, "loss=narrow").loss == Narrow(clip_high=0.5)


def test_options_without_a_name_reach_whichever_component_has_them(presets):
    experiment = presets("experiment", {"task": {"largest": 5, "seed": 3}})
    assert configure(experiment).task.largest == 5
    assert configure(experiment, "task=gsm8k").task.seed == 3
    with pytest.raises(RlplugError, match=r"Did you mean task\.largest"):
        configure(presets("experiment", {"task": {"largets": 5}}))


def test_components_nest(presets):
    assert configure("advantage=wrapper", "advantage.base.scale=batch").advantage.base.eps == 0.5
    config = configure("advantage=wrapper", "advantage.base=wrapper", "advantage.base.base.scale=none")
    assert config.advantage.base.base.scale == "none"
    assert rebuild(describe(config)) == config


def test_a_task_suggests_defaults_that_anything_overrides():
    assert configure().generator.max_new_tokens == 16 and configure().reward["exact"].zero_truncated
    assert configure("task=gsm8k").generator.max_new_tokens == 256
    assert configure("generator.max_new_tokens=9").generator.max_new_tokens == 9


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["reward=math"], {"math": ("Math", 1)}),
        (["reward.math.weight=2", "reward=[exact,math]"], {"exact": ("Exact", 1), "math": ("Math", 2)}),
        (["+reward=math"], {"exact": ("Exact", 1), "math": ("Math", 1)}),
        (["+reward@reward.again=exact", "reward.again.weight=3"], {"exact": ("Exact", 1), "again": ("Exact", 3)}),
        (["reward=math", "reward.again=math"], {"math": ("Math", 1), "again": ("Math", 1)}),
        (["+reward=math", "~reward.exact"], {"math": ("Math", 1)}),
        (["reward=[]"], {}),
    ],
)
def test_choosing_rewards(overrides, expected):
    config = configure(*overrides)
    assert {label: (type(reward).__name__, reward.weight) for label, reward in config.reward.items()} == expected
    assert rebuild(describe(config)) == config


def test_keywords_take_names_options_objects_and_functions():
    def mine(completions):
        return [0] * len(completions)

    loss = Clipped(clip_low=0.1)
    config = configure("trainer.steps=3", loss=loss, reward=["math", mine, mine], trainer={"lr": 0.5}, task="gsm8k")
    assert config.loss is loss and (config.trainer.lr, config.trainer.steps) == (0.5, 3)
    assert list(config.reward) == ["math", "mine", "mine_3"] and config.reward["mine"].function is mine
    assert configure(**{"trainer.steps": 7}).trainer.steps == 7
    with pytest.raises(RlplugError, match="given as an object"):
        configure("loss.clip_low=0.3", loss=loss)
    with pytest.raises(RlplugError, match=r"loss\.clip_low must be at least 0"):
        configure(loss=Clipped(clip_low=-1))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss=cliped", "Unknown loss 'cliped'. Did you mean clipped?"),
        ("reward=[exact,maht]", "Did you mean math"),
        ("algorithm=grop", "Did you mean grpo"),
        ("backend=jax", "Choose from: "),
        ("loss.clip_hi=1", "Did you mean loss.clip_high"),
        ("+trainer.stepz=1", "Did you mean trainer.steps"),
        ("trainr.steps=1", "Did you mean trainer"),
        ("loss.aggregation=token", "Did you mean token_mean?"),
        ("reward.math.weight=2", "reward.math is not selected"),
        ("trainer.steps=many", "trainer.steps must be a whole number"),
        ("trainer.steps=1.5", "trainer.steps must be a whole number"),
        ("trainer.steps=null", "trainer.steps must be a whole number"),
        ("trainer.lr=nan", "trainer.lr must be a number"),
        ("trainer.betas=[0.9]", "list of 2"),
        ("trainer=5", "trainer is a section"),
        ("task.shuffle=maybe", "true or false"),
        ("generator.top_p=1.5", "at most 1"),
        ("generator.group_size=1", "generator.group_size to 2 or more"),
        ("generator=replay", "generator.path has no default"),
        ("trainer.minibatches=9", "whole groups"),
        ("seed=1,2", "Add -m"),
        ("steps", "Write KEY=VALUE"),
        ("resume=true", "run_dir=FOLDER"),
        ("task=file", "Set task.path"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(override, message):
    with pytest.raises(RlplugError) as caught:
        configure(override)
    assert message in str(caught.value)


def test_numbers_and_paths_may_refer_to_other_keys_but_text_stays_text():
    config = configure("seed=5", "task.seed=${seed}", "run_dir=runs/${seed}", "task.system='${seed} or ${x^2}'")
    assert (config.task.seed, str(config.run_dir), config.task.system) == (5, "runs/5", "${seed} or ${x^2}")


@given(st.text("$\\{}a :'"))
def test_any_text_survives_omegaconf(text):
    assert OmegaConf.create(escaped({"text": text})).text == text


@pytest.mark.parametrize("file", sorted(ROOT.glob("conf/*/*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_preset_composes(file):
    config = configure(f"{file.parent.name}={file.stem}")
    assert rebuild(describe(config)) == config


def test_an_experiment_may_serve_several_algorithms_but_not_hold_a_typo(tmp_path):
    (file := tmp_path / "shared.yaml").write_text("advantage: {critic_epochs: 3}")
    assert configure(f"experiment={file}", "algorithm=ppo").advantage.critic_epochs == 3
    assert configure(f"experiment={file}", "algorithm=grpo").advantage == configure().advantage
    file.write_text("advantage: {critic_epoch: 3}")
    for chosen in ("algorithm=ppo", "advantage=gae"):
        with pytest.raises(RlplugError, match=r"Did you mean advantage\.critic_epochs"):
            configure(f"experiment={file}", chosen)
