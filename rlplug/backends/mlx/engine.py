"""The `Engine` of `backend=mlx`. It chooses the device and the precision, and creates networks and optimisers."""

import os
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from rlplug.backends.frameworks import Framework
from rlplug.backends.garbage import make_room_for
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.memory.devices import DeviceMemory, host_memory, unified_memory
from rlplug.backends.mlx.arrays import MLXNamespace
from rlplug.backends.mlx.loading import load_model
from rlplug.backends.mlx.networks import CriticNetwork, PolicyNetwork
from rlplug.backends.mlx.optimizer import MLXOptimizer
from rlplug.backends.rounding import DTYPES
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import AdamW, Network
from rlplug.interfaces.types import Floats, Turn


class MLXEngine:
    def __init__(self, options: Framework, cache_limit_mb: int | None) -> None:
        # Keeps newer chips from multiplying float32 in reduced precision. MLX reads the variable once in a process.
        # It is set for 16-bit runs too, whose checks at load and whose optimiser still compute in float32.
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
        self.options = options
        self.xp = MLXNamespace(mx)
        self.device = _find_device(options.device)
        on_gpu = self.device == "gpu"
        mx.set_default_device(mx.Device(mx.gpu if on_gpu else mx.cpu))
        if cache_limit_mb is None:
            cache_limit_mb = 1024 if on_gpu else 128  # The freed buffers that MLX may keep for reuse.
        mx.set_cache_limit(cache_limit_mb * 2**20)
        working_set = self._working_set()
        if working_set:
            mx.set_wired_limit(working_set)  # Keeps macOS from paging a large model's weights out between passes.
        fastest = "bf16" if on_gpu else "fp32"
        self.precision = fastest if options.precision == "auto" else options.precision
        self.dtype = getattr(mx, DTYPES[self.precision])

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def load(self, model: Pretrained, critic: bool) -> Network:
        make_room_for(model.folder)  # Frees the networks of earlier runs in this process.
        loaded, source = load_model(model, self.options, self.dtype)
        network_class = CriticNetwork if critic else PolicyNetwork
        network = network_class(loaded, source, model.text, self.options, self.dtype)
        network.why_no_images = model.why_no_images
        return network

    def score_each(self, network: Network, batches: Sequence[Sequence[Turn]]) -> list[dict[str, Floats]]:
        scores = []
        for outputs in polling(network.forward_each(batches)):
            mx.eval(outputs)  # Evaluates all outputs together, since one left lazy keeps the whole graph in memory.
            scores.append({name: np.array(values) for name, values in outputs.items()})
        return scores

    def optimizer(self, network: Network, settings: AdamW) -> MLXOptimizer:
        return MLXOptimizer(network, settings, LossScale(enabled=self.precision == "fp16"))

    def hardware(self) -> dict[str, Any]:
        name = mx.device_info().get("device_name", "gpu") if self.device == "gpu" else "cpu"
        return {"device": name, "precision": self.precision}

    def memory(self) -> DeviceMemory:
        working_set = self._working_set()
        if not working_set:
            return host_memory()
        return unified_memory(float(working_set) - mx.get_active_memory())

    def _working_set(self) -> int | None:
        """The bytes that Metal recommends a process to stay within. None on a CPU."""
        if self.device != "gpu":
            return None
        return mx.device_info().get("max_recommended_working_set_size")

    def metrics(self) -> dict[str, float]:
        # MLX's peak leaves out its cache of freed buffers.
        return {"memory/device_peak_gb": mx.get_peak_memory() / 1e9, "memory/cache_gb": mx.get_cache_memory() / 1e9}


def _find_device(name: str) -> str:
    available = ["gpu", "cpu"] if mx.is_available(mx.Device(mx.gpu)) else ["cpu"]
    if name == "auto":
        return available[0]
    if name not in available:
        raise RlplugError(
            f"The device {name} is not available; MLX has: {', '.join(available)}. "
            "Its gpu needs Apple silicon. For cuda or mps, set backend=torch."
        )
    return name
