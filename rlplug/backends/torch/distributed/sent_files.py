"""Brings the files that rank 0 reads, a model's and a checkpoint's, to machines that may have disks of their own.

All ranks call these functions together.
"""

import hashlib
import json
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlplug.backends.hf.hub import FILES
from rlplug.backends.tensor_files import TensorFiles
from rlplug.backends.torch.distributed.machines import first_rank_here
from rlplug.runs.hashes import HASHING_THREADS
from rlplug.toolkit.paths import cache_folder

logger = logging.getLogger(__name__)
CHUNK_BYTES = 2**26


def from_first_rank(value: Any) -> Any:
    """Rank 0's `value`."""
    values = [value]
    dist.broadcast_object_list(values, src=0)
    return values[0]


def from_each_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def local_model_folder(folder: Path) -> Path:
    """A folder on this machine with the files that rank 0 has in `folder`, which holds a model or an adapter.

    That is the same path if its files are the same. Otherwise it is a copy in rlplug's cache, which is sent once.
    """
    is_first_here = dist.get_rank() == first_rank_here()
    own = _hashes(folder) if is_first_here else None
    wanted = from_first_rank(own)
    path = folder
    if is_first_here and own != wanted:
        digest = hashlib.sha256(json.dumps(wanted).encode()).hexdigest()[:16]
        path = cache_folder() / "received" / digest
    is_missing = is_first_here and not path.is_dir()
    if any(from_each_rank(is_missing)):
        _send(folder, list(wanted), path if is_missing else None)
    paths: list[Path] = from_each_rank(path)  # The other ranks also wait here until the copy is whole.
    return paths[first_rank_here()]


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted({file for pattern in [*FILES, "*.py"] for file in folder.glob(pattern) if file.is_file()})
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip([file.name for file in files], pool.map(_hash, files), strict=True))


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _send(folder: Path, names: list[str], target: Path | None) -> None:
    """Broadcasts rank 0's files. A rank with a `target` writes them there, so that it appears whole or not at all."""
    if target is None:
        for name in names:
            _send_file(folder / name, None)
        return
    logger.info("This machine lacks the first one's files in %s. It receives a copy in %s.", folder, target)
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
        draft = Path(scratch, "files")
        draft.mkdir()
        for name in names:
            _send_file(folder / name, draft / name)
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():  # Otherwise a machine with the same cache has been quicker.
                raise


def _send_file(source: Path, target: Path | None) -> None:
    with ExitStack() as files:
        reader = files.enter_context(source.open("rb")) if dist.get_rank() == 0 else None
        writer = files.enter_context(target.open("wb")) if target else None
        while chunk := from_first_rank(reader.read(CHUNK_BYTES) if reader else None):
            if writer:
                writer.write(chunk)


class SentTensorFiles(TensorFiles):
    """A checkpoint's tensors, which rank 0 reads and broadcasts one at a time. All ranks must ask for the same ones.

    No other machine looks at its own disk, where an earlier run may have left other weights under the same path.
    """

    def __init__(self, folder: Path, kind: str, framework: str, device: torch.device) -> None:
        self._device = device
        header = None
        if dist.get_rank() == 0:
            super().__init__(folder, kind, framework)
            header = self.metadata, self.shapes
        self.metadata, self.shapes = from_first_rank(header)

    def parts(self, name: str, rows: range | None = None) -> list[Any]:
        if dist.get_rank() == 0:
            parts = super().parts(name)
            tensor = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self._device)
            from_first_rank(tensor.dtype)
        else:
            tensor = torch.empty(self.shapes[name], dtype=from_first_rank(None), device=self._device)
        dist.broadcast(tensor, src=0)
        return [(tensor if rows is None else tensor[rows.start : rows.stop]).cpu()]
