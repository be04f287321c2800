"""Writes and reads a checkpoint's tensors for `TorchOptimizer`. Of a sharded tensor, each rank handles its own rows."""

from itertools import groupby
from pathlib import Path
from uuid import uuid4

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from rlplug.backends.tensor_files import TensorFiles
from rlplug.backends.torch.distributed.sent_files import from_each_rank, from_first_rank
from rlplug.backends.torch.distributed.sharding import first_row, is_shard, local, whole

FILES = 16
"""The most files that a rank writes for the weights, or for the moments. The writer copies one at a time in memory."""


def write(tensors: dict[str, Tensor], folder: Path, kind: str, metadata: dict[str, str], sharded: bool) -> None:
    """Writes `tensors` under the name `kind`, "weights" or "optimizer". If the run is `sharded`, all ranks call this.

    Each rank writes its shards if all share a disk. Otherwise rank 0 gathers and writes them.
    """
    shards = {name: tensor for name, tensor in tensors.items() if is_shard(tensor)}
    if shards and _all_see(folder):
        _write_shards(shards, folder / kind)
    elif shards:
        _gather_and_write(shards, folder / kind)
    others = {name: whole(tensor) for name, tensor in tensors.items() if name not in shards}
    if sharded and dist.get_rank() != 0:
        return
    save_file(others, folder / f"{kind}.safetensors", metadata or None)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if shards and TensorFiles(folder, kind, "pt").shapes != shapes:
        raise OSError(f"the first rank does not see all that the others wrote to {folder}")


def read(files: TensorFiles, name: str, like: Tensor | None = None) -> Tensor:
    """The whole tensor, or one that is placed and sharded as `like` is."""
    if like is None or not is_shard(like):
        parts = files.parts(name)
        joined: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if like is None else joined.to(like.device, copy=True)
    start = first_row(like)
    parts = files.parts(name, range(start, start + len(local(like))))
    result = torch.empty_like(like, dtype=parts[0].dtype if parts else like.dtype)
    if parts:
        local(result).copy_(torch.cat(parts))
    return result


def _all_see(folder: Path) -> bool:
    """Whether every rank shares rank 0's disk. A folder of the same name does not show that, and a new file does."""
    marker = folder / f".{uuid4()}"
    if dist.get_rank() == 0:
        marker.touch()
    marker = from_first_rank(marker)
    is_seen = all(from_each_rank(marker.exists()))
    if dist.get_rank() == 0:
        marker.unlink()
    return is_seen


def _file_numbers(shards: dict[str, Tensor]) -> dict[str, int]:
    """Assigns each tensor a file from 1 to `FILES`, for files of about equal size."""
    total = sum(shard.numel() for shard in shards.values())
    numbers = {}
    done = 0
    for name, shard in shards.items():
        numbers[name] = 1 + FILES * done // total
        done += shard.numel()
    return numbers


def _gather_and_write(shards: dict[str, Tensor], folder: Path) -> None:
    """Rank 0 holds one file's tensors at a time."""
    numbers = _file_numbers(shards)
    for number, names in groupby(shards, key=numbers.__getitem__):
        gathered = {name: whole(shards[name]) for name in names}
        if dist.get_rank() == 0:
            folder.mkdir(exist_ok=True)
            save_file(gathered, folder / f"part-{number:05d}.safetensors")


def _write_shards(shards: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as checkpoint

    detached = {name: shard.detach() for name, shard in shards.items()}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), _file_numbers(shards), save_distributed=True)  # type: ignore[attr-defined]
    try:
        checkpoint.save(detached, storage_writer=writer)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank}: {cause}") from error
