"""The Reactive Transformer and its critic. Memory is [rows, layers, slots, width]."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rlplug_memory.nn.layers import Cache, Layer, MemoryAttention, rotation


@dataclass(frozen=True)
class Shape:
    tokens: int
    layers: int
    width: int
    heads: int
    feed_forward: int

    def stack(self, reads_memory: bool = True) -> nn.ModuleList:
        return nn.ModuleList(Layer(self.width, self.heads, self.feed_forward, reads_memory) for _ in range(self.layers))

    def rotation(self, positions: Tensor) -> Tensor:
        return rotation(positions, self.width // self.heads)


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, padded on the left so that all rows end together, and which of them are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = [token for row in rows for token in row]
    return torch.as_tensor(ids, device=device), torch.as_tensor(real, device=device)


def positions(real: Tensor) -> Tensor:
    return real.cumsum(1) - 1


class ReactiveTransformer(nn.Module):
    """A causal decoder that reads memory, and an encoder and memory attention that write it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.tokens, shape.width)
        self.decoder, self.encoder = shape.stack(), shape.stack()
        self.memory_attention = nn.ModuleList(MemoryAttention(shape.width, shape.heads) for _ in range(shape.layers))
        self.norm, self.head = nn.RMSNorm(shape.width, 1e-6), nn.Linear(shape.width, shape.tokens, bias=False)
        # A parameter, so that checkpoints hold it. It is frozen as soon as the optimiser has listed it.
        self.reward_embedding = nn.Parameter(self.embedding.weight.detach().clone())

    def write(self, memory: Tensor, ids: Tensor, real: Tensor) -> Tensor:
        """The memory after one interaction for each row."""
        rotated, visible = self.shape.rotation(positions(real)), real[:, None, None, :]
        x, written = self.embedding(ids), []
        for layer, attention, slots in zip(self.encoder, self.memory_attention, memory.unbind(1), strict=True):
            x = layer(x, rotated, visible, slots, Cache())
            written.append(attention(slots, x, rotated, visible))
        return torch.stack(written, 1)

    def read(self, memory: Tensor, ids: Tensor, real: Tensor, caches: Sequence[Cache] | None = None) -> Tensor:
        """The decoder's states at `ids`. `real` also covers the earlier tokens that `caches` hold."""
        new, places = ids.shape[1], torch.arange(real.shape[1], device=real.device)
        rotated, own = self.shape.rotation(positions(real)[:, -new:]), places[-new:, None]
        # Padding sees itself, since a row of attention with nothing to see is NaN on some devices.
        visible = (real[:, None, None, :] & (places < own)) | (places == own)
        x = self.embedding(ids)
        for layer, slots, cache in zip(self.decoder, memory.unbind(1), caches or self.caches(), strict=True):
            x = layer(x, rotated, visible, slots, cache)
        states: Tensor = self.norm(x)
        return states

    def caches(self) -> list[Cache]:
        return [Cache() for _ in self.decoder]


class ValueEncoder(nn.Module):
    """An encoder without memory, a mean over the real tokens, and a linear head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding, self.encoder = nn.Embedding(shape.tokens, shape.width), shape.stack(reads_memory=False)
        self.head = nn.Linear(shape.width, 1)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # Random first values would be noise in the first advantages.

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        rotated, x = self.shape.rotation(positions(real)), self.embedding(ids)
        for layer in self.encoder:
            x = layer(x, rotated, real[:, None, None, :], None, Cache())
        values: Tensor = self.head((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return values[:, 0]
