"""A decode step as one graph: blocks that are compiled once for all layers, and the whole captured on CUDA."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rlplug.backends.torch.decoding.step import Batch
from rlplug.backends.torch.kernels.compiling import for_every_size
from rlplug.backends.torch.kernels.recomputation import set_aside

COMPILER = "inductor"


@contextmanager
def compiled_blocks(decoder: Any) -> Iterator[None]:
    """A block with experts or a recurrent layer runs as it is. Its hooks and its state go by the layer's number."""
    blocks = {block: layer for block in decoder.modules() if (layer := _attention_layer(block)) is not None}
    with set_aside(part for block in blocks for part in block.modules()), ExitStack() as patches:
        for block, layer in blocks.items():
            patches.enter_context(patch.dict(vars(block), forward=partial(_dispatch, block, layer, block.forward)))
        yield


def _attention_layer(block: Any) -> int | None:
    if not isinstance(block, GradientCheckpointingLayer):
        return None
    if any(hasattr(part, "experts") or isinstance(part, torch.nn.Conv1d) for part in block.modules()):
        return None
    return next((vars(part)["layer_idx"] for part in block.children() if "layer_idx" in vars(part)), None)


def _dispatch(block: Any, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(batch := kwargs.get("rlplug_layout"), Batch) or not batch.compiled:
        return forward(*args, **kwargs)
    return _compiled(COMPILER)(block, *args, **kwargs | {"rlplug_layout": batch.layer(layer)})


@cache
def _compiled(compiler: Any) -> Callable[..., Any]:
    """The weights are inputs and the sizes symbols, so no other layer, update or bucket compiles it again."""
    return for_every_size(_block, compiler)


def _block(block: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class Captured:
    """The first call runs `step`, which warms its kernels up, and records it. The others replay the record."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device, memory: Any = None) -> None:
        self._step, self._device, self._memory = step, device, memory
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device):
            if self._graph is None:
                return self._capture()
            self._graph.replay()
            return self._output.clone()

    def _capture(self) -> Tensor:
        # `torch.cuda.graph` would also empty the allocator's cache, at each of a call's buckets.
        main, side, graph = torch.cuda.current_stream(), _side_stream(self._device), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            first = self._step()
            graph.capture_begin(pool=self._memory, capture_error_mode="thread_local")
            try:
                self._output = self._step()
            finally:
                graph.capture_end()
        main.wait_stream(side)
        first.record_stream(main)
        self._graph = graph
        return first


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextmanager
def without_host_reads() -> Iterator[None]:
    """Raises at the first, where a capture that met it would leave the stream unusable."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
