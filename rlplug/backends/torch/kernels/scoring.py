"""From queries and keys to attention's weights, where no fused kernel does that."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`, as in Gemma 2."""
    sinks: Tensor | None = None
    """A logit for each head, [kv heads, group], that takes a share of the softmax and has no value, as in gpt-oss."""

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None

    def weights(self, products: Tensor, mask: Tensor) -> Tensor:
        """From float32 [..., kv heads, group, keys]."""
        if self.cap is None:
            scores = mask.add(products, alpha=self.scale)
        else:
            scores = mask.add((products * (self.scale / self.cap)).tanh(), alpha=self.cap)
        if self.sinks is None:
            return scores.softmax(-1)
        return torch.cat([scores, self.sinks.float().expand(scores.shape[:-1])[..., None]], -1).softmax(-1)[..., :-1]


def float32_scores(query: Tensor, keys: Tensor) -> Tensor:
    """`query @ keys`, batched over two axes. In 16 bits, a score of 100, as Qwen2's biases give, is off by 0.25."""
    with torch.autocast(query.device.type, enabled=False):
        if query.dtype == torch.float32 or not _widens(query.device, query.dtype):
            return query.float() @ keys.float()
        return torch.bmm(query.flatten(0, 1), keys.flatten(0, 1), torch.float32).view(*query.shape[:-1], -1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    return _has_widening_bmm(device, dtype)


@cache
def _has_widening_bmm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel gives float32 from 16-bit inputs, as CUDA's does. It saves a float32 copy of the KV cache."""
    x = torch.arange(64, device=device).view(1, 8, 8).to(dtype)
    try:
        return torch.equal(torch.bmm(x, x, torch.float32), x.float() @ x.float())
    except RuntimeError:  # There is none for this device.
        return False


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(seen, 0.0, -torch.inf).to(dtype)
