"""LoRA layers on MLX, and weights under the names that transformers gives them."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm.utils import dequantize_model

from rlplug.backends.lora import Adapter, Shapes
from rlplug.backends.mlx.arrays import Arrays, flat, name_in_transformers
from rlplug.backends.mlx.rounding import rounded
from rlplug.backends.rounding import Rounding


class Adapted(nn.Module):
    def __init__(self, base: Any, a: mx.array, b: mx.array, scale: float) -> None:
        super().__init__()
        self.base, self.lora_A, self.lora_B, self.scale = base, a, b, scale

    def __call__(self, x: mx.array) -> Any:
        return self.base(x) + ((x @ self.lora_A.T) * self.scale) @ self.lora_B.T


def linear_shapes(model: Any) -> Shapes:
    shapes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.QuantizedLinear):
            outputs, inputs = layer.weight.shape
            shapes[name_in_transformers(model.model_type, name)] = inputs * 32 // getattr(layer, "bits", 32), outputs
    return shapes


def attach(model: Any, adapter: Adapter) -> None:
    model.freeze()
    layers = [
        (name, Adapted(layer, mx.array(pair[0]), mx.array(pair[1]), adapter.scale))
        for name, layer in model.named_modules()
        if (pair := adapter.layers.get(name_in_transformers(model.model_type, name)))
    ]
    model.update_modules(tree_unflatten(layers))


def adapter_of(model: Any) -> Adapter | None:
    layers = {
        name_in_transformers(model.model_type, name): x for name, x in model.named_modules() if isinstance(x, Adapted)
    }
    pairs = {name: (np.array(layer.lora_A), np.array(layer.lora_B)) for name, layer in layers.items()}
    return Adapter(next(iter(layers.values())).scale, pairs) if layers else None


def merged_weights(model: Any, dtype: mx.Dtype, rounding: Rounding) -> Arrays:
    """Takes the model apart."""
    for name, layer in dequantize_model(model).named_modules():
        if isinstance(layer, Adapted):
            layer.base.weight += layer.scale * layer.lora_B @ layer.lora_A
            model.update_modules(tree_unflatten([(name, layer.base)]))
    weights = {x: rounded(x, w, dtype, rounding, model.model_type) for x, w in flat(model.parameters()).items()}
    if model.model_type != "gpt2":
        return weights
    # GPT-2's files hold its blocks' matrices transposed.
    return {name.removeprefix("model."): x.T if ".c_" in name else x for name, x in weights.items()}
