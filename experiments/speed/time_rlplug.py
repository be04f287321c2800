"""rlplug with its default settings."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job import Job, Step
from workloads import ONE_TILE, noise

import rlplug
from rlplug import toolkit
from rlplug.backends import prefix_tree
from rlplug.backends.prefix_tree import Tree, inputs
from rlplug.interfaces.arrays import Padding
from rlplug.toolkit.completions import Completions

CONVERSIONS = [
    (Tree, "of"),
    (Tree, "mask"),
    (Tree, "blocks"),
    (prefix_tree.packing, "pack"),
    (Padding, "__init__"),
    (Padding, "constant"),
]
CONVERSIONS += [(Completions, name) for name in ("__init__", "uniforms", "extend", "turns")]


@dataclass
class Stopwatch(rlplug.Tracker):
    """Times whole steps, with their records and hooks, and the conversions within sampling and updating."""

    def __post_init__(self) -> None:
        self.steps: list[Step] = []
        self._converting = 0.0
        for owner, name in CONVERSIONS:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            self._converting += time.perf_counter() - start
            return result

        return timed

    @rlplug.hookimpl
    def rlplug_run_start(self) -> None:
        self._start, self._converting = time.perf_counter(), 0.0

    @rlplug.hookimpl
    def rlplug_step_end(self) -> None:
        self.steps.append({"step": time.perf_counter() - self._start, "converting": self._converting})
        self.rlplug_run_start()


def steps(job: Job, folder: Path) -> list[Step]:
    work, start = job.workload, time.perf_counter()
    processor = {"processor_kwargs": ONE_TILE} if work.images else {}
    result = rlplug.train(
        *["backend=torch", "task=file", "task.shuffle=false", "task.eval_fraction=0", "loss.aggregation=token_mean"],
        *["trainer.lr=1e-6", "trainer.eval_every=0", "trainer.checkpoint_every=0", *job.overrides],
        model={"name": job.model, "lora": {"rank": work.lora_rank}} | processor,
        backend={"device": job.device, "precision": job.precision},
        task={"path": folder / "tasks.jsonl"},
        generator={"group_size": work.group_size, "max_new_tokens": work.new_tokens},
        trainer={"steps": job.steps, "prompts_per_step": work.prompts},
        reward=noise,
        tracker=(stopwatch := Stopwatch()),
        run_dir=folder / "run",
    )
    measured, outside = [], {"outside": time.perf_counter() - start - sum(result.series("time/step"))}
    for row, timed in zip(result.metrics, stopwatch.steps, strict=True):
        assert row["tokens/trained"] == row["tokens/generated"], "every sampled token must train"
        turns = [turn for group in toolkit.read_rollouts(result.run_dir, int(row["step"])) for turn in group.turns]
        counts = {"tokens": row["tokens/trained"], "nodes": len(Tree.of([inputs(turn) for turn in turns]).tokens)}
        measured.append({phase: row[f"time/{phase}"] for phase in ("sample", "update")} | timed | counts | outside)
    return measured
