"""`torch.compile`, set so that one graph serves every size."""

from collections.abc import Callable
from typing import Any

import torch

VARIANTS = 64
"""Of one compiled function: for each kind of block or attention, such as a sliding one, and for each model."""


def for_every_size(function: Callable[..., Any], compiler: Any = "inductor") -> Callable[..., Any]:
    from torch.fx.experimental import _config as shapes

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    # Otherwise each float, such as a norm's epsilon, is a tensor on the CPU. torch's own CUDA graphs avoid that too.
    settings = torch._dynamo.config.patch(recompile_limit=VARIANTS, specialize_float=True)
    # Otherwise sizes that happen to be equal at first become one symbol.
    return shapes.patch(use_duck_shape=False)(settings(compiled))  # type: ignore[attr-defined,no-any-return]
