"""Loads an mlx-lm model as it is."""

import logging
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm import utils
from mlx_lm.models import cache, gpt2

from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.model_files import read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import block_of
from rlplug.backends.mlx import lora
from rlplug.backends.mlx.arrays import flat, read
from rlplug.backends.mlx.rounding import rounded
from rlplug.backends.rounding import Rounding
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats

logger = logging.getLogger(__name__)


def load_model(spec: Pretrained, backend: Framework, dtype: mx.Dtype) -> Any:
    """Trained weights are float32, and frozen ones `dtype`. The model is in evaluation mode, so without dropout."""
    config = read_config(spec.folder)
    options: dict[str, Any] = {"trust_remote_code": True} if spec.trust_remote_code else {}
    if config.get("model_type") == "gpt2":
        options["get_model_classes"] = lambda config: (_GPT2, gpt2.ModelArgs)
    try:
        model, _ = utils.load_model(spec.folder, lazy=True, model_config=config, **options)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise RlplugError(f"mlx-lm cannot load '{spec.name}' ({first_line(error)}). Try backend=torch.") from error
    _warn_of_ignored_window(model, config)

    was_quantised = any("scales" in layer for layer in model.modules())
    adapter = spec.starting_adapter(lora.linear_shapes(model), backend.last_seed, read_tensors)
    if was_quantised and adapter is None and not spec.quantize:
        raise RlplugError(f"'{spec.name}' is quantised. Add model.lora.rank=8 to train an adapter on it.")
    if spec.quantize and not was_quantised:
        _quantise(model, spec.quantize)
    _convert(model, dtype if adapter else mx.float32, backend.rounding)
    if adapter:
        lora.attach(model, adapter)
    mx.eval(model.parameters())
    return model


def _convert(model: Any, dtype: mx.Dtype, rounding: Rounding) -> None:
    """An adapter's base may be a float32 export, whose learning a plain cast would round away."""
    floats = [(name, x) for name, x in flat(model.parameters()).items() if mx.issubdtype(x.dtype, mx.floating)]
    model.update(tree_unflatten([(name, rounded(name, x, dtype, rounding, model.model_type)) for name, x in floats]))


def _quantise(model: Any, bits: int) -> None:
    """The blocks' linear layers. Embeddings and the head stay as they are, as under bitsandbytes."""
    layers = []
    for name, layer in model.named_modules():
        if block_of(name) is not None and hasattr(layer, "to_quantized") and not isinstance(layer, nn.Embedding):
            if (inputs := layer.weight.shape[-1]) % 32:
                raise RlplugError(
                    f"MLX cannot quantise {name}: {inputs} inputs are no multiple of 32. Set model.quantize=0."
                )
            layer.set_dtype(mx.float32)  # So that the result does not depend on the stored precision.
            layers.append((name, layer.to_quantized(group_size=32 if inputs % 64 else 64, bits=bits)))
    model.update_modules(tree_unflatten(layers))


def _warn_of_ignored_window(model: Any, config: dict[str, Any]) -> None:
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    honoured = any(isinstance(layer, cache.RotatingKVCache) for layer in cache.make_prompt_cache(model))
    if window and window < config.get("max_position_embeddings", window + 1) and not honoured:
        logger.warning(
            "mlx-lm ignores this model's sliding window. Past %d tokens it differs from transformers.", window
        )


class _GPT2(gpt2.Model):
    """mlx-lm expects the names of the first release, and transformers now saves them with a prefix."""

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        return super().sanitize({name.removeprefix("transformer."): value for name, value in weights.items()})


def read_tensors(file: Path) -> dict[str, Floats]:
    return {name: np.array(tensor.astype(mx.float32)) for name, tensor in read(file)[0].items()}
