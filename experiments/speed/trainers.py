"""Times one trainer, in a process of its own so that its memory can be measured: `python trainers.py JOB.json`."""

import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workloads import Workload, noise

Step = dict[str, float]
"""Seconds for "step", "sample" and "update", and the "tokens" that were sampled."""


@dataclass(frozen=True)
class Job:
    trainer: str
    workload: Workload
    model: str
    steps: int
    device: str
    precision: str
    micro_batch: int = 4
    """TRL's."""
    overrides: list[str] = field(default_factory=list)
    """rlplug's."""

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)), encoding="utf-8")

    @staticmethod
    def load(file: Path) -> "Job":
        saved = json.loads(file.read_bytes())
        return Job(**saved | {"workload": Workload(**saved["workload"])})


def time_rlplug(job: Job, folder: Path) -> list[Step]:
    import rlplug
    from rlplug.backends.tree import Tree, inputs

    work = job.workload
    result = rlplug.train(
        *["backend=torch", "task=file", "task.shuffle=false", "task.eval_fraction=0", "loss.aggregation=token_mean"],
        *["trainer.lr=1e-6", "trainer.eval_every=0", "trainer.checkpoint_every=0", *job.overrides],
        model={"name": job.model, "lora": {"rank": work.lora_rank}},
        backend={"device": job.device, "precision": job.precision},
        task={"path": folder / "tasks.jsonl"},
        generator={"group_size": work.group_size, "max_new_tokens": work.new_tokens},
        trainer={"steps": job.steps, "prompts_per_step": work.prompts},
        reward=noise,
        run_dir=folder / "run",
    )
    steps = []
    for row in result.metrics:
        assert row["tokens/trained"] == row["tokens/generated"], "every sampled token must train"
        turns = [turn for group in rlplug.read_rollouts(result.run_dir, int(row["step"])) for turn in group.turns]
        counts = {"tokens": row["tokens/trained"], "nodes": len(Tree.of([inputs(turn) for turn in turns]).tokens)}
        steps.append({phase: row[f"time/{phase}"] for phase in ("step", "sample", "update")} | counts)
    return steps


def time_trl(job: Job, folder: Path) -> list[Step]:
    import datasets
    import torch
    import transformers
    import trl

    work, steps, current = job.workload, [], Counter[str]()

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if job.device != "cpu":
            torch.accelerator.synchronize()
        current[phase] += time.perf_counter() - start

    class Trainer(trl.GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            with timed("sample"):
                return super()._generate(*args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            current.clear()
            self.running = timed("step")
            self.running.__enter__()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.running.__exit__(None, None, None)
            steps.append({**current, "update": current["step"] - current["sample"]})

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        current["tokens"] += sum(map(len, completion_ids))
        return noise(completions)

    settings = trl.GRPOConfig(
        output_dir=str(folder / "run"),
        max_steps=job.steps,
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=work.prompts * work.group_size // job.micro_batch,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16",
        gradient_checkpointing=False,  # It is on by default, and costs a second forward pass.
        shuffle_dataset=False,
        disable_tqdm=True,
        save_strategy="no",
        report_to=[],
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, (folder / "tasks.jsonl").read_bytes().splitlines())))
    Trainer(job.model, reward, settings, rows, callbacks=[Clock()]).train()
    return steps


TRAINERS: dict[str, Callable[[Job, Path], list[Step]]] = {"rlplug": time_rlplug, "trl": time_trl}


def peak_gb(device: str) -> float:
    """Of a CUDA device, or else of this process."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    job = Job.load(file := Path(sys.argv[1]))
    measured = {"steps": TRAINERS[job.trainer](job, file.parent), "peak_gb": peak_gb(job.device)}
    file.with_name("measured.json").write_text(json.dumps(measured), encoding="utf-8")
