"""Moves a loaded model to its device one weight at a time, so that it is never held twice or all in float32.

*Unbiased rounding* rounds a weight up or down by a fixed random threshold, so that small updates survive on average.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlplug.backends.rounding import Rounding
from rlplug.backends.torch.experts import GroupedLinear
from rlplug.backends.torch.mapped_weights import release_pages
from rlplug.backends.torch.rounding import rounded


def place_weights(
    model: Any, device: torch.device, dtype: torch.dtype, rounding: Rounding, has_embedding: bool = True
) -> None:
    """Moves the model to `device`. Frozen matrices are stored in `dtype`, which autocast uses, and the rest in float32.

    Unbiased `rounding` (`backends/rounding.py`) is for frozen weights. They may be a float32 export of a trained model,
    whose small updates are lost in a plain cast.
    """
    embedding = model.get_input_embeddings() if has_embedding else None
    in_dtype = _frozen_matrices(model, embedding, dtype, rounding)
    experts = {layer.weight for layer in model.modules() if isinstance(layer, GroupedLinear)}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        values = weight.data.to(device, copy=True)
        release_pages(weight.data)
        if values.dtype != dtype and weight not in experts:
            values = values.float()
        if rounding == "unbiased" and values.dtype == torch.float32 and dtype != torch.float32:
            rounded(name, values, dtype, rounding, out=values)
        weight.data = values.to(dtype if weight in in_dtype else torch.float32)
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()
    nn.Module.to(model, device)  # transformers' own method refuses some quantised models.
    if embedding and embedding.weight.dtype != torch.float32:
        look_up_in_float32(embedding)


def look_up_in_float32(embedding: nn.Embedding) -> None:
    """Makes an embedding whose weight is stored in 16 bits return float32."""
    original: type = type(embedding)
    embedding.__class__ = _with_float32_rows(original)


def _frozen_matrices(model: Any, embedding: Any, dtype: torch.dtype, rounding: Rounding) -> set[Tensor]:
    """The frozen weights that can be stored in `dtype` without changing any result."""
    weights: set[Tensor] = set()
    for layer in model.modules():
        if type(layer) is nn.Linear:
            weights.update(layer.parameters())
        elif isinstance(layer, GroupedLinear):
            weights.add(layer.weight)
    if isinstance(embedding, nn.Embedding) and (rounding == "unbiased" or embedding.weight.dtype == dtype):
        weights.add(embedding.weight)
    elif embedding:  # Autocast does not round a lookup, so a head that is tied to it stays float32 too.
        weights.discard(embedding.weight)
    return {weight for weight in weights if not weight.requires_grad}


class _Float32Rows(nn.Embedding):
    """A 16-bit embedding that starts the residual stream in float32."""

    def forward(self, input: Tensor) -> Tensor:
        # Some embeddings, such as Gemma's, scale their output in the weight's dtype. To make that float32, the
        # looked-up rows stand in for the weight, and the embedding's `forward` reads them at the indices 0, 1, 2...
        vars(self)["weight"] = F.embedding(input.flatten(), self.weight).float()
        try:
            return super().forward(torch.arange(input.numel(), device=input.device).view(input.shape))
        finally:
            del vars(self)["weight"]


@cache
def _with_float32_rows(cls: type[nn.Embedding]) -> type[nn.Embedding]:
    """`cls` with `_Float32Rows` mixed in. Unlike a wrapper, it keeps the weight's name and its tie to the head."""
    if cls is nn.Embedding:
        return _Float32Rows
    return type(cls.__name__, (_Float32Rows, cls), {})
