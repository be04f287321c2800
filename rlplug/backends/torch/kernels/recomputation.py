"""Keeps less for the backward pass, by recomputing the cheap steps between the products. No product is repeated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def recompute_cheap_ops(model: Any, dtype: torch.dtype) -> None:
    """For the architectures in `attention.EXACT`, whose parts these names are known to mean."""
    for block in getattr(model.base_model, "layers", ()):
        # Llama's "post-attention" norm feeds the MLP. That of Gemma 3 and OLMo 2 is added to the residual.
        before_mlp = "pre_feedforward" if hasattr(block, "post_feedforward_layernorm") else "post_attention"
        for name in ("input", before_mlp):
            if norm := getattr(block, f"{name}_layernorm", None):
                norm.forward = partial(recomputed, partial(_rounded, norm.forward, dtype))
        if hasattr(block.mlp, "gate_proj") and type(block.mlp.down_proj) is torch.nn.Linear:
            block.mlp.forward = partial(_gated, block.mlp)


def _rounded(norm: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    """Once, where autocast would make and keep a copy for each projection."""
    return norm(x).to(dtype)


def _gated(mlp: Any, x: Tensor) -> Tensor:
    # Recomputing stops once it has the last product's inputs.
    return recomputed(lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), mlp.gate_proj(x), mlp.up_proj(x))


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output
