"""The device's rate in large matrix products, and the model's sizes: what no trainer on it can beat."""

import timeit
from pathlib import Path

import torch
import transformers
from job import Job, Step

ROWS = 2048


def steps(job: Job, folder: Path) -> list[Step]:
    config = transformers.AutoConfig.from_pretrained(job.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    body = sum(layer.weight.numel() for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear))
    kind = {"device": job.device, "dtype": torch.bfloat16 if job.precision == "bf16" else torch.float32}
    rows, weight = (torch.randn(size, config.hidden_size, **kind) for size in (ROWS, 4 * config.hidden_size))

    def ten_products() -> float:
        return float([rows @ weight.T for _ in range(10)][-1][0, 0])  # Reading a value waits for the device.

    rate = 10 * 2 * ROWS * weight.numel() / min(timeit.repeat(ten_products, number=1, repeat=10))
    return [{"flops": rate, "body": body, "head": model.get_output_embeddings().weight.numel()}] * 2
