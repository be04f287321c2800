"""Writes and reads a checkpoint's tensors, each rank its own rows."""

from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from rlplug.backends.tensor_files import TensorFiles
from rlplug.backends.torch.distributed.sharding import first_row, is_shard, local, whole

FILES = 16
"""Of a rank and a kind, at most. The writer holds a copy of one in memory."""


def write(tensors: dict[str, Tensor], folder: Path, kind: str, metadata: dict[str, str], sharded: bool) -> None:
    """All ranks call it if the run is `sharded`. Without a shared disk, the first gathers and writes everything."""
    shards = {name: x for name, x in tensors.items() if is_shard(x)} if sharded and _all_see(folder) else {}
    if shards:
        _write_shards(shards, folder / kind)
    others = {name: whole(tensor) for name, tensor in tensors.items() if name not in shards}
    if not sharded or dist.get_rank() == 0:
        save_file(others, folder / f"{kind}.safetensors", metadata or None)
        if shards and TensorFiles(folder, kind, "pt").shapes != {name: x.shape for name, x in tensors.items()}:
            raise OSError(f"the first rank does not see all that the others wrote to {folder}")


def read(files: TensorFiles, name: str, like: Tensor | None = None) -> Tensor:
    """The whole tensor, or one that is placed and sharded as `like` is."""
    if like is None or not is_shard(like):
        parts = files.parts(name)
        joined: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if like is None else joined.to(like.device, copy=True)
    parts = files.parts(name, range(first_row(like), first_row(like) + len(local(like))))
    result = torch.empty_like(like, dtype=parts[0].dtype if parts else like.dtype)
    if parts:
        local(result).copy_(torch.cat(parts))
    return result


def _all_see(folder: Path) -> bool:
    """The first rank has just made it."""
    seen: list[bool | None] = [None] * dist.get_world_size()
    dist.all_gather_object(seen, folder.is_dir())
    return all(seen)


def _write_shards(shards: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as checkpoint

    starts = list(accumulate((x.numel() for x in shards.values()), initial=0))
    files = {name: 1 + FILES * start // starts[-1] for name, start in zip(shards, starts, strict=False)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)  # type: ignore[attr-defined]
    try:
        checkpoint.save({name: x.detach() for name, x in shards.items()}, storage_writer=writer)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank}: {cause}") from error
