"""What makes torch faster on a CPU, with the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor


@contextmanager
def few_rows(model: torch.nn.Module) -> Iterator[None]:
    """Puts the weight first in each linear layer's product. For a few dozen rows, MKL is then up to twice as fast."""
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear and "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_weight_first, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _weight_first(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    product = torch.mm(weight, x.reshape(-1, x.shape[-1]).t()).t().contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)
