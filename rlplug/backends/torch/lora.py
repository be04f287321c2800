"""LoRA layers on torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlplug.backends.lora import Adapter, Shapes
from rlplug.backends.torch.distributed.sharding import whole


class Adapted(nn.Module):
    def __init__(self, base: Any, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x)
        return output + F.linear(F.linear(x, self.lora_A) * self.scale, self.lora_B)


def linear_shapes(model: nn.Module) -> Shapes:
    layers = dict(model.named_modules())
    linear = {name: (x.in_features, x.out_features) for name, x in layers.items() if isinstance(x, nn.Linear)}
    return linear | {name: (x.nx, x.nf) for name, x in layers.items() if isinstance(x, Conv1D)}


def attach(model: Any, adapter: Adapter) -> None:
    model.requires_grad_(False)
    for name, pair in adapter.layers.items():
        a, b = (torch.tensor(matrix, device=model.device) for matrix in pair)
        model.set_submodule(name, Adapted(model.get_submodule(name), a, b, adapter.scale))


def adapter_of(model: nn.Module) -> Adapter | None:
    """A copy."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}
    pairs = {name: (whole(x.lora_A).numpy().copy(), whole(x.lora_B).numpy().copy()) for name, x in layers.items()}
    return Adapter(next(iter(layers.values())).scale, pairs) if layers else None


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Leaves plain float32 layers."""
    for name, layer in list(model.named_modules()):
        if hasattr(getattr(layer, "weight", None), "quant_state"):
            model.set_submodule(name, _dequantised(layer))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Adapted):
            change = layer.scale * layer.lora_B @ layer.lora_A
            layer.base.weight += change.T if isinstance(layer.base, Conv1D) else change
            model.set_submodule(name, layer.base)


def _dequantised(layer: Any) -> nn.Module:
    from bitsandbytes.functional import dequantize_4bit

    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    transposed = getattr(layer, "source_cls", None) is Conv1D
    plain: Any = Conv1D(*weight.shape) if transposed else nn.Linear(layer.in_features, layer.out_features)
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if transposed else weight), layer.bias
    module: nn.Module = plain
    return module
