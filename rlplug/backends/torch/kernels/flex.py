"""Attention over a prefix tree as one FlexAttention kernel, which `TreeLayout` uses on CUDA.

FlexAttention divides the [queries, keys] matrix into square *blocks*. It skips a block in which no query sees a key,
computes a *full* block without a mask, and asks a mask function only within a *partial* one. That function is the
tree's rule, `k <= q < ends[k]` (`prefix_tree/tree.py`), so no dense mask is made on the host or the device.

`_works` compiles each kind of attention twice, with gradients and without, and *probes* it: it compares the kernel with
dense attention. torch.compile compiles again if a call differs in its grad mode, strides or autocast settings. So
`FlexTree` makes every later call match one of those two, and nothing compiles in mid-run.

A `Scoring` holds attention's settings: scale, window, cap and sinks (`scoring.py`). Among the axes, `heads` are KV
heads, `group` is the query heads for each, and `size` is the dimension of a head. A *node* is a token of the tree.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rlplug.backends.prefix_tree import Ints, Tree
from rlplug.backends.torch.kernels.compiling import failure_reason, for_every_size
from rlplug.backends.torch.kernels.recomputation import hidden_from_checkpointing
from rlplug.backends.torch.kernels.scoring import Scoring, additive
from rlplug.backends.torch.transfers import upload

logger = logging.getLogger(__name__)
BLOCK = 128
"""The side of a block. Queries and keys are padded to a multiple of it, so that one kernel serves every length."""
FEWEST_BLOCKS = 2
"""The fewest blocks along each side. It is not 1, since the compiler treats a size of 1 as a special case."""
MOST_ELEMENTS = 2**31 - 1
"""The largest tensor that the kernel's 32-bit indices can address. `can_attend` refuses a larger one."""
TUNING_TOKENS = 4096
"""The tokens of the first call, for which the compiler tunes its kernels."""
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The relative error that the probe allows. A wrong mask makes a far larger one."""
refusals: list[str] = []
"""The reasons for which the probe has refused kernels in this process."""


def runs_on(device: torch.device) -> bool:
    """False before Ampere, where Triton uses no tensor cores and the kernel does not fit in shared memory."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


class FlexTree:
    """The attention of one tree, for the queries of `nodes`. Shapes are those of `Layout.attend`."""

    def __init__(self, tree: Tree, nodes: Ints, device: torch.device, dtype: torch.dtype) -> None:
        self._tree = tree
        self._nodes = nodes
        self._device = device
        self._dtype = dtype
        self._masks: dict[int | None, BlockMask] = {}
        """By window."""

    def can_attend(self, query: Tensor, scoring: Scoring) -> bool:
        """Whether the kernel can take this call. The first call for a kind of attention compiles and probes it."""
        heads, group, count, size = query.shape
        query_elements = heads * group * _padded_length(count) * size
        key_elements = heads * _padded_length(len(self._tree.tokens)) * size
        if max(query_elements, key_elements) > MOST_ELEMENTS:
            return False
        # The window and the sinks' values are inputs, so one kernel serves them all.
        compiled_in = replace(scoring, window=None, sinks=None)
        return _works(self._device, self._dtype, heads, group, size, compiled_in, scoring.sinks is not None)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        heads, group, count, _ = query.shape
        padded_output, logsumexp = self._call_kernel([query.flatten(0, 1), key, value], scoring)
        output: Tensor = padded_output[0, :, :count].unflatten(0, (heads, group))
        if scoring.sinks is None:
            return output
        # A sink adds exp(sink) to the softmax's denominator Z = exp(logsumexp). That scales the output by
        # Z / (Z + exp(sink)) = sigmoid(logsumexp - sink).
        logsumexp = logsumexp[0, :, :count].unflatten(0, (heads, group))
        share_of_keys: Tensor = (logsumexp - scoring.sinks.float()[..., None]).sigmoid()
        return (output * share_of_keys[..., None]).to(self._dtype)

    def _call_kernel(self, inputs: list[Tensor], scoring: Scoring) -> Any:
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        # A change in any of these modes, or in `requires_grad`, recompiles, so all are set here. Autocast is off, and
        # its float16 has no effect but to be the same in every call.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            torch.autocast(self._device.type, torch.float16, enabled=False, cache_enabled=False),
        ):
            if scoring.window not in self._masks:
                self._masks[scoring.window] = block_mask(self._tree, self._nodes, scoring.window, self._device)
            padded = [self._padded(x).requires_grad_(trains) for x in inputs]
            options = _kernel_options(self._device, inputs[0].shape[-1])
            with_logsumexp = scoring.sinks is not None
            return _kernel()(*padded, self._masks[scoring.window], scoring.scale, scoring.cap, with_logsumexp, options)

    def _padded(self, x: Tensor) -> Tensor:
        """From [heads, tokens, size] to [1, heads, padded tokens, size].

        It is always a new tensor, since the compiler also tells calls apart by strides and by a view's base.
        """
        heads, count, size = x.shape
        padded = x.new_zeros((1, heads, _padded_length(count), size), dtype=self._dtype)
        padded[0, :, :count] = x
        return padded


@cache
def _kernel_options(device: torch.device, size: int) -> dict[str, int] | None:
    """Smaller tiles, for a card with too little shared memory.

    On all of Ampere and Ada, torch chooses its tiles for an A100. For heads of size 256, they take 112 KB.
    """
    if device.type != "cuda" or size <= 128:
        return None
    card: Any = torch.cuda.get_device_properties(device)
    if card.shared_memory_per_block_optin >= 112 * 1024:
        return None
    # The sides of Triton's tiles, in the forward pass and in the two halves of the backward pass.
    return dict.fromkeys(["BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"], 32) | {"num_stages": 2}


def _padded_length(count: int) -> int:
    return max(count + -count % BLOCK, FEWEST_BLOCKS * BLOCK)


def block_mask(tree: Tree, nodes: Ints, window: int | None, device: torch.device) -> BlockMask:
    """FlexAttention's mask for the queries of `nodes`, and the keys of the whole tree."""
    # A padding query repeats the last one. A padding key has the end 0, so no query sees it.
    nodes = np.pad(nodes, (0, _padded_length(len(nodes)) - len(nodes)), "edge")
    key_count = _padded_length(len(tree.tokens))
    ends = np.pad(tree.ends, (0, key_count - len(tree.tokens)))
    positions = np.pad(tree.positions, (0, key_count - len(tree.tokens)))
    window_starts = positions[nodes] - (window - 1) if window else np.zeros_like(nodes)
    reach = tree.reach(nodes, window)  # Within Gemma's images, a query sees what the image's last node does.

    query_blocks = reach.reshape(-1, BLOCK)
    # Each of these arrays of booleans is [query blocks, key blocks].
    any_seen = np.zeros((len(query_blocks), key_count // BLOCK), bool)
    for index, queries in enumerate(nodes.reshape(-1, BLOCK)):
        any_seen[index, tree.keys(queries, window) // BLOCK] = True
    # A block is full if all its keys precede all its queries, have them as descendants, and lie in their windows.
    all_precede = np.arange(BLOCK - 1, key_count, BLOCK) <= query_blocks[:, :1]
    all_reach = ends.reshape(-1, BLOCK).min(1) > query_blocks[:, -1:]
    all_in_window = positions.reshape(-1, BLOCK).min(1) >= window_starts.reshape(-1, BLOCK).max(1, keepdims=True)
    full = all_precede & all_reach & all_in_window
    partial = any_seen & ~full

    node_of = upload(reach, device)
    window_start_of = upload(window_starts, device)
    end_of = upload(ends, device)
    position_of = upload(positions, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= node_of[query]) & (end_of[key] > node_of[query]) & (position_of[key] >= window_start_of[query])

    partial_counts, partial_indices = _block_lists(partial, device)
    full_counts, full_indices = _block_lists(full, device)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, BLOCK_SIZE=BLOCK, mask_mod=sees
    )


def _block_lists(chosen: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """`BlockMask`'s form: for each query block, how many key blocks are chosen, and all indices, chosen first."""
    counts = chosen.sum(1, dtype=np.int32)
    indices = np.argsort(~chosen, 1, kind="stable").astype(np.int32)
    return upload(counts[None, None], device), upload(indices[None, None], device)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float,
    cap: float | None,
    with_logsumexp: bool,
    options: Any,
) -> Any:
    """The function that is compiled. Returns the output, and the logsumexp of each query's scores or None."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    if not with_logsumexp:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=options), None
    output, more = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=options, return_aux=AuxRequest(lse=True)
    )
    return output, more.lse


@cache
def _kernel() -> Callable[..., Any]:
    return for_every_size(_attend)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _works(
    device: torch.device, dtype: torch.dtype, heads: int, group: int, size: int, scoring: Scoring, has_sinks: bool
) -> bool:
    """Compiles the kernel for this kind of attention, and compares it with dense attention. It warns if that fails."""
    probe = _KernelProbe(device, dtype, heads, group, size, scoring, has_sinks, torch.Generator().manual_seed(0))
    with hidden_from_checkpointing(), torch.autocast(device.type, enabled=False):
        try:
            if device.type == "cuda":
                probe.tune()
            # Neither prefix ends at a block's edge. The first case has a full block and partial ones, and in
            # the second the window hides whole blocks of the prefix.
            worst = np.max([probe.error(prefix=150, window=None), probe.error(prefix=400, window=50)])
            reason = None if worst <= TOLERANCE[dtype] else f"it is off by {worst:.2g}"
        except torch.OutOfMemoryError:  # That says nothing of the kernel. The caller may free memory and try again.
            raise
        except Exception as failure:  # A compiler may raise anything, and `TreeLayout` can do without this kernel.
            reason = failure_reason(failure)
    if reason:
        refusals.append(reason)
        logger.warning("Tree attention runs without FlexAttention: %s.", reason)
    return reason is None


@dataclass(frozen=True)
class _KernelProbe:
    """Calls the kernel for one kind of attention on made-up inputs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    group: int
    size: int
    scoring: Scoring
    has_sinks: bool
    generator: torch.Generator

    def tune(self) -> None:
        """Makes the first calls, with gradients and without, at a realistic size."""
        flex = FlexTree(Tree.of([[0] * TUNING_TOKENS]), np.arange(TUNING_TOKENS), self.device, self.dtype)
        shape = self.heads, self.group, TUNING_TOKENS, self.size
        query = torch.zeros(shape, dtype=self.dtype, device=self.device, requires_grad=True)
        scoring = self._scoring_with(window=None)
        flex.attend(query, query[:, 0], query[:, 0], scoring).sum().backward()
        with torch.no_grad():
            flex.attend(query, query[:, 0], query[:, 0], scoring)

    def error(self, prefix: int, window: int | None) -> float:
        """The worst relative error of the output and the gradients, on three branches after a common prefix."""
        # A branch is about half a block long, so some blocks hold parts of several branches.
        tree = Tree.of([[0] * prefix + [branch] * 70 for branch in (1, 2, 3)])
        count = len(tree.tokens)
        nodes = np.arange(5, count)  # As in a prefill, the first nodes have no queries.
        query = self._normal(self.heads, self.group, len(nodes), self.size)
        key = self._normal(self.heads, count, self.size)
        value = self._normal(self.heads, count, self.size)
        scoring = self._scoring_with(window)

        mask = additive(upload(tree.mask(nodes, np.arange(count), window), self.device), torch.float32)
        weights = scoring.weights(torch.einsum("hgqd,hkd->qhgk", query.float(), key.float()), mask[:, None, None])
        dense = torch.einsum("qhgk,hkd->hgqd", weights, value.float())
        output = FlexTree(tree, nodes, self.device, self.dtype).attend(query, key, value, scoring)

        d_output = self._normal(*query.shape).detach()
        actual = [output, *torch.autograd.grad(output, (query, key, value), d_output.to(output.dtype))]
        expected = [dense, *torch.autograd.grad(dense, (query, key, value), d_output.to(dense.dtype))]
        with torch.no_grad():  # Calls without gradients, such as a prefill, get a separately compiled kernel.
            actual.append(FlexTree(tree, nodes, self.device, self.dtype).attend(query, key, value, scoring))
        expected.append(dense)
        errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(actual, expected, strict=True)]
        return float(torch.stack(errors).detach().max())

    def _scoring_with(self, window: int | None) -> Scoring:
        sinks = self._normal(self.heads, self.group) if self.has_sinks else None
        return replace(self.scoring, window=window, sinks=sinks)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).to(self.device).requires_grad_()
