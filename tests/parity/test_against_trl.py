"""Gradients against TRL's real trainer, on its own samples, over two updates of one rollout."""

import zlib
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import ClassVar

import pytest
import tiny
import trl
import vision_families
from datasets import Dataset
from helpers import assert_close, quick_if
from safetensors.numpy import save_file
from transformers import AutoModelForImageTextToText, TrainerCallback
from trl.experimental.gmpo import GMPOConfig, GMPOTrainer
from trl.rewards import get_soft_overlong_punishment
from vision_families import picture

import rlplug
from rlplug import Group, Request, Stop, Task
from rlplug.api.assembly import assemble
from rlplug.training import loop
from rlplug.training.metrics import Metrics

LIMIT, TEMPERATURE = 20, 0.9
METHODS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
    "sapo": {"loss_type": "sapo"},
}
WIDE = {"epsilon": 0.05, "epsilon_high": 0.05}
FROM_THE_METHODS_PACKAGE = {
    "gmpo": (WIDE, "loss.clip_low=0.05 loss.clip_high=0.05"),
    "vespo": ({"loss_type": "vespo"}, ""),
    "luspo": (
        {"loss_type": "luspo", "importance_sampling_level": "sequence", **WIDE},
        "loss.clip_low=0.05 loss.clip_high=0.05",
    ),
    # TRL takes the quantile in each micro-batch, so it gets a single one.
    "high_entropy": (
        {"top_entropy_quantile": 0.3, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1},
        "loss.share=0.3",
    ),
    "off_policy_mask": ({"off_policy_mask_threshold": 0.1}, "loss.threshold=0.1"),
}
KL = {
    "no_kl": ({}, []),
    "kl": ({"beta": 0.5, "use_bias_correction_kl": False}, ["loss.kl.coef=0.5"]),
    "kl_as_trl_defaults": ({"beta": 0.5}, ["loss.kl.coef=0.5", "loss.kl.times_ratio=true"]),
}


def noise(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 1000 / 1000 for ids in completion_ids]


@dataclass
class Record(TrainerCallback):
    samples: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    weights: list = field(default_factory=list)

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append({name: weight.grad.numpy().copy() for name, weight in model.named_parameters()})

    def on_optimizer_step(self, *_, model, **__):
        self.weights.append({name: weight.detach().numpy().copy() for name, weight in model.named_parameters()})


@cache
def run_trl(folder, method, kl):
    record = Record()

    def reward(prompts, completion_ids, **_):
        record.samples += zip(prompts, completion_ids, strict=True)
        return noise(completion_ids)

    settings, trainer = (GMPOConfig, GMPOTrainer) if method == "gmpo" else (trl.GRPOConfig, trl.GRPOTrainer)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    config = settings(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_generations=4,
        num_iterations=2,
        max_steps=2,
        max_completion_length=LIMIT,
        temperature=TEMPERATURE,
        learning_rate=3e-3,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **batches | (METHODS.get(method) or FROM_THE_METHODS_PACKAGE[method][0]) | KL[kl][0],
    )
    rewards = [reward, get_soft_overlong_punishment(LIMIT, 4)][: 1 + (method == "dapo")]
    prompts = Dataset.from_dict({"prompt": ["a", "12b", "3+4=", "what is it?"]})
    trainer(str(folder), rewards, config, train_dataset=prompts, callbacks=[record]).train()
    return record


@dataclass
class Given(rlplug.Generator):
    prompts: ClassVar[dict] = {}
    """The prompt that a sample's key stands for, where the key is not the prompt itself."""

    def generate(self, tasks, runtime):
        groups = {}
        for prompt, ids in self.samples:
            request = Request(
                task := Task(prompt, prompt), runtime.encode(self.prompts.get(prompt, prompt)), self.sampling
            )
            stop = Stop.END if ids[-1] in (tiny.EOS, tiny.EOT) else Stop.LENGTH
            groups.setdefault(prompt, Group(task, [])).turns.append(request.reply(ids, [0.0] * len(ids), "", stop))
        for turn, logprobs in runtime.score([x for group in groups.values() for x in group.turns])["logprobs"].items():
            turn.sampler_logprobs = logprobs
        return list(groups.values())


# Each method once. The KL term meets each way to aggregate, and both a token's ratio and a sequence's.
QUICK = [
    ("grpo", "kl"),
    ("dr_grpo", "kl_as_trl_defaults"),
    ("dapo", "kl"),
    ("gspo", "kl_as_trl_defaults"),
    ("cispo", "kl_as_trl_defaults"),
    ("sapo", "no_kl"),
]


@pytest.mark.parametrize(
    ("method", "kl"),
    [
        *(quick_if(case in QUICK, *case) for case in product(METHODS, KL)),
        *product(FROM_THE_METHODS_PACKAGE, ["no_kl"]),
    ],
)
def test_gradients_agree(model, toy, backend, tmp_path, method, kl):
    record, generator = run_trl(model(), method, kl), Given(max_new_tokens=LIMIT, temperature=TEMPERATURE)
    generator.samples = record.samples
    assert {len(ids) == LIMIT for _, ids in record.samples} == {True, False}
    ours = f"algorithm={method}" if method in METHODS else f"loss={method} {FROM_THE_METHODS_PACKAGE[method][1]}"
    options = [backend, *ours.split(), "selector=all", "trainer.epochs=2", *KL[kl][1]]
    options += ["loss.max_ratio=1.2"] * (method == "cispo")
    usual = [override for override in toy if not override.startswith("generator.")]
    with assemble(rlplug.configure(*usual, *options, generator=generator, reward=noise), tmp_path) as parts:
        optimizer, gradients, metrics = parts.runtime.policy("default").optimizer, [], Metrics()

        def follow_trl(*_):
            """Takes TRL's new weights, so that the second update starts from the same point."""
            save_file(record.weights[len(gradients)], tmp_path / "weights.safetensors")
            gradients.append(optimizer.gradients())
            optimizer.load_weights(tmp_path)

        optimizer.step = follow_trl
        loop.step(parts.runtime, metrics, parts.pipeline)
    for ours, theirs in zip(gradients, record.gradients, strict=True):
        assert_close(ours, theirs, 1e-4)
    measured = metrics.take()
    assert method in ("sapo", "vespo") or measured["clip_fraction"] > 0.01
    assert method != "off_policy_mask" or 0 < measured["off_policy/masked"] < 0.5


def test_gradients_agree_on_rows_with_images(toy, tmp_path):
    """On TRL's own samples, from rows with one image and with two."""
    folder, record = vision_families.build("idefics3", tmp_path / "model"), Record()
    rows = {"a": [picture(0, 40, 16), picture(1, 16, 24)], "b": [picture(2, 40, 16)]}

    def chat(text):
        return [{"role": "user", "content": text}]

    def reward(prompts, completion_ids, key, **_):
        record.samples += zip(key, completion_ids, strict=True)
        return noise(completion_ids)

    processor = vision_families.reference_processor(folder)
    config = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        loss_type="grpo",
        num_generations=4,
        per_device_train_batch_size=8,
        max_steps=1,
        max_completion_length=6,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        # TRL fails on a sampled placeholder, and gives the pad token's embedding no gradient.
        generation_kwargs={"suppress_tokens": [processor.image_token_id, vision_families.TEXT["pad_token_id"]]},
    )
    columns = {"key": list(rows), "prompt": [chat(key) for key in rows]}
    columns["images"] = [[image.open() for image in images] for images in rows.values()]
    dataset = Dataset.from_dict(columns)
    stock = AutoModelForImageTextToText.from_pretrained(folder)
    trl.GRPOTrainer(stock, reward, config, dataset, processing_class=processor, callbacks=[record]).train()

    generator = Given(max_new_tokens=6)
    generator.samples = record.samples
    generator.prompts = {key: chat("".join(map(str, images)) + key) for key, images in rows.items()}
    usual = [override for override in toy if not override.startswith("generator.")]
    options = f"model.name={folder}", "model.train_vision=true", "algorithm=grpo", "selector=all"
    with assemble(rlplug.configure(*usual, *options, generator=generator, reward=noise), tmp_path) as parts:
        optimizer, gradients = parts.runtime.policy("default").optimizer, []
        optimizer.step = lambda *_: gradients.append(optimizer.gradients())
        loop.step(parts.runtime, Metrics(), parts.pipeline)
    assert_close(gradients[0], record.gradients[0])
