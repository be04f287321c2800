"""Lets a rank sample from a sharded policy just as a lone process does: on whole weights, and without FSDP's hooks."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlplug.backends.torch.distributed.sharding import gather, local
from rlplug.backends.torch.experts import GroupedLinear, fused_experts
from rlplug.backends.torch.memory import free_cublas_workspaces
from rlplug.backends.torch.placement import look_up_in_float32
from rlplug.backends.torch.rounding import rounded
from rlplug.backends.torch.transformer import Transformer
from rlplug.backends.torch.working_copy import MATMULS

ALIGNMENT = 512
"""In bytes, as torch's CUDA allocator aligns a tensor."""


@dataclass(frozen=True)
class _Weight:
    parameter: nn.Parameter
    name: str
    """That of the sharded weight whose values it takes."""
    shape: torch.Size
    start: int
    """Its first byte in the block."""


class SamplingCopy:
    """A second network with the modules of the first. It has weights only from `gather` until `release`.

    The weights are one block, which takes turns with training for the device's memory as the KV cache does
    (`decoding/memory.py`). It comes back at the same address, so the CUDA graphs stay valid.
    """

    def __init__(self, network: Transformer, device: torch.device) -> None:
        """`network` must not be sharded yet."""
        self._source = network
        self._device = device
        self._is_gathered = False
        shared = [network.tokenizer, network.options, network.routes, *network.model.parameters()]
        self.network = copy.deepcopy(network, {id(value): value for value in shared})
        self._weights: list[_Weight] = []
        self._bytes = 0
        self._replace_weights()
        for buffer in self.network.model.buffers():
            buffer.data = buffer.data.to(device)

    def _replace_weights(self) -> None:
        """Gives the copy empty weights of its own, each of the type that a lone process computes with."""
        model, dtype = self.network.model, self.network.dtype
        names = {weight: name for name, weight in model.named_parameters()}
        in_dtype = set(fused_experts(model).values())
        in_dtype.update(module for module in model.modules() if isinstance(module, MATMULS))
        embedding = model.get_input_embeddings()
        if dtype != torch.float32 and self._rounds_all_weights and isinstance(embedding, nn.Embedding):
            in_dtype.add(embedding)
            look_up_in_float32(embedding)
        made: dict[tuple[str, torch.dtype], nn.Parameter] = {}  # Tied weights of one type stay tied.
        for module in model.modules():
            for attribute, weight in list(module.named_parameters(recurse=False)):
                is_experts_matrix = isinstance(module, GroupedLinear) and attribute == "weight"
                key = names[weight], dtype if module in in_dtype or is_experts_matrix else torch.float32
                if key not in made:
                    made[key] = self._add_weight(*key, like=weight)
                setattr(module, attribute, made[key])

    def _add_weight(self, name: str, dtype: torch.dtype, like: Tensor) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(0, dtype=dtype, device=self._device), like.requires_grad)
        self._weights.append(_Weight(parameter, name, like.shape, self._bytes))
        size = like.numel() * dtype.itemsize
        self._bytes += size + -size % ALIGNMENT
        return parameter

    @property
    def _rounds_all_weights(self) -> bool:
        """Under `nearest`, only those of matmuls are rounded."""
        return self.network.options.rounding == "unbiased"

    @torch.no_grad()
    def gather(self) -> None:
        """Takes the values that the training pass computes with, unless it has them. All ranks must call this."""
        if self._is_gathered:
            return
        if self._device.type == "cuda":
            free_cublas_workspaces()  # The backward pass may have cut a workspace out of the last block.
        block = torch.empty(self._bytes, dtype=torch.uint8, device=self._device)
        shards = dict(self._source.model.named_parameters())
        for weight in self._weights:
            dtype = weight.parameter.dtype
            end = weight.start + weight.shape.numel() * dtype.itemsize
            weight.parameter.data = block[weight.start : end].view(dtype).view(weight.shape)
            shard = shards[weight.name]
            sent_as = self.network.dtype if self._rounds_all_weights else dtype
            if shard.requires_grad:
                rows = rounded(weight.name, shard, sent_as, self.network.options.rounding)
            else:  # It was rounded at load.
                rows = local(shard).to(sent_as)
            weight.parameter.copy_(gather(rows, like=shard))
        self._is_gathered = True

    def release(self) -> None:
        """Frees the weights and the KV cache. All ranks must call this, so that they agree on when to gather."""
        if not self._is_gathered:
            return
        for weight in self._weights:
            weight.parameter.data = weight.parameter.new_empty(0)
        self.network.drop_kv_cache()
        self._is_gathered = False
