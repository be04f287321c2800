"""A checkpoint's tensors: in `KIND.safetensors`, and the sharded ones in a folder `KIND` with each rank's rows.

`torch.distributed.checkpoint` writes that folder, as safetensors too. It is read here without torch, so that any number
of ranks, and MLX, can open it.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from rlplug.interfaces.errors import RlplugError

OFFSETS = "DCP_SHARDING_INFO"


@dataclass(frozen=True)
class Piece:
    file: Path
    first_row: int
    shape: tuple[int, ...]


class TensorFiles:
    def __init__(self, folder: Path, kind: str, framework: str) -> None:
        """`framework` is safetensors' name for the type of the results."""
        self._framework, self.metadata = framework, dict[str, str]()
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for path in [folder / f"{kind}.safetensors", *sorted((folder / kind).glob("*.safetensors"))]:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                self.metadata, offsets = self.metadata or metadata, json.loads(metadata.get(OFFSETS, "{}"))
                for name in list(file.keys()):
                    first = offsets[name]["saved_offsets"][0] if name in offsets else 0
                    self._pieces[name].append(Piece(path, first, tuple(file.get_slice(name).get_shape())))
        self.shapes = {name: _whole_shape(name, pieces) for name, pieces in self._pieces.items()}

    def parts(self, name: str, rows: range | None = None) -> list[Any]:
        """What, end to end, makes the tensor or those rows of it. Nothing else is read."""
        parts = []
        for piece in self._pieces[name]:
            with safe_open(piece.file, self._framework) as file:
                if rows is None:
                    parts.append(file.get_tensor(name))
                elif (start := max(rows.start - piece.first_row, 0)) < (
                    stop := min(rows.stop - piece.first_row, piece.shape[0])
                ):
                    parts.append(file.get_slice(name)[start:stop])
        return parts


def _whole_shape(name: str, pieces: list[Piece]) -> tuple[int, ...]:
    if len(pieces) == 1 and not pieces[0].first_row:
        return pieces[0].shape
    pieces.sort(key=lambda piece: (piece.first_row, piece.shape[0]))
    rows = 0
    for piece in pieces:
        if piece.shape[0] and piece.first_row != rows:
            raise RlplugError(f"{piece.file.parent} lacks rows of {name}. Restore the checkpoint from a copy.")
        rows += piece.shape[0]
    return rows, *pieces[0].shape[1:]
