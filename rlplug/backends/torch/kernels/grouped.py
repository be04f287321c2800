"""One matmul for all of a layer's experts, each on its own rows."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8
"""The kernel needs both sides of a matrix to be multiples of this."""


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is [experts, outputs, inputs], and `ends` has one past each expert's last row."""
    aligned = not any(size % ALIGNMENT for size in weights.shape[1:])
    return (_at_once if aligned and _has_kernel(rows.device, rows.dtype) else _in_turn)(rows, weights, ends)


def _at_once(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(rows, weights.mT, offs=ends)


def _in_turn(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(part, weight) for part, weight in zip(parts, weights.unbind(), strict=True)])


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it gives the loop's values and gradients, also for an expert without rows. Small integers are exact."""

    def integers(*shape: int) -> Tensor:
        return (torch.arange(torch.Size(shape).numel(), device=device) % 3 - 1).view(shape).to(dtype)

    inputs = integers(7, 8).requires_grad_(), integers(3, 16, 8).requires_grad_()
    ends, results = torch.tensor([3, 3, 7], dtype=torch.int32, device=device), []
    # Activation checkpointing may be recording, and must not count these tensors.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        for method in (_in_turn, _at_once):
            try:
                output = method(*inputs, ends)
                results.append([output, *torch.autograd.grad(output, inputs, integers(7, 16))])
            except RuntimeError:  # There is none for this device and type.
                return False
    return all(map(torch.equal, *results))
