"""rlplug with its default settings."""

import time
from pathlib import Path

from job import Job, Step
from workloads import noise

import rlplug
from rlplug.backends.tree import Tree, inputs


def steps(job: Job, folder: Path) -> list[Step]:
    work, start = job.workload, time.perf_counter()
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
    measured, outside = [], {"outside": time.perf_counter() - start - sum(result.series("time/step"))}
    for row in result.metrics:
        assert row["tokens/trained"] == row["tokens/generated"], "every sampled token must train"
        turns = [turn for group in rlplug.read_rollouts(result.run_dir, int(row["step"])) for turn in group.turns]
        counts = {"tokens": row["tokens/trained"], "nodes": len(Tree.of([inputs(turn) for turn in turns]).tokens)}
        measured.append({phase: row[f"time/{phase}"] for phase in ("step", "sample", "update")} | counts | outside)
    return measured
