"""Attention over a prefix tree, plugged in through transformers' `AttentionInterface`."""

from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from rlplug.backends.prefix_tree import Tree

NAME = "rlplug_tree"
EXACT = {
    "cohere",
    "gemma",
    "gemma3_text",
    "gpt2",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
}
"""Architectures whose tokens meet only in attention. The tests hold each equal to the model's own forward pass."""


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """From a query [kv heads, group, tokens, size], and a key and value [kv heads, tokens, size]."""


def why_inexact(model: Any) -> str | None:
    config = model.config
    if config.model_type not in EXACT or not type(model).__module__.startswith("transformers.models."):
        return f"it has not been verified for the architecture {config.model_type}"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in [rope, *rope.values()] if isinstance(part, dict)}
    return "its rotary embedding depends on the batch's length" if kinds & {"dynamic", "longrope"} else None


def hidden_states(model: Any, tokens: Any, positions: Any, layout: Layout) -> Tensor:
    """The last hidden state of each token of one packed row."""
    tokens, positions = (torch.as_tensor(row, device=model.device)[None] for row in (tokens, positions))
    output = model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, rlplug_layout=layout)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


class TreeLayout:
    """Each run of queries attends to its ancestors and itself, so cost follows depth and not the tree's size."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self._tree, self._device, self._dtype = tree, device, dtype
        self._blocks = tree.blocks(128 if device.type == "cpu" else 1024)
        self._keys = torch.as_tensor(np.concatenate([keys for _, keys in self._blocks]), device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # The heads that share a key go in as further queries, so that no key is repeated.
        group = query.shape[1]
        if window not in self._masks:
            self._masks[window] = [self._mask(self._tree.mask(*block, window), group) for block in self._blocks]
        # One gather and a split, because each slice would get a zero-filled gradient of the whole.
        sizes = [len(keys) for _, keys in self._blocks]
        keys, values = (x.to(self._dtype).index_select(1, self._keys)[None].split(sizes, 2) for x in (key, value))
        rows = query.to(self._dtype).transpose(1, 2).flatten(1, 2)[None]
        queries = rows.split([group * len(queries) for queries, _ in self._blocks], 2)
        outputs = [_fused(*block, scale) for block in zip(queries, keys, values, self._masks[window], strict=True)]
        return torch.cat(outputs, 2).view(len(key), -1, group, value.shape[-1]).transpose(1, 2)

    def _mask(self, seen: NDArray[np.bool_], group: int) -> Tensor:
        """Its rows start at multiples of 8, or CUDA's kernel would make and keep a copy in each layer."""
        aligned = torch.as_tensor(np.pad(seen, ((0, 0), (0, -seen.shape[1] % 8))), device=self._device)
        return additive(aligned, self._dtype).repeat_interleave(group, 0)[:, : seen.shape[1]]


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    # These keep the scores in float32. It is not cuDNN's, which is compiled anew for each shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def float32_scores(query: Tensor, keys: Tensor) -> Tensor:
    """`query @ keys`, batched over two axes. In 16 bits, a score of 100, as Qwen2's biases give, is off by 0.25."""
    with torch.autocast(query.device.type, enabled=False):
        if query.dtype == torch.float32 or not _has_widening_bmm(query.device, query.dtype):
            return query.float() @ keys.float()
        return torch.bmm(query.flatten(0, 1), keys.flatten(0, 1), torch.float32).unflatten(0, query.shape[:2])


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


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    grouped = query.squeeze(0).unflatten(0, (key.shape[1], -1))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = kwargs["rlplug_layout"].attend(
        module.layer_idx, grouped, key.squeeze(0), value.squeeze(0), scale, kwargs.get("sliding_window")
    )
    return output.permute(2, 0, 1, 3).contiguous().flatten(1, 2)[None], None


AttentionInterface.register(NAME, _attention)
