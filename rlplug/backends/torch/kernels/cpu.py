"""Faster forward passes for sampling on a CPU, which `decoding/decoder.py` swaps in. They have no gradient.

With a handful of rows, a decode step has two costs: reading the weights, and calling some eighty operators a layer.
So a Llama-like block runs in `native.c` if it is float32, and otherwise in fewer of torch's operators. Every other
linear layer takes oneDNN, with weights that are *packed*: laid out for the kernel once, and not at every matmul.

A `Scoring` holds an attention layer's scale, sliding window, soft cap and sinks (`scoring.py`).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlplug.backends.torch.kernels import native
from rlplug.backends.torch.kernels.recomputation import without_recomputation
from rlplug.backends.torch.kernels.scoring import Scoring
from rlplug.backends.torch.kernels.substitution import Substitute, substituted
from rlplug.backends.torch.towers import tower_modules

LLAMA_LIKE = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
TOWER_ROWS = 1024
"""The patches of a typical image, which a tower's weights are packed for."""


class PackedWeights:
    """A packed copy of a model's linear layers, which is valid until its weights change."""

    def __init__(self, model: Any, rows: int, dtype: torch.dtype, windows: Mapping[int, int | None]) -> None:
        """`rows` is the batch size to pack for. `windows` has the sliding window of each attention layer."""
        self._model = model
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        blocks: list[Any] = [module for module in model.modules() if _is_llama_like(module)]
        for block in blocks:
            window = windows[block.self_attn.layer_idx]
            if dtype == torch.float32 and native.takes_block(block):
                self._forwards[block] = _native_block(block, window)
            elif _has_onednn(dtype):
                self._forwards[block] = _LlamaBlock(block, partial(_PackedLinear, rows=rows, dtype=dtype), window)

        is_native = any(isinstance(forward, native.NativeBlock) for forward in self._forwards.values())
        already_packed = {module for block in self._forwards for module in block.modules()}
        in_towers = {module for tower in tower_modules(model) for module in tower.modules()}  # They do not decode.
        for layer in model.modules():
            if type(layer) is not nn.Linear or _has_custom_forward(layer):
                continue
            if layer in already_packed or layer in in_towers:
                continue
            # The C code computes `PANEL` outputs at a time.
            if is_native and layer is model.get_output_embeddings() and layer.out_features % native.PANEL == 0:
                self._forwards[layer] = native.NativeLinear([layer])
            elif _has_onednn(dtype):
                self._forwards[layer] = _PackedLinear([layer], rows, dtype)

    def active(self) -> AbstractContextManager[dict[nn.Module, Substitute]]:
        """Within it, the model computes with the packed weights. It yields each replaced module's substitute."""
        return substituted(self._model, self._forwards)


def pack_frozen_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """For a frozen vision tower: its linear layers take oneDNN from now on, and keep only their packed weights."""
    if not _has_onednn(dtype):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = _PackedLinear([layer], TOWER_ROWS, dtype)
            layer.weight.data = layer.weight.new_empty(0)  # Models read its type.


class _PackedLinear:
    """Linear layers with the same input, as one oneDNN matmul."""

    def __init__(self, layers: Sequence[nn.Linear], rows: int, dtype: torch.dtype) -> None:
        weights = [layer.weight.detach() for layer in layers]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._dtype = dtype
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), rows)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        matmul = torch.ops.mkldnn._linear_pointwise.default
        output: Tensor = matmul(x.to(self._dtype), self._weight, self._bias, "none", [], "")  # "none": no activation.
        return output


def _native_block(block: Any, window: int | None) -> native.NativeBlock:
    native_block = native.NativeBlock(block, window)
    # On a Zen CPU, the C code's matmuls are over twice as fast as MKL's. Elsewhere torch has a library for the CPU.
    if torch.backends.mkl.is_available():
        native_block.prefill = _LlamaBlock(block, native_block.linear_of, window)
    return native_block


class _RMSNorm:
    """RMSNorm in four operators: `x / sqrt(mean(x^2) + eps) = sqrt(width) * x / hypot(|x|, sqrt(eps * width))`."""

    def __init__(self, norm: Any) -> None:
        width = norm.weight.shape[0]
        self._scale = norm.weight.detach().float() * width**0.5
        self._floor = torch.tensor((norm.variance_epsilon * width) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return (x / length.hypot_(self._floor)).mul_(self._scale)


class _LlamaBlock:
    """The forward pass of transformers' Llama block and its relatives, in a third of the operators."""

    def __init__(
        self, block: Any, linear: Callable[[Sequence[nn.Linear]], Callable[[Tensor], Tensor]], window: int | None
    ) -> None:
        """`linear` makes one function of the linear layers that have the same input."""
        attention = block.self_attn
        mlp = block.mlp
        self._attention = attention
        self._scoring = Scoring(attention.scaling, window)
        self._size = attention.head_dim
        self._query_heads = attention.q_proj.out_features // self._size
        self._kv_heads = attention.k_proj.out_features // self._size
        self._attention_norm = _RMSNorm(block.input_layernorm)
        self._mlp_norm = _RMSNorm(block.post_attention_layernorm)
        self._head_norms = None
        if hasattr(attention, "q_norm"):  # As in Qwen3.
            self._head_norms = _RMSNorm(attention.q_norm), _RMSNorm(attention.k_norm)
        self._qkv = linear([attention.q_proj, attention.k_proj, attention.v_proj])
        self._output = linear([attention.o_proj])
        self._gate_up = linear([mlp.gate_proj, mlp.up_proj])
        self._down = linear([mlp.down_proj])
        self._signs = torch.ones(self._size).index_fill_(0, torch.arange(self._size // 2), -1)
        """transformers' `rotate_half` is a roll by half a head, times these."""

    def __call__(
        self, hidden: Tensor, *, position_embeddings: Sequence[Tensor], rlplug_layout: Any, **_: Any
    ) -> Tensor:
        """`hidden` and the result are [1, tokens, width]. `rlplug_layout` computes attention (`attention.py`)."""
        query_heads, kv_heads, size = self._query_heads, self._kv_heads, self._size
        projected = self._qkv(self._attention_norm(hidden))
        projected = projected.view(-1, query_heads + 2 * kv_heads, size).transpose(0, 1)  # [heads, tokens, size]
        query_and_key, value = projected.split_with_sizes([query_heads + kv_heads, kv_heads])
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            query, key = query_and_key.split_with_sizes([query_heads, kv_heads])
            query_and_key = torch.cat([query_norm(query), key_norm(key)])
        cos, sin = position_embeddings
        rotated = (query_and_key * cos).addcmul_(query_and_key.roll(size // 2, -1), sin * self._signs)  # RoPE.
        query, key = rotated.split_with_sizes([query_heads, kv_heads])
        query = query.view(kv_heads, query_heads // kv_heads, -1, size)
        attended = rlplug_layout.attend(self._attention, query, key, value, self._scoring)
        # From [kv heads, group, tokens, size] to [tokens, query heads * size].
        hidden = hidden + self._output(attended.permute(2, 0, 1, 3).reshape(-1, query_heads * size))
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        return hidden.add_(self._down(F.silu(gate).mul_(up)))


def _is_llama_like(block: Any) -> bool:
    """Whether `block` is one of `LLAMA_LIKE` and unmodified: without an adapter, quantisation or a plugin's changes."""
    if type(block).__name__ not in LLAMA_LIKE or block.mlp.config.hidden_act != "silu":
        return False
    with without_recomputation(block.modules()):
        for module in block.modules():
            is_stock = type(module).__module__.startswith(("transformers.", "torch.nn."))
            has_hooks = module._forward_hooks or module._forward_pre_hooks
            if not is_stock or has_hooks or _has_custom_forward(module):
                return False
    return True


def _has_custom_forward(module: nn.Module) -> bool:
    return "forward" in vars(module)


def _has_onednn(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.mkl.is_available()
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return True
