"""Says how much disk a run will take."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal

from rlplug.interfaces.methods import Generator
from rlplug.interfaces.settings import Eval, Trainer
from rlplug.interfaces.types import Task

logger = logging.getLogger(__name__)
BYTES_OF_A_TURN, BYTES_OF_A_TOKEN = 500, 35
"""In a rollouts file. A sampled token has an id, a log-prob and its text."""


def checkpoint_bytes(trainer: Trainer, weights: int, moments: int, evaluates: bool) -> tuple[int, int]:
    """At the end, and at the most: a checkpoint is written before an older one is pruned."""
    if not trainer.checkpoint_every:
        return 0, 0
    written = -(-trainer.steps // trainer.checkpoint_every)
    kept = min(written, trainer.keep_checkpoints + evaluates)  # The best one stays too.

    def size(count: int, latest: int) -> int:
        return count * weights + moments * (count if trainer.keep_optimizer == "all" else min(count, latest))

    return size(kept, 1), size(min(written, kept + 1), 2)


def rollout_bytes(
    trainer: Trainer, generator: Generator, settings: Eval, tasks: Sequence[Task], sets: Mapping[str, Sequence[Task]]
) -> int:
    """For one turn of full length in each episode. A prompt's ids take about twice its characters."""
    sample = tasks[:100]
    prompt = 2 * sum(len(str(task.prompt)) for task in sample) // max(len(sample), 1)
    evaluations = 1 - (-trainer.steps // trainer.eval_every) if trainer.eval_every else 0
    turns = trainer.steps * trainer.prompts_per_step * generator.group_size
    turns += evaluations * sum(len(own) * settings.of(name).samples for name, own in sets.items())
    return turns * (BYTES_OF_A_TURN + prompt + BYTES_OF_A_TOKEN * generator.max_new_tokens)


def show_disk(run_dir: Path, checkpoints: tuple[int, int], rollouts: int) -> None:
    final, peak = (size + rollouts for size in checkpoints)
    used = sum(file.stat().st_size for file in run_dir.glob("checkpoints/step-*/**/*"))
    rises = f", and {decimal(peak)} while it writes a checkpoint" if peak > final else ""
    logger.info("The run will take up to about %s of disk%s.", decimal(final), rises)
    if peak - used > (free := shutil.disk_usage(run_dir).free):
        logger.warning(
            "Only %s are free there. Set trainer.keep_optimizer=latest and trainer.keep_checkpoints=1, "
            "train an adapter with model.lora.rank, or choose another run_dir.",
            decimal(free),
        )
