"""What makes torch faster on a CPU, with the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor


@contextmanager
def packed_weights(model: torch.nn.Module, rows: int, dtype: torch.dtype) -> Iterator[None]:
    """Lays each linear layer's weight out for oneDNN once, as `torch.compile` does for inference. No gradient passes.

    Otherwise every matmul does that again, which for a few dozen rows is much of its time. It holds a copy.
    """
    onednn = torch.ops.mkldnn
    usable = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # So on x86.
    supports = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if not usable or (dtype in supports and not getattr(onednn, supports[dtype])()):
        yield
        return
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and "forward" not in vars(layer)]
    try:
        for layer in layers:
            weight = onednn._reorder_linear_weight(layer.weight.detach().to(dtype), rows)
            vars(layer)["forward"] = partial(_matmul, weight, None if layer.bias is None else layer.bias.to(dtype))
        with torch.inference_mode():
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _matmul(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    matmul: Tensor = torch.ops.mkldnn._linear_pointwise.default(x.to(weight.dtype), weight, bias, "none", [], "")
    return matmul
