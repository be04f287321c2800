"""Reward rises on held-out tasks."""

import pytest
from helpers import ROOT, quick_if

import rlplug

PRESETS = sorted({file.stem for file in ROOT.glob("conf/algorithm/*.yaml")} - {"sft", "dpo", "distill", "gkd"})
"""Those that learn from rewards."""


@pytest.mark.parametrize(
    ("preset", "seed"), [quick_if(p in ("grpo", "ppo") and seed == 0, p, seed) for p in PRESETS for seed in (0, 1, 2)]
)
def test_every_preset_learns_and_only_with_the_right_sign(gain, backend, preset, seed):
    options = backend, f"algorithm={preset}", f"seed={seed}"
    if preset == "remax":  # The greedy reply seldom scores at first, which leaves it without a baseline.
        options += ("trainer.steps=50",)
    assert gain(*options) >= 0.2
    assert gain(*options, sign=-1) < 0.2


@pytest.mark.parametrize("seed", [quick_if(seed == 0, seed) for seed in (0, 1, 2)])
@pytest.mark.parametrize("bits", [0, 4])
def test_lora_and_qlora_learn(gain, backend, bits, seed):
    assert gain(backend, "model.lora.rank=4", f"model.quantize={bits}", f"seed={seed}", "trainer.lr=1e-3") >= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_run_learns(seed, tmp_path):
    first, *_, last = rlplug.train(seed=seed, run_dir=tmp_path).series("eval/reward")
    assert last - first >= 0.4
