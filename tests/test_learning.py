"""Reward rises on held-out tasks."""

import pytest
from helpers import ROOT

import rlplug

PRESETS = sorted(file.stem for file in ROOT.glob("conf/algorithm/*.yaml"))
slow = pytest.mark.slow


class Opening(rlplug.Reward):
    """How many of the reply's first two letters are the prompt's last."""

    def score(self, turn):
        return turn.text[:2].count(turn.task.answer) / 2


@pytest.fixture
def gain(train, toy):
    """The rise in held-out reward on the toy task."""

    def measure(*overrides, sign=1):
        options = ["trainer.steps=30", "trainer.prompts_per_step=8", "generator.group_size=8", "trainer.lr=3e-3"]
        options += ["trainer.eval_every=30", "trainer.checkpoint_every=0", "eval.samples=8", *overrides]
        signed = rlplug.component("advantage", "scaled", base=rlplug.configure(*toy, *options).advantage, factor=sign)
        first, last = train(*options, reward=Opening(), **{"advantage": signed} if sign < 0 else {}).series(
            "eval/reward"
        )
        print(f"held-out reward {first:.3f} -> {last:.3f}")
        return last - first

    return measure


def quick_if(condition, *values):
    return pytest.param(*values, marks=() if condition else slow)


@pytest.mark.parametrize(
    ("preset", "seed"), [quick_if(p in ("grpo", "ppo") and seed == 0, p, seed) for p in PRESETS for seed in (0, 1, 2)]
)
def test_every_preset_learns_and_only_with_the_right_sign(gain, backend, preset, seed):
    options = backend, f"algorithm={preset}", f"seed={seed}"
    assert gain(*options) >= 0.2
    assert gain(*options, sign=-1) < 0.2


@pytest.mark.parametrize("seed", [quick_if(seed == 0, seed) for seed in (0, 1, 2)])
@pytest.mark.parametrize("bits", [0, 4])
def test_lora_and_qlora_learn(gain, backend, bits, seed):
    assert gain(backend, "model.lora.rank=4", f"model.quantize={bits}", f"seed={seed}", "trainer.lr=1e-3") >= 0.2


@slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_run_learns(seed, tmp_path):
    first, *_, last = rlplug.train(seed=seed, run_dir=tmp_path).series("eval/reward")
    assert last - first >= 0.4
