"""Writes a checkpoint's policy as a Hugging Face folder, with its model card."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, runtime_checkable

from rlplug.api.from_checkpoint import check_sources
from rlplug.api.local_paths import SETTINGS_FILES, without_origins
from rlplug.api.model_card import Exported, write_card
from rlplug.api.resource_errors import explain_resource_errors
from rlplug.config.compose import compose_saved
from rlplug.config.from_python import from_call
from rlplug.config.registry import registry
from rlplug.config.stored import stored_layer, value_at
from rlplug.interfaces.component import blame
from rlplug.interfaces.compute import Model
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.settings import Config
from rlplug.runs.base_dtype import note_base_dtype
from rlplug.runs.folder import RunFolder
from rlplug.runs.run_dirs import is_used
from rlplug.runs.safetensors_bytes import follow_umask
from rlplug.toolkit.paths import existing_path
from rlplug.toolkit.terminal import show_log
from rlplug.training.best_checkpoint import find_best
from rlplug.training.checkpoints import load_network, policy_folder, reading, run_of, step_of

logger = logging.getLogger(__name__)
HALF_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


@runtime_checkable
class HasBase(Protocol):
    """A model that starts from a Hugging Face model's files, and computes in the back end's precision."""

    def base_dtype(self) -> str:
        """The type that those files store it in."""


def export_run(
    run: str | Path, out: Path, overrides: Sequence[str], adapter: bool, policy: str | None, dtype: str | None
) -> Path:
    show_log()
    with reading(run) as checkpoint:
        config = _export_config(run_of(checkpoint), overrides, adapter, dtype)
        with _drafting(out) as draft:
            exported = _write(config, checkpoint, draft, adapter, policy, dtype)
            _remove_origins(draft)
            write_card(exported, draft)
    return out


def best_checkpoint(run: str | Path) -> Path:
    show_log()
    path = existing_path(run, "RUN")
    if path.resolve().parent.name == "checkpoints":
        raise RlplugError(f"{run} is one checkpoint. To export the best one, give the run's folder.")
    found = find_best(RunFolder(path))
    if found is None:
        raise RlplugError(
            f"{run} has no best checkpoint, since no saved step was scored on a validation set. Test data chooses one "
            "only if the run has trainer.best_metric. Leave out --best, or give a checkpoint's folder."
        )
    checkpoint, best = found
    logger.info("The best checkpoint is %s.", best)
    return checkpoint


def export_as_base(checkpoint: Path, out: Path, overrides: Sequence[str]) -> None:
    """Writes a checkpoint's exact weights for another run to start from. That run inherits this one's default dtype."""
    run = run_of(checkpoint)
    config = _export_config(run, overrides, adapter=False, dtype="float32")
    with _drafting(out) as draft:
        _write(config, checkpoint, draft, adapter=False, policy=None, dtype="float32")
    note_base_dtype(out, _default_dtype(run, config.model))


def _default_dtype(run: RunFolder, model: Model) -> str:
    """The type that the model will be served in. Left to a server, the cast would round small updates away."""
    if not isinstance(model, HasBase):
        return "float32"
    return _half_dtype(run) or model.base_dtype()


def _half_dtype(run: RunFolder) -> str | None:
    """The 16-bit type that the run computed in, if it did."""
    return HALF_PRECISIONS.get(run.info()["hardware"].get("precision"))


def _export_config(run: RunFolder, overrides: Sequence[str], adapter: bool, dtype: str | None) -> Config:
    """The run's model and back end, set up to merge weights on a CPU."""
    stored = stored_layer(run)
    saved = {key: stored.value[key] for key in ("model", "backend")}
    # Merging weights needs no accelerator, no low precision, and none of the fast kernels that `backend.fast` tests.
    cheapest = {"device": "cpu", "precision": "fp32", "fast": False}
    on_cpu = {"backend": {key: value for key, value in cheapest.items() if key in saved["backend"]}}
    if "rounding" in saved["backend"]:  # Passed as an override, so that it survives a change of back end.
        overrides = [f"backend.rounding={_rounding(run, adapter, dtype)}", *overrides]
    config = compose_saved(from_call(overrides, on_cpu), replace(stored, value=saved))
    is_other_backend = registry().name_of(type(config.backend)) != saved["backend"]["type"]
    if is_other_backend and saved["model"].get("quantize") and not adapter:
        raise RlplugError("Each back end quantises in its own way. Merge on the run's own, or export with --adapter.")
    return config


def _rounding(run: RunFolder, adapter: bool, dtype: str | None) -> str:
    """The run's own rounding where that gives the very weights that it computed with. Otherwise the unbiased one."""
    stored = run.config()
    has_adapter = value_at(stored, "model.adapter") or value_at(stored, "model.lora.rank")
    is_merged = has_adapter and not adapter
    trained_in = _half_dtype(run)
    if trained_in and dtype in (None, trained_in) and not is_merged:
        return str(stored["backend"]["rounding"])
    return "unbiased"


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` once all are written."""
    if out.exists() and (out.is_file() or is_used(out)):
        raise RlplugError(f"{out} is not an empty folder. Choose another place.")
    with explain_resource_errors():
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        # The files are written on the disk of `out`, which may be a mount point, so that they can be renamed into it.
        with TemporaryDirectory(dir=out if out.exists() else out.resolve().parent, prefix=".export-") as scratch:
            draft = Path(scratch, "model")  # Unlike `scratch`, it is made under the umask.
            draft.mkdir()
            yield draft
            follow_umask(draft)
            out.mkdir(exist_ok=True)
            for file in draft.iterdir():
                file.rename(out / file.name)


def _write(
    config: Config, checkpoint: Path, folder: Path, adapter: bool, policy: str | None, dtype: str | None
) -> Exported:
    run = run_of(checkpoint)
    weights = policy_folder(checkpoint, policy)
    check_sources(checkpoint, {"model": config.model}, config.accept_changes)
    with blame(config.model):
        network = config.model.load(config.backend)
        load_network(weights, config.backend.optimizer(network, AdamW()), moments=False)
        dtype = dtype or _default_dtype(run, config.model)
        logger.info("Exporting %s in %s.", checkpoint.name, dtype)
        config.model.export(network, folder, adapter, dtype)
    return Exported(run, step_of(checkpoint), weights.name, config.model, adapter, dtype)


def _remove_origins(folder: Path) -> None:
    """The base model's files may say where they were loaded from."""
    for file in folder.glob(SETTINGS_FILES):
        if file.name != "adapter_config.json":  # PEFT finds a local base by its path. `pushing.py` takes that out.
            file.write_bytes(without_origins(file.read_bytes()))
