"""`backends/rounding.py` on torch's devices."""

from functools import reduce

import torch
from torch import Tensor

from rlplug.backends.rounding import DROPPED, Rounding, noise_terms
from rlplug.backends.torch.distributed.sharding import first_row, local
from rlplug.backends.torch.transfers import upload

CHUNK = {"cpu": 2**18, "other": 2**25}
"""Weights rounded at a time. A CPU is fastest within its cache, and a GPU with few kernel launches."""


@torch.no_grad()
def rounded(name: str, weight: Tensor, dtype: torch.dtype, rounding: Rounding, out: Tensor | None = None) -> Tensor:
    """The float32 `weight` in `dtype`, or this rank's rows of a sharded one. `out` may be of a wider type."""
    values = local(weight).detach()
    out = torch.empty_like(values, dtype=dtype) if out is None else out
    dropped = DROPPED.get(str(dtype).removeprefix("torch."))
    if rounding == "nearest" or dropped is None or not values.numel():
        return out.copy_(values.to(dtype))
    source, target = torch.atleast_1d(values), torch.atleast_1d(out)
    shape, start = weight.shape or (1,), first_row(weight)
    terms = [upload(term, values.device) for term in noise_terms(name, shape)]
    step = max(CHUNK["cpu" if values.is_cpu else "other"] // source[0].numel(), 1)
    for row in range(0, len(source), step):
        end = min(row + step, len(source))
        noise = reduce(torch.add, (x[start + row : start + end] if len(x) > 1 else x for x in terms)) & dropped
        bits = noise.add_(source[row:end].view(torch.int32)).bitwise_and_(~dropped)
        target[row:end] = bits.view(torch.float32).to(dtype)
    return out
