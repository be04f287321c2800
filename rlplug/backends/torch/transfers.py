"""Copies NumPy arrays to a device without a host synchronisation. The torch back end sends all its inputs this way."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """The values as a tensor on `device`. On a CPU, the two share their memory."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":  # The memory is pinned, so that the copy does not wait for the queued work.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
