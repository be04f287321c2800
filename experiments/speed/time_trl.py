"""TRL's GRPO, without what it does not need for this work: gradient checkpointing and a reference model."""

import json
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from clock import Clock
from job import Job, Step
from PIL import Image
from workloads import ONE_TILE, noise


def steps(job: Job, folder: Path) -> list[Step]:
    work, clock = job.workload, Clock(bool if job.device == "cpu" else torch.accelerator.synchronize)

    class Trainer(trl.GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            with clock.sampling():
                return super()._generate(*args, **kwargs)

    class Ticks(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.begin_step()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.end_step()

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        clock.current["tokens"] += sum(map(len, completion_ids))
        return noise(completions)

    settings = trl.GRPOConfig(
        output_dir=str(folder / "run"),
        max_steps=job.steps,
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=work.prompts * work.group_size // job.micro_batch,
        model_init_kwargs=None if work.images else {"dtype": "float32"},
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16",
        beta=0.0,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
    )
    rows = [json.loads(line) for line in (folder / "tasks.jsonl").read_bytes().splitlines()]
    model, processor = job.model, None
    if work.images:
        model, processor = _with_frozen_tower(job.model)
        rows = [row | {"image": Image.open(folder / row["image"]).convert("RGB")} for row in rows]
    dataset = datasets.Dataset.from_list(rows)
    Trainer(model, reward, settings, dataset, processing_class=processor, callbacks=[Ticks()]).train()
    return clock.steps


def _with_frozen_tower(name: str) -> tuple[Any, Any]:
    """SmolVLM and its processor. As in rlplug, neither the tower nor its connector trains."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    return model, transformers.AutoProcessor.from_pretrained(name, padding_side="left", **ONE_TILE)
