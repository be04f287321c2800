"""Weights that FSDP2 spreads over the processes. Files hold them whole, so that any number of processes reads them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")


class Sharded(torch.nn.Module):
    """FSDP gathers a module's weights in its forward pass. This one's is any function that reads them."""

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        from torch.distributed.fsdp import fully_shard

        super().__init__()
        self.module = module
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        self._blocks: list[Any] = [x for x in module.modules() if isinstance(x, GradientCheckpointingLayer)]
        for part in (*self._blocks, self):
            fully_shard(part, mesh=mesh, reshard_after_forward=True)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Within the forward pass, holds all blocks whole. Each process may then decode for as long as it needs."""
        for block in self._blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        yield
        for block in self._blocks:
            block.set_reshard_after_forward(True)
            block.reshard()


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's part."""
    part: Tensor = tensor.to_local() if is_shard(tensor) else tensor
    return part


def first_row(tensor: Tensor) -> int:
    """Where this rank's part begins in the whole. FSDP splits rows as `torch.chunk` does."""
    return dist.get_rank() * -(-len(tensor) // dist.get_world_size()) if is_shard(tensor) else 0


def whole(tensor: Any) -> Tensor:
    """On the CPU. Every process must ask for a sharded one, and only the first keeps it."""
    full: Tensor = tensor.detach().full_tensor() if is_shard(tensor) else tensor.detach()
    return full.cpu().contiguous() if writes(tensor) else torch.empty(0)


def writes(tensor: Tensor) -> bool:
    """Whether this process is the one that gets the whole of `tensor`."""
    return not is_shard(tensor) or dist.get_rank() == 0


def placed_like(weight: Any, tensor: Tensor) -> Tensor:
    """A copy of `tensor`, or of this process's part of it."""
    tensor = tensor.to(weight.device, copy=True)
    if not is_shard(weight):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None).clone()
