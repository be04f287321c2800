"""Helpers for tensors that may be sharded: FSDP2's DTensors, of which each rank holds some rows."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, or all of a tensor that is not sharded."""
    part: Tensor = tensor.to_local() if is_shard(tensor) else tensor
    return part


def first_row(tensor: Tensor) -> int:
    """Where this rank's part begins in the whole. FSDP splits rows as `torch.chunk` does."""
    if not is_shard(tensor):
        return 0
    rows_per_rank = math.ceil(len(tensor) / dist.get_world_size())
    return dist.get_rank() * rows_per_rank


def gather(rows: Tensor, like: Any) -> Tensor:
    """Joins every rank's `rows`, which are sharded as `like` is, on their device."""
    from torch.distributed.tensor import DTensor

    sharded = DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return sharded.full_tensor()


def whole(tensor: Any, rows: Tensor | None = None) -> Tensor:
    """The whole tensor, on the CPU. Every rank must ask for a sharded one, and all but rank 0 get an empty tensor.

    `rows` takes the place of the rank's own values. They may be rounded, so that half the bytes are sent.
    """
    values = local(tensor.detach()) if rows is None else rows
    full = gather(values, like=tensor) if is_shard(tensor) else values
    return full.cpu().contiguous() if gets_whole(tensor) else torch.empty(0)


def gets_whole(tensor: Tensor) -> bool:
    """Whether `whole` gives this rank the tensor."""
    return not is_shard(tensor) or dist.get_rank() == 0
