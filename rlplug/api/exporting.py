"""Writes a checkpoint's policy as a Hugging Face folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlplug.api.from_checkpoint import check_sources, policy_folder
from rlplug.api.resource_errors import explain_resource_errors
from rlplug.config.compose import compose_saved
from rlplug.config.from_python import given
from rlplug.config.stored import stored_layer
from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.settings import Config
from rlplug.runs.run_dirs import is_used
from rlplug.toolkit.terminal import show_log
from rlplug.training.checkpoints import locate


def export_run(
    run: str | Path, out: Path, overrides: Sequence[str], adapter: bool, policy: str | None, dtype: str
) -> Path:
    show_log()
    folder, checkpoint = locate(run)
    stored = stored_layer(folder)
    saved = {key: stored.value[key] for key in ("model", "backend")}
    saved["backend"].setdefault("rounding", _rounding_of_older_run(folder.info(), saved["model"], dtype))
    # A merge needs no accelerator, low precision or probe of the fast path. Its rounding holds on either back end.
    plain = {"backend": {"device": "cpu", "precision": "fp32", "fast": False}}
    said = given([f"backend.rounding={saved['backend']['rounding']}", *overrides], plain)
    config = compose_saved(said, replace(stored, value=saved))
    if config.backend.framework != saved["backend"]["type"] and saved["model"].get("quantize") and not adapter:
        raise RlplugError("Each back end quantises in its own way. Merge on the run's own, or export with --adapter.")
    return export_checkpoint(config, checkpoint, out, adapter, policy, dtype)


def _rounding_of_older_run(info: Mapping[str, Any], model: Mapping[str, Any], dtype: str) -> str:
    """Full weights that trained in bfloat16 were evaluated at their nearest values. Any others lose less unbiased."""
    has_adapter = model.get("adapter") or model.get("lora", {}).get("rank")
    was_evaluated = info["hardware"].get("precision") == "bf16" and dtype == "bfloat16" and not has_adapter
    return "nearest" if was_evaluated else "unbiased"


@explain_resource_errors()
def export_checkpoint(
    config: Config, checkpoint: Path, out: Path, adapter: bool, policy: str | None, dtype: str
) -> Path:
    if out.exists() and (out.is_file() or is_used(out)):
        raise RlplugError(f"{out} is not an empty folder. Choose another place.")
    weights = policy_folder(checkpoint, policy)
    check_sources(checkpoint, {"model": config.model}, config.accept_changes)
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
