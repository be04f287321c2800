"""What can be done with a checkpoint: evaluate it, or export it."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from rlplug.api.assembly import assemble
from rlplug.api.resource_errors import naming_shortages
from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.settings import Config
from rlplug.runs.run_dirs import is_used
from rlplug.training.checkpoints import step_of
from rlplug.training.evaluation import evaluate
from rlplug.training.progress import show_samples

logger = logging.getLogger(__name__)


@naming_shortages()
def evaluate_checkpoint(config: Config, checkpoint: Path | None) -> dict[str, float]:
    """With the run's own config, this repeats the evaluation at the checkpoint's step. It writes nothing."""
    with TemporaryDirectory() as scratch, assemble(config, Path(scratch), training=False) as parts:
        if not parts.data.evaluation:
            raise RlplugError("The task holds nothing out. Name what to evaluate on with eval.tasks.")
        if checkpoint is None and not config.eval.tasks:
            logger.info(
                "This is the task's held-out part. For a whole file, use eval.tasks=file eval.tasks.file.path=F."
            )
        for name, tasks in parts.data.evaluation.items():
            logger.info("Evaluating %d tasks of %s (eval.limit=%d).", len(tasks), name, config.eval.limit)
        if checkpoint is not None:
            parts.state.step = step_of(checkpoint)
            for name, policy in parts.state.policies.items():
                policy.optimizer.load_weights(_policy_folder(checkpoint, name))
        sampled = evaluate(parts.data.evaluation, parts.runtime, parts.state, parts.hooks)
        show_samples(next(iter(sampled.values())))
        return {"step": parts.state.step} | dict(sorted(parts.state.metrics.take().items()))


@naming_shortages()
def export_checkpoint(
    config: Config, checkpoint: Path, out: Path, adapter: bool, policy: str | None, dtype: str
) -> Path:
    if out.exists() and (out.is_file() or is_used(out)):
        raise RlplugError(f"{out} is not an empty folder. Choose another place.")
    weights = _policy_folder(checkpoint, policy)
    with blame(config.model):
        network = config.model.load(config.backend)
        config.backend.optimizer(network, AdamW()).load_weights(weights)
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        # On the disk of `out`, which may be a mount point.
        with TemporaryDirectory(dir=out if out.exists() else out.resolve().parent, prefix=".export-") as scratch:
            config.model.export(network, Path(scratch), adapter, dtype)
            out.mkdir(exist_ok=True)
            for file in Path(scratch).iterdir():
                file.rename(out / file.name)
    return out


def _policy_folder(checkpoint: Path, name: str | None) -> Path:
    folders = {folder.name: folder for folder in sorted(checkpoint.glob("policies/*"))}
    if name is None and len(folders) > 1:
        raise RlplugError(f"The run has the policies {', '.join(folders)}. Choose one with --policy.")
    if name is not None and name not in folders:
        raise unknown("policy", name, folders)
    return folders[name or next(iter(folders))]
