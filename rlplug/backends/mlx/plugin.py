"""Registers `backend=mlx`. The registry always imports this module, so it imports MLX only inside methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlplug.backends.frameworks import Engine, Framework, require
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.memory.planning import plan_run
from rlplug.interfaces.bounds import option
from rlplug.interfaces.compute import Backend
from rlplug.interfaces.hookspecs import hookimpl
from rlplug.interfaces.settings import Config


@dataclass(kw_only=True)
class MLX(Framework):
    """Apple's MLX, on the device gpu or cpu."""

    framework = "mlx"
    quantization_bits = (2, 3, 4, 5, 6, 8)

    may_change = ("cache_limit_mb",)  # A resumed run may change it, like the options that `Framework` lists.

    cache_limit_mb: int | None = option(None, at_least=0)
    """Limits MLX's cache of freed buffers, which grows with each new shape. By default 128 on a CPU, and else 1024."""

    def _create_engine(self) -> Engine:
        require("backend=mlx", "mlx", "mlx", "mlx_lm")  # The pip extra, and then the two modules.
        from rlplug.backends.mlx.engine import MLXEngine

        return MLXEngine(self, self.cache_limit_mb)

    def check_tower(self, model: Pretrained) -> None:
        from rlplug.backends.mlx.towers import check_tower

        check_tower(model.folder)

    def plan_memory(self, config: Config, training: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Chooses the micro-batch size, activation checkpointing and the KV cache's size to fit the device."""
        return plan_run(self, config, training, earlier)


@hookimpl
def rlplug_backends() -> dict[str, type[Backend]]:
    return {"mlx": MLX}
