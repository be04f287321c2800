"""The `Engine` of `backend=torch`. It chooses the device and the precision, and creates networks and optimisers."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from rlplug.backends.frameworks import Framework
from rlplug.backends.garbage import make_room_for
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.rounding import DTYPES
from rlplug.backends.torch.arrays import TorchNamespace
from rlplug.backends.torch.memory import Peaks, device_memory
from rlplug.backends.torch.networks import CriticNetwork, PolicyNetwork
from rlplug.backends.torch.optimizer import TorchOptimizer
from rlplug.backends.torch.transformer import Transformer
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import AdamW, Network, Optimizer
from rlplug.interfaces.types import Floats, Turn

MOST_HELD_BYTES = 2**28
"""Scoring leaves so much of its outputs on the device. A step's hidden states may be gigabytes for each layer."""


class TorchEngine:
    def __init__(self, options: Framework) -> None:
        self.options = options
        self.device = find_device(options.device)
        self.precision = _fastest_precision(self.device) if options.precision == "auto" else options.precision
        self.dtype: torch.dtype = getattr(torch, DTYPES[self.precision])
        self.xp = TorchNamespace(self.device)
        self.peaks = Peaks(self.device)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def load(self, model: Pretrained, critic: bool) -> Network:
        return self.load_transformer(model, critic, to_shard=False)

    def load_transformer(self, model: Pretrained, critic: bool, to_shard: bool) -> Transformer:
        """Loads a policy or a critic. With `to_shard`, it stays on the CPU for the caller to shard with FSDP."""
        make_room_for(model.folder)
        network_class = CriticNetwork if critic else PolicyNetwork
        return network_class(model, self.options, self.device, self.dtype, to_shard)

    def score_each(self, network: Network, batches: Sequence[Sequence[Turn]]) -> list[dict[str, Floats]]:
        results = []
        held_bytes = 0
        with torch.no_grad():
            for outputs in polling(network.forward_each(batches)):
                held_bytes += sum(values.nbytes for values in outputs.values())
                results.append(outputs if held_bytes <= MOST_HELD_BYTES else _on_host(outputs))
        # After the last pass, so that the host usually waits for the device only once.
        return [{name: values.cpu().numpy() for name, values in outputs.items()} for outputs in results]

    def optimizer(self, network: Network, settings: AdamW) -> Optimizer:
        return TorchOptimizer(network, settings, LossScale(self.precision == "fp16"), self.peaks)

    def hardware(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return {"device": name, "precision": self.precision}

    def memory(self) -> DeviceMemory:
        return device_memory(self.device)

    def metrics(self) -> dict[str, float]:
        return self.peaks.take()


def _on_host(outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: values.cpu() for name, values in outputs.items()}


def find_device(name: str) -> torch.device:
    """The device that an option such as `backend.device` names. Refuses one that this machine lacks."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        available.append("mps")
    available.append("cpu")

    if name == "cuda" or (name == "auto" and "cuda:0" in available):
        chosen = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun numbers the processes of each machine.
    elif name == "auto":
        chosen = available[0]
    else:
        chosen = name
    if chosen not in available:
        hints = {"cuda": " CUDA needs an NVIDIA driver and a CUDA build of torch.", "mps": " MPS needs Apple silicon."}
        hint = hints.get(name.partition(":")[0], "")
        raise RlplugError(
            f"The device {chosen} is not available; torch {torch.__version__} has: {', '.join(available)}.{hint}"
        )
    return torch.device(chosen)


def _fastest_precision(device: torch.device) -> str:
    """The fastest precision that the hardware has. An emulated one is many times slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:  # Ampere and later.
            return "bf16"
        if major == 7:  # Volta and Turing, such as a V100 or T4.
            return "fp16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"
