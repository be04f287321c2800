"""What makes torch faster on a CPU, with the same results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor


class PackedWeights:
    """Each linear layer's weight, laid out for oneDNN once, as `torch.compile` does for inference. No gradient passes.

    Otherwise every matmul does that again, which for a few dozen rows is much of its time. It holds a copy.
    """

    def __init__(self, model: torch.nn.Module, rows: int, dtype: torch.dtype) -> None:
        self._matmuls: dict[torch.nn.Module, Callable[[Tensor], Tensor]] = {}
        for layer in model.modules() if _has_onednn(dtype) else ():
            if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
                weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), rows)
                self._matmuls[layer] = partial(_matmul, weight, None if layer.bias is None else layer.bias.to(dtype))

    @contextmanager
    def active(self) -> Iterator[None]:
        for layer, matmul in self._matmuls.items():
            vars(layer)["forward"] = matmul
        try:
            yield
        finally:
            for layer in self._matmuls:
                del vars(layer)["forward"]


def _has_onednn(dtype: torch.dtype) -> bool:
    usable = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # So on x86.
    supports = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return bool(usable and (dtype not in supports or getattr(torch.ops.mkldnn, supports[dtype])()))


def _matmul(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    matmul: Tensor = torch.ops.mkldnn._linear_pointwise.default(x.to(weight.dtype), weight, bias, "none", [], "")
    return matmul
