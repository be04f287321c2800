"""LoRA layers on torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlplug.backends.lora import Adapter, Shapes
from rlplug.backends.torch.distributed.sharding import whole
from rlplug.backends.torch.experts import Assignment, Experts, GroupedLinear
from rlplug.backends.torch.kernels.grouped import ALIGNMENT, grouped_linear


class LowRank(nn.Module):
    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.lora_A, self.lora_B, self.scale = nn.Parameter(a), nn.Parameter(b), scale

    def change(self) -> Tensor:
        return self.scale * self.lora_B @ self.lora_A


class Adapted(LowRank):
    def __init__(self, base: Any, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__(a, b, scale)
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x)
        return output + F.linear(F.linear(x, self.lora_A) * self.scale, self.lora_B)

    @property
    def weight(self) -> Tensor:
        """For a block that multiplies by it instead of calling the layer, as Mamba's does with `dt_proj`."""
        own = _dequantised_weight(self.base) if _is_quantised(self.base) else self.base.weight
        total: Tensor = own + _laid_out_as(self.base, self.change())
        return total

    @property
    def bias(self) -> Any:
        return self.base.bias


class AdaptedExperts(Adapted):
    """The change stays a term of its own. Added to 16-bit weights, as PEFT adds it, it would be rounded away."""

    def forward(self, x: Tensor, assignment: Assignment) -> Tensor:  # type: ignore[override]
        padding = -self.lora_A.shape[1] % ALIGNMENT
        a, b = F.pad(self.lora_A, (0, 0, 0, padding)).to(x.dtype), F.pad(self.lora_B, (0, padding)).to(x.dtype)
        output: Tensor = self.base(x, assignment)
        return output + grouped_linear(grouped_linear(x, a, assignment.ends) * self.scale, b, assignment.ends)


class AdaptedRouter(nn.Module):
    """A router reads its weight itself, so it gets the sum. It computes in float32, in which a small change counts."""

    def __init__(self, base: Any, change: LowRank) -> None:
        super().__init__()
        self.base, self.weight = base, change

    def forward(self, x: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return torch.func.functional_call(self.base, {"weight": self.base.weight + self.weight.change()}, x.float())

    def __getattr__(self, name: str) -> Any:
        """The block may read the router's other members, such as a bias for the choice."""
        modules = vars(self).get("_modules", {})
        return super().__getattr__(name) if name in modules or "base" not in modules else getattr(modules["base"], name)


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            shapes[name] = layer.in_features, layer.out_features
        elif isinstance(layer, GroupedLinear):
            shapes[name] = layer.in_features, layer.out_features, layer.num_experts
        elif isinstance(layer, Conv1D):
            shapes[name] = layer.nx, layer.nf
    return shapes


def with_routers(shapes: Shapes, routers: dict[str, Any], adapted: bool) -> Shapes:
    """A router is a linear layer, has one, or has a bare weight."""
    if not adapted:
        within = tuple(f"{name}." for name in routers)
        return {name: shape for name, shape in shapes.items() if not f"{name}.".startswith(within)}
    bare = {name: x.weight for name, x in routers.items() if name not in shapes and hasattr(x, "weight")}
    return {**shapes, **{f"{name}.weight": tuple(weight.shape[::-1]) for name, weight in bare.items()}}


def attach(model: Any, adapter: Adapter) -> None:
    model.requires_grad_(False)
    for name, pair in adapter.layers.items():
        a, b = (torch.tensor(matrix, device=model.device) for matrix in pair)
        base = model.get_submodule(path := name.removesuffix(".weight"))
        if path != name:
            model.set_submodule(path, AdaptedRouter(base, LowRank(a, b, adapter.scale)))
        else:
            model.set_submodule(path, (AdaptedExperts if a.ndim == 3 else Adapted)(base, a, b, adapter.scale))


def adapter_of(model: nn.Module) -> Adapter | None:
    """A copy."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LowRank)}
    pairs = {name: (whole(x.lora_A).numpy().copy(), whole(x.lora_B).numpy().copy()) for name, x in layers.items()}
    return Adapter(next(iter(layers.values())).scale, pairs) if layers else None


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Leaves the model's own layers, in float32."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, GroupedLinear):
            matrices = layer.matrices().float()
            layer.weight = nn.Parameter(matrices.mT if layer.transposed else matrices)
        elif _is_quantised(layer):
            model.set_submodule(name, _dequantised(layer))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Adapted | AdaptedRouter):
            change = layer.change() if isinstance(layer, Adapted) else layer.weight.change()
            layer.base.weight += _laid_out_as(layer.base, change)
            model.set_submodule(name, layer.base)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Experts):
            model.set_submodule(name, layer.give_back())


def _laid_out_as(layer: Any, change: Tensor) -> Tensor:
    return change.mT if isinstance(layer, Conv1D) or getattr(layer, "transposed", False) else change


def _is_quantised(layer: nn.Module) -> bool:
    return any(hasattr(weight, "quant_state") for weight in layer.parameters(recurse=False))


def _dequantised_weight(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight: Tensor = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    return weight


def _dequantised(layer: Any) -> Any:
    weight, transposed = _dequantised_weight(layer), getattr(layer, "source_cls", None) is Conv1D
    plain: Any = Conv1D(*weight.shape) if transposed else nn.Linear(layer.in_features, layer.out_features)
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if transposed else weight), layer.bias
    return plain
