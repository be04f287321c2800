"""rlplug's SFT or DPO, with its default settings."""

from pathlib import Path

from job import Job, Step

import rlplug


def steps(job: Job, folder: Path) -> list[Step]:
    result = rlplug.train(
        *[f"algorithm={job.workload.algorithm}", "backend=torch", "task=file", "task.shuffle=false"],
        *["task.eval_fraction=0", "trainer.eval_every=0", "trainer.checkpoint_every=0", *job.overrides],
        model={"name": job.model},
        backend={"device": job.device, "precision": job.precision},
        task={"path": folder / "tasks.jsonl"},
        trainer={"steps": job.steps, "prompts_per_step": job.workload.prompts},
        run_dir=folder / "run",
    )
    names = {"step": "time/step", "update": "time/step", "tokens": "tokens/trained"}
    return [{"sample": 0.0} | {name: row[key] for name, key in names.items()} for row in result.metrics]
