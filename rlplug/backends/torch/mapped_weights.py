"""Loads a model without copying its matrices, which stay memory-mapped in their stored type.

Until `placement.py` or FSDP moves them to the device, all the ranks of a machine share one copy, whose memory pages
the operating system may drop. Vectors and buffers load in float32.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from rlplug.backends.torch.experts import GroupedLinear, fused_experts
from rlplug.backends.torch.kernels.recomputation import layers_of

HALVES = torch.bfloat16, torch.float16
SEQUENTIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"
"""transformers' switch for reading weights in the calling thread. It exists only as an environment variable."""


@contextmanager
def leaving_matrices_mapped() -> Iterator[None]:
    """A context for `from_pretrained(dtype=float32)`, in which 16-bit matrices keep their type.

    A 16-bit `dtype` is no substitute: it also rounds the buffers, and any weights that are stored in float32.
    """
    before = os.environ.get(SEQUENTIAL_LOADING)
    os.environ[SEQUENTIAL_LOADING] = "1"  # A `TorchFunctionMode` applies only to the thread that entered it.
    try:
        with _SkipMatrixUpcasts():
            yield
    finally:
        if before is None:
            del os.environ[SEQUENTIAL_LOADING]
        else:
            os.environ[SEQUENTIAL_LOADING] = before


class _SkipMatrixUpcasts(TorchFunctionMode):
    """Makes `tensor.to(dtype=float32)` return a 16-bit matrix unchanged."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and kwargs.get("dtype") == torch.float32:
            tensor = args[0]
            if tensor.dtype in HALVES and tensor.ndim > 1:
                return tensor
        return function(*args, **kwargs)


def release_pages(tensor: Tensor) -> None:
    """Frees the memory pages of a mapped weight that has been copied. Otherwise they stay until the file closes."""
    is_mapped = tensor.is_cpu and not tensor.untyped_storage().resizable()
    if sys.platform != "linux" or not is_mapped or not tensor.is_contiguous():
        return
    # The start is rounded up and the end down, to take only the pages that lie wholly within the tensor.
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:  # `madvise` is only advice: if the system declines, the pages stay.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def matrix_holders(model: nn.Module) -> list[nn.Module]:
    """The modules whose weights are large: linear layers, embeddings and experts."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)]
    return [*layers, *fused_experts(model).values()]


def upcast(module: nn.Module, except_matrices_of: Sequence[nn.Module] = ()) -> None:
    """Casts weights and buffers to float32, except the matrices of frozen experts and of `except_matrices_of`.

    Even a model that was not mapped needs this, since transformers dequantises to bfloat16 whatever it is asked.
    """
    skipped = {layer.weight for layer in module.modules() if isinstance(layer, GroupedLinear)}
    for layer in except_matrices_of:
        skipped.update(weight for weight in layer.parameters(recurse=False) if weight.ndim > 1)
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and tensor not in skipped:
            tensor.data = tensor.data.float()


@contextmanager
def streaming_blocks(model: nn.Module, device: torch.device, resident: Collection[nn.Module]) -> Iterator[None]:
    """Lets a model that is too large for `device` compute there in float32, so that `probe.py` can run before sharding.

    A transformer block is on the device only during its forward pass, unless it is one of `resident`.
    """
    streamed = [block for block in layers_of(model) if block not in resident]
    in_streamed = {module for block in streamed for module in block.modules()}
    visit = ExitStack()

    def arrive(block: nn.Module, inputs: Any) -> None:
        visit.enter_context(_on_device(block.modules(), device))

    def leave(block: nn.Module, inputs: Any, output: Any) -> None:
        visit.close()

    with ExitStack() as stack:
        stack.enter_context(_on_device([module for module in model.modules() if module not in in_streamed], device))
        for block in streamed:
            stack.enter_context(block.register_forward_pre_hook(arrive))
            stack.enter_context(block.register_forward_hook(leave, always_call=True))
        yield


@contextmanager
def _on_device(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Within it, these modules' own tensors are on `device`, and in float32 but for the matrices of frozen experts."""
    originals: dict[Tensor, Tensor] = {}
    try:
        for module in modules:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                originals.setdefault(tensor, tensor.data)
                tensor.data = tensor.data.to(device)
                if tensor.dtype in HALVES and not isinstance(module, GroupedLinear):
                    tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data
