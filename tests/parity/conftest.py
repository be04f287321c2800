"""Fixtures that take CUDA's paths on a CPU, with real values."""

from functools import cache

import pytest
import torch
from torch.nn.attention import flex_attention
from watching import Replayed

from rlplug.backends.torch.decoding import decoder, graphs, memory
from rlplug.backends.torch.kernels import flex, paged
from rlplug.backends.torch.networks import PolicyNetwork
from rlplug.backends.torch.transformer import Transformer


@pytest.fixture
def traced(monkeypatch):
    """The graphs that `torch.compile` makes. They run as they are, since generating their code takes minutes."""
    made = []
    monkeypatch.setattr(graphs, "COMPILER", lambda graph, _: (made.append(graph), graph.forward)[1])
    torch._dynamo.reset()
    return made


@pytest.fixture
def as_on_cuda(monkeypatch):
    """CUDA's pages, tables and graphs on a CPU. Like its allocator, this gives a block of one size the same address."""
    blocks = cache(lambda _, size: torch.zeros(size, dtype=torch.uint8))
    monkeypatch.setattr(
        memory.CacheMemory, "_zeros", lambda self: blocks(self, self._shape.block_bytes(self._capacity))
    )
    monkeypatch.setattr(paged, "kernel_for", lambda *_: paged.dense)
    monkeypatch.setattr(paged, "PAGE_SIZE", 16)
    monkeypatch.setattr(decoder, "Graphs", Replayed)
    monkeypatch.setattr(PolicyNetwork, "_wanted_mode", decoder.Mode(fused=True, captured=True))


@pytest.fixture
def tracing(monkeypatch):
    """torch's reference implementation, which also has a backward pass on a CPU. Gives the calls of it."""
    calls = []
    monkeypatch.setattr(flex, "_kernel", lambda: lambda *given: (calls.append(1), flex._attend(*given))[1])
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False)
    monkeypatch.setattr(flex, "_works", flex.cache(flex._works.__wrapped__))
    monkeypatch.setattr(Transformer, "_flex", property(lambda network: network.options.sync_every == 2))
    return calls
