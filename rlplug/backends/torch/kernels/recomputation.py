"""Activation checkpointing: of whole layers, or only of the cheap steps between matmuls, which repeats no matmul."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlplug.interfaces.errors import RlplugError

Weights: TypeAlias = Callable[[], AbstractContextManager[None]]
"""Gives the model the weights that its forward pass had."""


def recompute_layers(model: Any, weights: Weights) -> None:
    """transformers' own checkpointing acts only in training mode, which also turns dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise RlplugError(
            f"{type(model).__name__} has no layers to recompute. Set backend.gradient_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(_recomputed, weights, layer.forward)


def recompute_cheap_ops(model: Any, dtype: torch.dtype, weights: Weights) -> None:
    """The norms and the MLP's gating, for the architectures in `attention.EXACT`, whose parts have these names."""
    for block in getattr(model.base_model, "layers", ()):
        # Llama's "post-attention" norm feeds the MLP. That of Gemma 3 and OLMo 2 is added to the residual.
        before_mlp = "pre_feedforward" if hasattr(block, "post_feedforward_layernorm") else "post_attention"
        for name in ("input", before_mlp):
            if norm := getattr(block, f"{name}_layernorm", None):
                norm.forward = partial(_recomputed, weights, partial(_cast_once, norm.forward, dtype))
        if hasattr(block.mlp, "gate_proj") and type(block.mlp.down_proj) is torch.nn.Linear:
            block.mlp.forward = partial(_gated, weights, block.mlp)


def _cast_once(norm: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    """Autocast would make and keep a copy for each projection."""
    return norm(x).to(dtype)


def _gated(weights: Weights, mlp: Any, x: Tensor) -> Any:
    # Recomputing stops once it has the last matmul's inputs.
    return _recomputed(weights, lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), mlp.gate_proj(x), mlp.up_proj(x))


def _recomputed(weights: Weights, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(
        partial(function, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), weights()),
    )
