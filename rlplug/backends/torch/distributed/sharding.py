"""A tensor of which FSDP2 gives each rank some rows."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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
