"""Episodes of four turns. It uses the public API alone, so that it runs on any commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from job import Job, Step
from workloads import noise

import rlplug

TURNS = 4


@dataclass(kw_only=True)
class Episodes(rlplug.Generator):
    def generate(self, tasks: Sequence[rlplug.Task], runtime: rlplug.Runtime) -> list[rlplug.Group]:
        assert runtime.tokenizer is not None
        groups, told = [rlplug.Group(task, []) for task in tasks], [{"role": "user", "content": "Go on."}]
        owners = [group for group in groups for _ in range(self.group_size)]
        requests = [rlplug.Request(group.task, runtime.encode(group.task.prompt), self.sampling) for group in owners]
        for _ in range(TURNS):
            turns, requests = runtime.sample(requests), []
            for group, turn in zip(owners, turns, strict=True):
                group.turns.append(turn)
                ids = turn.prompt_ids + turn.ids + runtime.tokenizer.encode_after(group.task.prompt, turn.ids, told)
                requests.append(rlplug.Request(group.task, ids, self.sampling, parent=turn))
        return groups


def steps(job: Job, folder: Path) -> list[Step]:
    work = job.workload
    result = rlplug.train(
        *["backend=torch", "task=file", "task.shuffle=false", "task.eval_fraction=0"],
        *["trainer.lr=1e-6", "trainer.eval_every=0", "trainer.checkpoint_every=0", *job.overrides],
        model={"name": job.model},
        backend={"device": job.device, "precision": job.precision},
        task={"path": folder / "tasks.jsonl"},
        generator=Episodes(group_size=work.group_size, max_new_tokens=work.new_tokens),
        trainer={"steps": job.steps, "prompts_per_step": work.prompts},
        reward=noise,
        run_dir=folder / "run",
    )
    phases = "step", "sample", "update"
    return [
        {phase: row[f"time/{phase}"] for phase in phases} | {"tokens": row["tokens/generated"]}
        for row in result.metrics
    ]
