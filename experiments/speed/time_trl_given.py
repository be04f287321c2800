"""TRL's SFT or DPO on whole rows, without gradient checkpointing."""

import json
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from clock import Clock
from job import Job, Step


def steps(job: Job, folder: Path) -> list[Step]:
    clock = Clock(bool if job.device == "cpu" else torch.accelerator.synchronize)

    class Ticks(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.begin_step()
            clock.current.update(sample=0.0, tokens=float("nan"))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.end_step()

    is_dpo = job.workload.algorithm == "dpo"
    settings = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        output_dir=str(folder / "run"),
        max_steps=job.steps,
        max_length=None,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.workload.prompts // job.micro_batch,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16",
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, (folder / "tasks.jsonl").read_bytes().splitlines())))
    trainer = trl.DPOTrainer if is_dpo else trl.SFTTrainer
    trainer(job.model, args=settings, train_dataset=rows, callbacks=[Ticks()]).train()
    return clock.steps
