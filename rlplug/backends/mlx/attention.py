"""Attention over a prefix tree, plugged in through mlx-lm's cache objects, which supply positions, keys and masks."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends.prefix_tree import Ints, Tree

BLOCK = {"cpu": 32, "gpu": 128}
"""Queries that share their keys. Fewer waste less on masked pairs, and more suit a GPU."""
EXACT = {"cohere", "gemma", "gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"}
"""Architectures whose tokens meet only in attention. The tests hold each equal to the model's own forward pass."""


def why_inexact(model: Any) -> str | None:
    if model.model_type not in EXACT or not type(model).__module__.startswith("mlx_lm.models."):
        return f"it has not been verified for the architecture {model.model_type}"
    scaling = getattr(model.args, "rope_scaling", None) or {}
    dynamic = {scaling.get("type"), scaling.get("rope_type")} & {"dynamic", "longrope", "su"}
    return "its rotary embedding depends on the batch's length" if dynamic else None


class TokenRope(nn.Module):
    """A layer's own rotary embedding, given a position for each token. MLX takes one a row, so each gets a row."""

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.rope = rope

    def __call__(self, x: mx.array, offset: Any = 0) -> Any:
        if not isinstance(offset, mx.array):
            return self.rope(x, offset=offset)
        rows, heads, length, size = x.shape
        turned = self.rope(x.transpose(0, 2, 1, 3).reshape(rows * length, heads, 1, size), offset=offset.flatten())
        return turned.reshape(rows, length, heads, size).transpose(0, 2, 1, 3)


def allow_token_positions(model: Any) -> None:
    for layer in model.layers:
        layer.self_attn.rope = TokenRope(layer.self_attn.rope)


class TreeCache:
    """Each of the tree's blocks is a row, whose keys are gathered from its ancestors and itself. It keeps no state."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._blocks = tree, tree.blocks(BLOCK["cpu" if mx.default_device() == mx.cpu else "gpu"])
        self._queries, self._keys = (stacked([block[part] for block in self._blocks]) for part in (0, 1))
        width = self._queries.shape[1]
        self.slots = np.concatenate([row * width + np.arange(len(run)) for row, (run, _) in enumerate(self._blocks)])
        """Where each node is among the rows' tokens."""
        self.offset = mx.array(tree.positions[self._queries], mx.int32)
        self._gathered = mx.array(self.slots[self._keys])

    def hidden_states(self, model: Any, caches: list[Any] | None = None) -> mx.array:
        """By slot."""
        hidden: mx.array = model.model(mx.array(self._tree.tokens[self._queries]), caches or [self] * len(model.layers))
        return hidden.flatten(0, 1)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        masks = np.stack([self._tree.mask(*rows, window_size) for rows in zip(self._queries, self._keys, strict=True)])
        real = np.arange(self._keys.shape[1]) < np.array([len(keys) for _, keys in self._blocks])[:, None]
        return mx.array((masks & real[:, None])[:, None])

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return gather(keys, self._gathered), gather(values, self._gathered)


def gather(x: mx.array, slots: mx.array) -> mx.array:
    """From [rows, heads, tokens, size], the tokens at `slots` [other rows, other tokens], in the same layout."""
    return x.transpose(0, 2, 1, 3).flatten(0, 1)[slots].transpose(0, 2, 1, 3)


def stacked(rows: list[Ints], width: int | None = None) -> Ints:
    """Short rows repeat their last entry."""
    return np.stack([np.pad(row, (0, (width or max(map(len, rows))) - len(row)), "edge") for row in rows])
