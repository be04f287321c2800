"""LoRA on MLX, for linear layers, experts and routers, under the names that transformers gives them."""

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
    """The trained part of an adapted weight. For experts, A and B have a first axis more."""

    def start(self, name: str, adapter: Adapter) -> Any:
        self.adapts, self.lora_scale = name, adapter.scale
        self.lora_A, self.lora_B = map(mx.array, adapter.layers[name])
        return self

    def change(self) -> mx.array:
        return self.lora_scale * self.lora_B @ self.lora_A


class Adapted(LowRank):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    def __call__(self, x: mx.array) -> Any:
        return self.base(x) + ((x @ self.lora_A.T) * self.lora_scale) @ self.lora_B.T


class AdaptedRouter(LowRank):
    """For a router that multiplies by its own weight. The sum is float32, or a small change would be rounded away."""

    @property
    def weight(self) -> mx.array:
        return self["weight"].astype(mx.float32) + self.change().astype(mx.float32)


class AdaptedPart(nn.Module):
    """A layer that mlx-lm has split from a larger weight. The parts share a `LowRank`, each with some rows of its B."""

    def __init__(self, base: Any, shared: LowRank, rows: slice) -> None:
        super().__init__()
        self.base, self.rows = base, rows
        object.__setattr__(self, "shared", shared)  # Its weights are parameters in one place only.


class AdaptedExperts(AdaptedPart):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        a, b = self.shared.lora_A.swapaxes(1, 2), self.shared.lora_B[:, self.rows].swapaxes(1, 2)
        low = mx.gather_mm(x, a, rhs_indices=indices, sorted_indices=sorted_indices) * self.shared.lora_scale
        change = mx.gather_mm(low, b, rhs_indices=indices, sorted_indices=sorted_indices)
        return self.base(x, indices, sorted_indices=sorted_indices) + change

    def change(self) -> mx.array:
        return self.shared.change()[:, self.rows]


class AdaptedHeads(AdaptedPart):
    """Latent attention's `kv_b_proj` for each head. mlx-lm holds the keys' part transposed, and the values' not."""

    def __call__(self, x: mx.array, transpose: bool = True) -> Any:
        left, right = self._factors()
        first, second = (right.swapaxes(-1, -2), left.swapaxes(-1, -2)) if transpose else (left, right)
        return self.base(x, transpose=transpose) + ((x @ first) * self.shared.lora_scale) @ second

    def change(self) -> mx.array:
        left, right = self._factors()
        return self.shared.lora_scale * left @ right

    def _factors(self) -> tuple[mx.array, mx.array]:
        a = self.shared.lora_A
        b = self.shared.lora_B.reshape(len(self.base.weight), -1, len(a))[:, self.rows]
        return (a.T, b.swapaxes(1, 2)) if self.rows.start is None else (b, a)


@dataclass(frozen=True)
class Target:
    """Something that LoRA can adapt."""

    path: str
    """Of its module in the mlx-lm model."""
    shape: tuple[int, ...]
    is_router: bool = False
    parts: tuple[str, ...] = ()
    """The layers of that module that mlx-lm has made of the weight, unless the module holds it itself."""


def linear_targets(model: Any, names: Names) -> dict[str, Target]:
    modules = model.named_modules()
    return {names(path): Target(path, _shape(layer)) for path, layer in modules if isinstance(layer, LINEAR)}


def all_targets(model: Any, names: Names) -> dict[str, Target]:
    in_routers, targets = router_parts(model), {}
    for path, layer in model.named_modules():
        name = names(path)
        if path in in_routers and "weight" in layer and layer.weight.ndim == 2:
            is_bare = name.endswith((".gate", ".router"))
            targets[name + ".weight" * is_bare] = Target(path, _shape(layer), is_router=True)
        elif isinstance(layer, LINEAR):
            targets[name] = Target(path, _shape(layer))
        elif isinstance(layer, SwitchGLU) and name.endswith(".experts"):
            inputs, outputs, experts = _shape(layer.gate_proj)
            targets[f"{name}.gate_up_proj"] = Target(
                path, (inputs, 2 * outputs, experts), parts=("gate_proj", "up_proj")
            )
            targets[f"{name}.down_proj"] = Target(path, _shape(layer.down_proj), parts=("down_proj",))
        elif "embed_q" in layer and "unembed_out" in layer:
            (key_size, inputs, heads), value_size = _shape(layer.embed_q), _shape(layer.unembed_out)[1]
            shape = inputs, heads * (key_size + value_size)
            targets[f"{name}.kv_b_proj"] = Target(path, shape, parts=("embed_q", "unembed_out"))
    return targets


def within_reach(model: Any, targets: dict[str, Target], stored: Collection[str]) -> dict[str, Target]:
    """Without the layers that mlx-lm makes out of parts of a `stored` weight, which transformers has no module for."""
    modules, in_files = dict(model.named_modules()), {within_block(name.rpartition(".")[0]) for name in stored}
    kept = {name: x for name, x in targets.items() if x.parts or within_block(x.path) in in_files}
    paths = {f"{x.path}.{part}".rstrip(".") for x in kept.values() for part in x.parts or [""]} | router_parts(model)
    left_out = {
        path.rpartition(".")[2]
        for path, layer in modules.items()
        if block_of(path) is not None and path not in paths and (hasattr(layer, "to_quantized") or "scales" in layer)
    }
    if left_out:
        logger.warning("LoRA leaves out %s, which mlx-lm has rearranged.", ", ".join(sorted(left_out)))
    return kept


def _shape(layer: Any) -> tuple[int, ...]:
    *experts, outputs, inputs = layer.weight.shape
    return inputs * 32 // getattr(layer, "bits", 32), outputs, *experts


def attach(model: Any, adapter: Adapter, targets: dict[str, Target]) -> None:
    model.freeze()
    modules = dict(model.named_modules())
    for name in adapter.layers:
        layer = modules[path := targets[name].path]
        if isinstance(layer, LINEAR):
            model.update_modules(tree_unflatten([(path, Adapted(layer).start(name, adapter))]))
        elif isinstance(layer, SwitchGLU):
            _adapt_experts(layer, LowRank().start(name, adapter), interleaved=model.model_type == "gpt_oss")
        elif targets[name].parts:
            shared, key_size = LowRank().start(name, adapter), _shape(layer.embed_q)[0]
            layer.embed_q = AdaptedHeads(layer.embed_q, shared, slice(key_size))
            layer.unembed_out = AdaptedHeads(layer.unembed_out, shared, slice(key_size, None))
            layer.kv_b_proj = shared
        else:
            extend(layer, AdaptedRouter)
            layer.start(name, adapter)


def _adapt_experts(experts: Any, shared: LowRank, interleaved: bool) -> None:
    if shared.adapts.endswith(".down_proj"):
        experts.down_proj = AdaptedExperts(experts.down_proj, shared, slice(None))
        experts.down_adapter = shared
        return
    half = shared.lora_B.shape[1] // 2
    gate, up = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    experts.gate_proj = AdaptedExperts(experts.gate_proj, shared, gate)
    experts.up_proj = AdaptedExperts(experts.up_proj, shared, up)
    experts.gate_up_adapter = shared


def adapter_of(model: Any) -> Adapter | None:
    layers = [module for module in model.modules() if isinstance(module, LowRank)]
    pairs = {layer.adapts: (np.array(layer.lora_A), np.array(layer.lora_B)) for layer in layers}
    return Adapter(layers[0].lora_scale, pairs) if layers else None


def trained_names(model: Any, names: Names) -> dict[str, str]:
    """What the other back end calls each trainable parameter, which decides how it is rounded."""
    adapted = {path: module.adapts for path, module in model.named_modules() if isinstance(module, LowRank)}
    parts = {name: name.rpartition(".") for name in flat(model.trainable_parameters())}
    return {name: f"{adapted[x]}.{last}" if x in adapted else names(name) for name, (x, _, last) in parts.items()}


def merged_weights(model: Any) -> Arrays:
    """Dequantised, with the adapter added in, and named as they were at loading. Nothing is evaluated."""
    weights, modules = flat(model.parameters()), dict(model.named_modules())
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
            weights[f"{path}.weight"] = weights[f"{path}.weight"] + layer.change()
    return {name: weight for name, weight in weights.items() if not name.endswith((".lora_A", ".lora_B"))}
