"""Merged weights, under the checkpoint's own names."""

import logging
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from safetensors import safe_open

from rlplug.backends.hf.unused_weights import add_unused_weights
from rlplug.backends.mlx.arrays import flat, is_float
from rlplug.backends.mlx.experts import routers
from rlplug.backends.mlx.lora import merged_weights
from rlplug.backends.mlx.rounding import rounded
from rlplug.backends.mlx.source import Rearrangement, Source
from rlplug.backends.rounding import Rounding
from rlplug.interfaces.errors import RlplugError, first_line

logger = logging.getLogger(__name__)
FAILURES = (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError)
"""What an architecture's own `sanitize` may raise on tensors that it does not expect."""


def warn_if_not_exportable(model: Any, source: Source) -> None:
    try:
        Rearrangement(source, merged_weights(model)).check()
    except FAILURES as error:
        logger.warning("A run on this model cannot be exported merged from MLX: %s.", first_line(error))
        return
    is_rearranged = "language_model" in model or routers(model) or any(type(x) is nn.Conv1d for x in model.modules())
    if is_rearranged and _was_converted(source.folder):
        logger.warning("This model was converted by mlx-lm, so only mlx-lm will load a merged export of the run.")


def _was_converted(folder: Path) -> bool:
    with safe_open(min(folder.glob("model*.safetensors")), "numpy") as file:
        return bool((file.metadata() or {}).get("format") == "mlx")


def save_merged(model: Any, source: Source, folder: Path, dtype: mx.Dtype, rounding: Rounding) -> None:
    weights, trained = merged_weights(model), flat(model.trainable_parameters())
    try:
        rearrangement = Rearrangement(source, weights)
        for name, weight in weights.items():
            # A frozen norm that mlx-lm has added 1 to would lose its stored digits if it were rounded with that.
            if (
                is_float(weight)
                and name not in source.exempt
                and (name in trained or not rearrangement.is_shifted(name))
            ):
                weights[name] = rounded(source.names(name), weight, dtype, rounding, model.model_type)
        tensors, unused = rearrangement.undo(weights)
    except FAILURES as error:
        raise RlplugError(f"MLX cannot merge this model: {first_line(error)}. Use --adapter.") from error
    exempt = {name.rpartition(".")[2] for name in source.exempt}
    tensors = {
        name: x.astype(dtype) if is_float(x) and name.rpartition(".")[2] not in exempt else x
        for name, x in tensors.items()
    }
    if model.model_type == "gpt2":  # mlx-lm reads only the names of the first release, and transformers reads both.
        tensors, unused = {name.removeprefix("transformer."): x for name, x in tensors.items()}, []
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    # A stored copy of a tied head is out of date.
    add_unused_weights(source.folder, folder, [name for name in unused if not name.endswith("lm_head.weight")])
