"""For `backend.shard`: FSDP2 spreads a network's weights over the ranks, and gathers them one block at a time.

*Unbiased rounding* rounds a weight up or down by a fixed random threshold, so that small updates survive on average.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from rlplug.backends.torch.experts import GroupedLinear, fused_experts
from rlplug.backends.torch.kernels.recomputation import layers_of
from rlplug.backends.torch.mapped_weights import HALVES, upcast
from rlplug.backends.torch.towers import tower_modules
from rlplug.backends.torch.transformer import Transformer
from rlplug.backends.torch.working_copy import MATMULS

T = TypeVar("T")


class ShardedModel(nn.Module):
    """FSDP's root module. FSDP gathers weights only within a forward pass, so `forward` runs any given function."""

    def __init__(self, network: Transformer, device: torch.device) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__()
        self.module = network.module
        dtype = network.dtype
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        # Under unbiased rounding, the shards hold rounded values (`rounded_shards.py`), so FSDP can gather them in 16
        # bits without loss. Under `nearest` it gathers in float32, since norms and embeddings are not rounded.
        in_16_bits = dtype != torch.float32 and network.options.rounding == "unbiased"
        policy = MixedPrecisionPolicy(
            param_dtype=dtype if in_16_bits else None, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        if in_16_bits:
            _compute_in_float32_outside_matmuls(network.model)
        if hasattr(self.module, "value_head"):
            fully_shard(self.module.value_head, mesh=mesh, reshard_after_forward=True)

        in_blocks: set[nn.Module] = set()
        # A vision tower stays with the root, since the ranks run it for different numbers of images.
        for block in layers_of(network.decoder):  # Only one block is ever whole in float32.
            upcast(block)
            _cast_frozen_matrices(block, dtype)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
            in_blocks.update(block.modules())
        for module in self.modules():
            if module in in_blocks:
                continue
            for weight in module.parameters(recurse=False):
                if weight.dtype in HALVES:
                    weight.data = weight.data.float()
        fully_shard(self, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        towers = tower_modules(network.model)
        if towers:
            network.model.get_input_embeddings().register_forward_hook(partial(_depending_on, towers))

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def _depending_on(towers: list[nn.Module], embedding: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Adds to the embeddings a zero that depends on each trained weight of the towers.

    So a rank without images takes the same backward pass as one with them: through the same blocks, and with a gradient
    for the same weights. Otherwise FSDP's collectives differ between the two, and hang.
    """
    if not torch.is_grad_enabled():
        return output
    weights = [weight for tower in towers for weight in tower.parameters() if weight.requires_grad]
    return output + sum((0 * weight.flatten()[0] for weight in weights), start=output.new_zeros(()))


def _cast_frozen_matrices(block: nn.Module, dtype: torch.dtype) -> None:
    """Stores the frozen matrices in `dtype`. That changes no result, since autocast casts them to it anyway."""
    for layer in block.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            layer.to(dtype)
        elif isinstance(layer, GroupedLinear) and layer.weight.is_floating_point():
            layer.weight.data = layer.weight.data.to(dtype)


def _compute_in_float32_outside_matmuls(model: nn.Module) -> None:
    """Keeps the residual stream and the norms in float32, as in one process, though FSDP gathers in 16 bits."""
    experts = set(fused_experts(model).values())
    for module in model.modules():
        multiplies = isinstance(module, (*MATMULS, GroupedLinear)) or module in experts
        if not multiplies and list(module.parameters(recurse=False)):
            original: type = type(module)
            module.__class__ = _with_float32_parameters(original)


@cache
def _with_float32_parameters(cls: type[nn.Module]) -> type[nn.Module]:
    """A subclass whose 16-bit parameters are upcast as they are read."""

    def __getattr__(self: nn.Module, name: str) -> Any:
        value = cls.__getattr__(self, name)
        return value.float() if isinstance(value, nn.Parameter) and value.dtype in HALVES else value

    return type(cls.__name__, (cls,), {"__getattr__": __getattr__})
