"""mlx-lm-lora's GRPO, with rlplug's default adapter and sampling, and without a reference model."""

import json
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
from clock import Clock
from job import Job, Step
from mlx.optimizers import AdamW
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm_lora.trainer import grpo_trainer
from workloads import noise

from rlplug.backends.lora import LoRA


def steps(job: Job, folder: Path) -> list[Step]:
    work, clock, generate = job.workload, Clock(mx.synchronize), grpo_trainer.generate_grpo
    mx.set_default_device(getattr(mx, job.device))
    model, tokenizer = mlx_lm.load(job.model)
    model.set_dtype(mx.bfloat16 if job.precision == "bf16" else mx.float32)
    model.freeze()
    linear_to_lora_layers(model, LoRA.layers, {"rank": work.lora_rank, "scale": LoRA.scale, "dropout": 0.0})
    chats = [json.loads(line)["prompt"] for line in (folder / "tasks.jsonl").read_bytes().splitlines()]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]

    def batches(**_: Any) -> Any:
        """In the file's order, as the others take them."""
        for start in count(0, work.prompts):
            yield prompts[start : start + work.prompts], *[[""] * work.prompts] * 3, None

    def timed_generate(**arguments: Any) -> Any:
        with clock.sampling():
            replies = generate(**arguments | {"batch_size": work.prompts * work.group_size})  # All at once is fastest.
        clock.current["tokens"] += sum(ids.size for ids in replies[0])
        return replies

    class Ticks:
        def on_train_loss_report(self, _: Any) -> None:
            clock.end_step()

    settings = grpo_trainer.GRPOTrainingArgs(
        iters=job.steps,
        batch_size=work.prompts,
        group_size=work.group_size,
        max_completion_length=work.new_tokens,
        beta=0.0,
        temperature=1.0,
        top_p=1.0,
        top_k=0,
        steps_per_report=1,
        adapter_file=str(folder / "adapter.safetensors"),
    )
    with patch.object(grpo_trainer, "generate_grpo", timed_generate):
        hooks = {"iterate_batches": batches, "training_callback": Ticks(), "end_answer_token": ""}
        grpo_trainer.train_grpo(model, None, tokenizer, AdamW(1e-6), [], reward_funcs=[noise], args=settings, **hooks)
    return clock.steps
