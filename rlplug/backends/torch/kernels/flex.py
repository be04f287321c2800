"""Attention over a prefix tree as one FlexAttention kernel, which skips the blocks that no query sees.

In depth-first order a query q sees a key k if `k <= q < ends[k]`. No dense mask is made, on the host or the device.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rlplug.backends.prefix_tree import Ints, Tree
from rlplug.backends.torch.kernels.compiling import for_every_size
from rlplug.backends.torch.kernels.scoring import Scoring, additive
from rlplug.backends.torch.transfers import upload
from rlplug.interfaces.errors import first_line

logger = logging.getLogger(__name__)
BLOCK = 128
"""Queries and keys are padded to a multiple, so that one kernel serves every size."""
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a relative error. A wrong mask makes a far larger one."""
refusals: list[str] = []
"""Why the probe has refused a kernel in this process."""


class FlexTree:
    def __init__(self, tree: Tree, nodes: Ints, device: torch.device, dtype: torch.dtype) -> None:
        self._tree, self._nodes, self._device, self._dtype = tree, nodes, device, dtype
        self._masks: dict[int | None, BlockMask] = {}

    def can_attend(self, query: Tensor, scoring: Scoring) -> bool:
        heads, group, _, size = query.shape
        kind = replace(scoring, window=None, sinks=None), scoring.sinks is not None
        return _works(self._device, self._dtype, heads, group, size, *kind)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.window not in self._masks:
            self._masks[scoring.window] = block_mask(self._tree, self._nodes, scoring.window, self._device)
        (heads, group, count, _), mask, sinks = query.shape, self._masks[scoring.window], scoring.sinks
        inputs = (F.pad(x.to(self._dtype), (0, 0, 0, -x.shape[1] % BLOCK)) for x in (query.flatten(0, 1), key, value))
        with torch.autocast(self._device.type, enabled=False):
            results = _kernel()(
                *(x[None].contiguous() for x in inputs), mask, scoring.scale, scoring.cap, sinks is not None
            )
        output: Tensor = results[0][0, :, :count].unflatten(0, (heads, group))
        if sinks is not None:  # A sink's share of the softmax is taken from all the keys alike.
            totals = results[1][0, :, :count].unflatten(0, (heads, group))
            output = (output * (totals - sinks.float()[..., None]).sigmoid()[..., None]).to(self._dtype)
        return output


def block_mask(tree: Tree, nodes: Ints, window: int | None, device: torch.device) -> BlockMask:
    """A padding query repeats the last one, and a padding key has no descendants."""
    nodes = np.pad(nodes, (0, -len(nodes) % BLOCK), "edge")
    ends, positions = (np.pad(x, (0, -len(x) % BLOCK)) for x in (tree.ends, tree.positions))
    earliest = positions[nodes] - (window - 1) if window else np.zeros_like(nodes)
    some = np.zeros((len(nodes) // BLOCK, len(ends) // BLOCK), bool)
    for row, run in zip(some, runs := nodes.reshape(-1, BLOCK), strict=True):
        row[tree.keys(run, window) // BLOCK] = True
    whole = (np.arange(BLOCK - 1, len(ends), BLOCK) <= runs[:, :1]) & (ends.reshape(-1, BLOCK).min(1) > runs[:, -1:])
    whole &= positions.reshape(-1, BLOCK).min(1) >= earliest.reshape(-1, BLOCK).max(1, keepdims=True)
    node_of, earliest_of, end_of, position_of = (upload(x, device) for x in (nodes, earliest, ends, positions))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= node_of[query]) & (end_of[key] > node_of[query]) & (position_of[key] >= earliest_of[query])

    lists = [upload(x[None, None], device) for blocks in (some & ~whole, whole) for x in _listed(blocks)]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=BLOCK, mask_mod=sees)  # type: ignore[misc,arg-type]


def _listed(blocks: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each block of queries, how many blocks of keys it has, and those first among all."""
    return blocks.sum(1, dtype=np.int32), np.argsort(~blocks, 1, kind="stable").astype(np.int32)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, cap: float | None, totals: bool
) -> Any:
    """The output, and with `totals` the log of each query's sum of weights."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    if not totals:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True), None
    output, more = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return output, more.lse


@cache
def _kernel() -> Callable[..., Any]:
    return for_every_size(_attend)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _works(
    device: torch.device, dtype: torch.dtype, heads: int, group: int, size: int, scoring: Scoring, sinks: bool
) -> bool:
    """Whether values and gradients equal those under the dense mask, on two trees, of which one has a window."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype).to(device).requires_grad_()

    def error(trunk: int, window: int | None) -> float:
        tree = Tree.of([[0] * trunk + [branch] * 70 for branch in (1, 2, 3)])
        nodes = np.arange(5, count := len(tree.tokens))
        inputs = query, key, value = (
            normal(heads, group, len(nodes), size),
            normal(heads, count, size),
            normal(heads, count, size),
        )
        own = replace(scoring, window=window, sinks=normal(heads, group) if sinks else None)
        mask = additive(upload(tree.mask(nodes, np.arange(count), window), device), torch.float32)
        weights = own.weights(torch.einsum("hgqd,hkd->qhgk", query.float(), key.float()), mask[:, None, None])
        dense = torch.einsum("qhgk,hkd->hgqd", weights, value.float())
        outputs = FlexTree(tree, nodes, device, dtype).attend(query, key, value, own), dense
        cotangent = normal(*query.shape).detach()
        ours, theirs = ([x, *torch.autograd.grad(x, inputs, cotangent.to(x.dtype))] for x in outputs)
        with torch.no_grad():  # Scoring and prefill have a kernel of their own.
            ours.append(FlexTree(tree, nodes, device, dtype).attend(query, key, value, own))
        theirs.append(dense)
        errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(ours, theirs, strict=True)]
        return float(torch.stack(errors).detach().max())

    # Activation checkpointing may be recording, and must not count these tensors.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), torch.autocast(device.type, enabled=False):
        try:
            worst = np.max([error(150, None), error(400, 50)])
            obstacle = None if worst <= TOLERANCE[dtype] else f"it is off by {worst:.2g}"
        except Exception as failure:  # Whatever the compiler raises, the other kernel does without it.
            obstacle = f"{first_line(getattr(failure, 'inner_exception', failure)):.200}"
    if obstacle:
        refusals.append(obstacle)
        logger.warning("Tree attention runs without FlexAttention: %s.", obstacle)
    return obstacle is None
