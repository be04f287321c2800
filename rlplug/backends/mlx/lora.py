"""LoRA on MLX, for linear layers, experts and routers, under the names that transformers gives them.

*Latent attention* is DeepSeek's, which expands keys and values from one small vector with the weight `kv_b_proj`.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm.models.switch_layers import SwitchGLU

from rlplug.backends.lora import Adapter, block_of
from rlplug.backends.mlx.arrays import Arrays, flat
from rlplug.backends.mlx.experts import router_parts
from rlplug.backends.mlx.modules import dequantised, extend
from rlplug.backends.mlx.names import Names, within_block

logger = logging.getLogger(__name__)
LINEAR = nn.Linear | nn.QuantizedLinear


class LowRank(nn.Module):
    """The trained part of an adapted weight: A [rank, inputs] and B [outputs, rank]. Experts add a leading axis."""

    def with_weights(self, name: str, adapter: Adapter) -> Any:
        """Takes the weights that `adapter` has under `name`, and returns the module."""
        a, b = adapter.layers[name]
        self.adapts = name
        self.lora_scale = adapter.scale
        self.lora_A = mx.array(a)
        self.lora_B = mx.array(b)
        return self

    def delta(self) -> mx.array:
        """What the adapter adds to the weight."""
        return self.lora_scale * self.lora_B @ self.lora_A


class Adapted(LowRank):
    """A linear layer with an adapter."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    @property
    def weight(self) -> mx.array:
        """Gemma 4's tower reads its dtype."""
        return self.base.weight

    def __call__(self, x: mx.array) -> Any:
        return self.base(x) + ((x @ self.lora_A.T) * self.lora_scale) @ self.lora_B.T


class AdaptedRouter(LowRank):
    """A mixin for a router without a linear layer. Its merged weight is float32, so that small changes count."""

    @property
    def weight(self) -> mx.array:
        return self["weight"].astype(mx.float32) + self.delta().astype(mx.float32)


class AdaptedPart(nn.Module):
    """A layer that mlx-lm has split from a larger weight. The parts share a `LowRank`, each with some rows of its B."""

    def __init__(self, base: Any, shared: LowRank, rows: slice) -> None:
        super().__init__()
        self.base, self.rows = base, rows
        object.__setattr__(self, "shared", shared)  # Not a submodule, so that its weights are listed only once.


class AdaptedExperts(AdaptedPart):
    """One projection of a block's experts. transformers fuses the gate and up projections, and mlx-lm splits them."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        a = self.shared.lora_A.swapaxes(1, 2)
        b = self.shared.lora_B[:, self.rows].swapaxes(1, 2)
        low_rank = mx.gather_mm(x, a, rhs_indices=indices, sorted_indices=sorted_indices) * self.shared.lora_scale
        change = mx.gather_mm(low_rank, b, rhs_indices=indices, sorted_indices=sorted_indices)
        return self.base(x, indices, sorted_indices=sorted_indices) + change

    def delta(self) -> mx.array:
        return self.shared.delta()[:, self.rows]


class AdaptedHeads(AdaptedPart):
    """The keys' or the values' part of latent attention's `kv_b_proj`, which mlx-lm holds as a matrix for each head."""

    def __call__(self, x: mx.array, transpose: bool = True) -> Any:
        left, right = self._factors()
        if transpose:
            change = ((x @ right.swapaxes(-1, -2)) * self.shared.lora_scale) @ left.swapaxes(-1, -2)
        else:
            change = ((x @ left) * self.shared.lora_scale) @ right
        return self.base(x, transpose=transpose) + change

    def delta(self) -> mx.array:
        left, right = self._factors()
        return self.shared.lora_scale * left @ right

    def _factors(self) -> tuple[mx.array, mx.array]:
        """Two arrays whose product is laid out as the base layer's weight."""
        a = self.shared.lora_A
        heads = len(self.base.weight)
        b = self.shared.lora_B.reshape(heads, -1, len(a))[:, self.rows]
        is_keys_part = self.rows.start is None  # The keys' rows come first. See `_adapt_latent_attention`.
        if is_keys_part:  # mlx-lm holds the keys' part transposed.
            return a.T, b.swapaxes(1, 2)
        return b, a


@dataclass(frozen=True)
class Target:
    """Something that LoRA can adapt."""

    path: str
    """The name of its module in the mlx-lm model."""
    shape: tuple[int, ...]
    """(inputs, outputs), and for experts also their number."""
    is_router: bool = False
    parts: tuple[str, ...] = ()
    """If mlx-lm has split the weight, the layers of that module which hold it."""


def all_targets(model: Any, names: Names) -> dict[str, Target]:
    """All that can be adapted, under transformers' names."""
    in_routers = router_parts(model)
    targets = {}
    for path, layer in model.named_modules():
        name = names(path)
        if path in in_routers and "weight" in layer and layer.weight.ndim == 2:
            if name.endswith((".gate", ".router")):  # In transformers, these hold a bare weight.
                name += ".weight"
            targets[name] = Target(path, _shape(layer), is_router=True)
        elif isinstance(layer, LINEAR):
            targets[name] = Target(path, _shape(layer))
        elif isinstance(layer, SwitchGLU) and name.endswith(".experts"):
            inputs, outputs, experts = _shape(layer.gate_proj)
            fused_shape = inputs, 2 * outputs, experts
            targets[f"{name}.gate_up_proj"] = Target(path, fused_shape, parts=("gate_proj", "up_proj"))
            targets[f"{name}.down_proj"] = Target(path, _shape(layer.down_proj), parts=("down_proj",))
        elif "embed_q" in layer and "unembed_out" in layer:  # mlx-lm's two halves of `kv_b_proj`.
            key_size, inputs, heads = _shape(layer.embed_q)
            value_size = _shape(layer.unembed_out)[1]
            shape = inputs, heads * (key_size + value_size)
            targets[f"{name}.kv_b_proj"] = Target(path, shape, parts=("embed_q", "unembed_out"))
    return targets


def known_to_transformers(model: Any, targets: dict[str, Target], stored: Collection[str]) -> dict[str, Target]:
    """The targets that PEFT can load an adapter for. `stored` has the names of the files' tensors.

    A layer that mlx-lm has cut from a larger stored weight is left out, unless it is one of `parts`.
    """
    in_files = {within_block(name.rpartition(".")[0]) for name in stored}
    kept = {}
    covered = router_parts(model)  # A frozen router is left out on purpose.
    for name, target in targets.items():
        if target.parts:
            kept[name] = target
            covered.update(f"{target.path}.{part}" for part in target.parts)
        elif within_block(target.path) in in_files:
            kept[name] = target
            covered.add(target.path)
    left_out = set()
    for path, layer in model.named_modules():
        has_matrix = hasattr(layer, "to_quantized") or "scales" in layer
        if has_matrix and block_of(path) is not None and path not in covered:
            left_out.add(path.rpartition(".")[2])
    if left_out:
        logger.info("LoRA leaves out %s, which mlx-lm has rearranged.", ", ".join(sorted(left_out)))
    return kept


def _shape(layer: Any) -> tuple[int, ...]:
    """(inputs, outputs), and then the number of experts or heads if the layer has a matrix for each."""
    *experts, outputs, stored_inputs = layer.weight.shape
    bits = getattr(layer, "bits", 32)  # A quantised layer packs its inputs into 32-bit words.
    return stored_inputs * 32 // bits, outputs, *experts


def attach(model: Any, adapter: Adapter, targets: dict[str, Target]) -> None:
    """Freezes the model, and wraps each layer that `adapter` names."""
    model.freeze()
    modules = dict(model.named_modules())
    for name in adapter.layers:
        target = targets[name]
        layer = modules[target.path]
        if isinstance(layer, LINEAR):
            adapted = Adapted(layer).with_weights(name, adapter)
            model.update_modules(tree_unflatten([(target.path, adapted)]))
        elif isinstance(layer, SwitchGLU):
            _adapt_experts(layer, LowRank().with_weights(name, adapter), interleaved=model.model_type == "gpt_oss")
        elif target.parts:
            _adapt_latent_attention(layer, LowRank().with_weights(name, adapter))
        else:
            extend(layer, AdaptedRouter)
            layer.with_weights(name, adapter)


def _adapt_experts(experts: Any, shared: LowRank, interleaved: bool) -> None:
    """`interleaved` says that the fused weight's rows alternate between gate and up. Otherwise the gate's are first."""
    if shared.adapts.endswith(".down_proj"):
        experts.down_proj = AdaptedExperts(experts.down_proj, shared, slice(None))
        experts.down_adapter = shared
        return
    if interleaved:
        gate_rows = slice(0, None, 2)
        up_rows = slice(1, None, 2)
    else:
        half = shared.lora_B.shape[1] // 2
        gate_rows = slice(half)
        up_rows = slice(half, None)
    experts.gate_proj = AdaptedExperts(experts.gate_proj, shared, gate_rows)
    experts.up_proj = AdaptedExperts(experts.up_proj, shared, up_rows)
    experts.gate_up_adapter = shared


def _adapt_latent_attention(attention: Any, shared: LowRank) -> None:
    key_size = _shape(attention.embed_q)[0]
    attention.embed_q = AdaptedHeads(attention.embed_q, shared, slice(key_size))
    attention.unembed_out = AdaptedHeads(attention.unembed_out, shared, slice(key_size, None))
    attention.kv_b_proj = shared


def adapter_of(model: Any) -> Adapter | None:
    """A copy of the model's adapter, or None if it has none."""
    layers = [module for module in model.modules() if isinstance(module, LowRank)]
    if not layers:
        return None
    pairs = {layer.adapts: (np.array(layer.lora_A), np.array(layer.lora_B)) for layer in layers}
    return Adapter(layers[0].lora_scale, pairs)


def trained_names(model: Any, names: Names) -> dict[str, str]:
    """What the torch back end calls each trainable parameter. The name seeds its rounding (`rounding.py`)."""
    adapted = {path: module.adapts for path, module in model.named_modules() if isinstance(module, LowRank)}
    translated = {}
    for name in flat(model.trainable_parameters()):
        path, _, last = name.rpartition(".")
        translated[name] = f"{adapted[path]}.{last}" if path in adapted else names(name)
    return translated


def merged_weights(model: Any) -> Arrays:
    """The weights, dequantised and with the adapter added in, under the names that they had at load. They are lazy."""
    weights = flat(model.parameters())
    modules = dict(model.named_modules())
    for path, layer in modules.items():
        if "scales" in layer:
            weights[f"{path}.weight"] = dequantised(layer)
            del weights[f"{path}.scales"]
            weights.pop(f"{path}.biases", None)
    for path, layer in modules.items():
        if isinstance(layer, Adapted | AdaptedPart):
            for part in layer.base:
                if f"{path}.base.{part}" in weights:
                    weights[f"{path}.{part}"] = weights.pop(f"{path}.base.{part}")
        if isinstance(layer, Adapted | AdaptedPart | AdaptedRouter):
            weights[f"{path}.weight"] = weights[f"{path}.weight"] + layer.delta()
    return {name: weight for name, weight in weights.items() if not name.endswith((".lora_A", ".lora_B"))}
