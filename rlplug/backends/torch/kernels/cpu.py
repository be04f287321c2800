"""What makes torch faster on a CPU, with the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from rlplug.backends.torch.kernels.recomputation import recomputed


@contextmanager
def packed_weights(model: torch.nn.Module, rows: int, dtype: torch.dtype) -> Iterator[None]:
    """Lays each linear layer's weight out for oneDNN once, as `torch.compile` does for inference. No gradient passes.

    Otherwise every product does that again, which for a few dozen rows is much of its time. It holds a copy.
    """
    onednn = torch.ops.mkldnn
    usable = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # So on x86.
    if not usable or (dtype == torch.bfloat16 and not onednn._is_mkldnn_bf16_supported()):
        yield
        return
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and "forward" not in vars(layer)]
    try:
        for layer in layers:
            weight = onednn._reorder_linear_weight(layer.weight.detach().to(dtype), rows)
            vars(layer)["forward"] = partial(_product, weight, None if layer.bias is None else layer.bias.to(dtype))
        with torch.inference_mode():  # It would turn autocast's cache of cast weights off, which these need not.
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x.to(weight.dtype), weight, bias, "none", [], "")
    return product


def attention_by_matmuls(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For one row of bfloat16, in which torch's fused CPU kernel is no faster than in float32."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return torch.baddbmm(mask, query, key.mT, alpha=scale).softmax(-1) @ value

    return recomputed(attend, query.squeeze(0), key.squeeze(0), value.squeeze(0))[None]
