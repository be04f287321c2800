"""64 prompts of 150 tokens x 8 completions of up to 4,096, with no memory option set.

Every rollout is whole. The update, and the reference's pass, take a few of its 64 groups, among them the one with the
longest completion: a micro-batch costs the host 0.2 to 2 seconds. With TRAINED_GROUPS=64 in the environment, nothing
is left out.
"""

import json
import os

import PIL.Image
import pytest
from hollow import save_hollow_vision_model
from jobs import PROMPT_LETTERS, train
from null_gpu import H100, RTX_4090, T4

pytestmark = pytest.mark.cuda
full = pytest.mark.cuda_full
FEW_GROUPS = "selector=null_train:Spread", f"selector.groups={os.environ.get('TRAINED_GROUPS', 4)}"
METHODS = {"full": [], "KL": ["loss.kl.coef=0.01"], "LoRA": ["model.lora.rank=16"]}
TABLE = [
    (H100, "0.6B", "KL"),
    (H100, "4B", "full"),
    (H100, "4B", "LoRA"),
    (H100, "8B", "LoRA"),
    (RTX_4090, "0.6B", "full"),
    (RTX_4090, "4B", "LoRA"),
    (T4, "0.6B", "LoRA"),
]


@full
@pytest.mark.parametrize("mean", [None, 1500], ids=["at_the_limit", "mean_1500"])
@pytest.mark.parametrize(("card", "size", "method"), TABLE, ids=lambda value: getattr(value, "name", value))
def test_the_job_trains(hollow, tmp_path, card, size, method, mean):
    """For two steps, since the optimiser's moments first exist in the second."""
    run = train(tmp_path, card, hollow(size), *METHODS[method], *FEW_GROUPS, steps=2, mean=mean)
    run.check(steps=2)
    for step in run.steps:
        assert step["metrics"]["length/mean"] == (pytest.approx(mean, rel=0.15) if mean else 4096)


@full
@pytest.mark.parametrize(("size", "method", "steps"), [("0.6B", "KL", 20), ("4B", "full", 4)])
def test_later_steps_leak_capture_and_compile_nothing(hollow, tmp_path, size, method, steps):
    """4B in full is the tightest job: its update needs all the memory that the KV cache had."""
    run = train(tmp_path, H100, hollow(size), *METHODS[method], *FEW_GROUPS, steps=steps, mean=1500)
    run.check(steps)
    run.check_steady()


@full
@pytest.mark.parametrize("options", [[], ["model.train_vision=true"]], ids=["frozen_tower", "trained_tower"])
def test_qwen3_vl_4b_trains_with_lora_on_a_photo_in_each_prompt(tmp_path, options):
    """Each has a million pixels, which are about a thousand tokens."""
    with (tmp_path / "photos.jsonl").open("w") as rows:
        for index in range(64):
            PIL.Image.new("RGB", (1152, 864), (index, 0, 0)).save(tmp_path / f"{index}.png")
            prompt = [{"role": "user", "content": "a" * PROMPT_LETTERS}]
            print(json.dumps({"prompt": prompt, "images": [f"{index}.png"], "answer": "a"}), file=rows)
    model = save_hollow_vision_model(tmp_path / "vision_model")
    data = f"task.path={tmp_path / 'photos.jsonl'}"
    run = train(tmp_path, H100, model, *METHODS["LoRA"], *FEW_GROUPS, data, *options, steps=2, mean=1500)
    run.check(steps=2)
    assert run.steps[-1]["out_of_memory"] == 0


def test_4b_with_lora_loads_in_under_4_gb_of_the_host(hollow, tmp_path):
    run = train(tmp_path, RTX_4090, hollow("4B"), *METHODS["LoRA"], steps=0)
    assert run.status == 0, run.log
    (loaded,) = run.events("loaded")
    assert loaded["allocated"] > 8e9
    assert loaded["host_peak"] < 4e9


def test_8b_in_full_on_24_gb_is_refused_before_its_weights_load(hollow, tmp_path):
    run = train(tmp_path, RTX_4090, hollow("8B"))
    (end,) = run.events("end")
    assert run.status == 1
    assert "Traceback" not in run.log and "model.lora.rank" in run.log, run.log
    assert end["peak_reserved"] < 1e8 and end["host_peak"] < 4e9
