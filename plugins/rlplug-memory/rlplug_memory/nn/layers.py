"""The Reactive Transformer's blocks. Tensors are [rows, tokens or slots, width]."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

KeysValues = tuple[Tensor, Tensor]


def rotation(positions: Tensor, size: int) -> Tensor:
    """The cosines and sines by which RoPE turns heads of `size`, at positions of shape [rows or 1, tokens]."""
    frequencies = 10000.0 ** (-torch.arange(0, size, 2, device=positions.device) / size)
    angles = positions[..., None, :, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(heads: Tensor, by: Tensor | None) -> Tensor:
    if by is None:
        return heads
    (first, second), (cos, sin) = heads.chunk(2, -1), by
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Attention(nn.Module):
    """Either side may be tokens, which are rotated by their positions, or slots, which have none."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def keys_values(self, source: Tensor, rotated: Tensor | None) -> KeysValues:
        return rotate(self._split(self.key(source)), rotated), self._split(self.value(source))

    def forward(self, x: Tensor, rotated: Tensor | None, source: KeysValues, visible: Tensor | None) -> Tensor:
        queries = rotate(self._split(self.query(x)), rotated)
        mixed = functional.scaled_dot_product_attention(queries, *source, attn_mask=visible)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output

    def _split(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)


@dataclass
class Cache:
    """One layer's keys and values, while a completion is decoded."""

    tokens: KeysValues | None = None
    slots: KeysValues | None = None

    def keep(self, rows: Tensor) -> None:
        assert self.tokens and self.slots
        self.tokens, self.slots = ((keys[rows], values[rows]) for keys, values in (self.tokens, self.slots))


class Layer(nn.Module):
    """Self-attention, cross-attention to this layer's memory, and a gated feed-forward block."""

    def __init__(self, width: int, heads: int, hidden: int, reads_memory: bool = True) -> None:
        super().__init__()
        self.self_norm, self.self_attention = nn.RMSNorm(width, 1e-6), Attention(width, heads)
        if reads_memory:
            self.cross_norm, self.cross_attention = nn.RMSNorm(width, 1e-6), Attention(width, heads)
        self.feed_norm = nn.RMSNorm(width, 1e-6)
        self.up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, rotated: Tensor, visible: Tensor, memory: Tensor | None, cache: Cache) -> Tensor:
        normed = self.self_norm(x)
        keys, values = self.self_attention.keys_values(normed, rotated)
        if cache.tokens:
            keys, values = torch.cat([cache.tokens[0], keys], 2), torch.cat([cache.tokens[1], values], 2)
        cache.tokens = keys, values
        x = x + self.self_attention(normed, rotated, cache.tokens, visible)
        if memory is not None:
            cache.slots = cache.slots or self.cross_attention.keys_values(memory, None)
            x = x + self.cross_attention(self.cross_norm(x), rotated, cache.slots, None)
        gate, linear = self.up(self.feed_norm(x)).chunk(2, -1)
        output: Tensor = x + self.down(functional.silu(gate) * linear)
        return output


class MemoryNorm(nn.Module):
    """A gated mix of the slots as they are, and divided by the root of their RMS. It starts almost shut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.gate = nn.Parameter(torch.ones(width)), nn.Parameter(torch.tensor([-4.0]))

    def forward(self, x: Tensor) -> Tensor:
        # Unlike the root of a mean, the norm has a gradient at an all-zero slot.
        rms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        gate = self.gate.sigmoid()
        return gate * self.weight * x / (rms + 1e-6).sqrt() + (1 - gate) * x


class MemoryAttention(nn.Module):
    """Adds to each slot what it attends to in one encoder layer's states."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = MemoryNorm(width), Attention(width, heads)

    def forward(self, memory: Tensor, states: Tensor, rotated: Tensor, visible: Tensor) -> Tensor:
        update: Tensor = self.attention(self.norm(memory), None, self.attention.keys_values(states, rotated), visible)
        return memory + update
