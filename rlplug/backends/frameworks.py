"""The back ends as components. Each hands the work to its framework's `engine` module, imported on first use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from rlplug import AdamW, Backend, Floats, Namespace, Network, Optimizer, RlplugError, Turn, option


@dataclass(kw_only=True)
class Framework(Backend):
    requires: ClassVar[tuple[str, ...]]

    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of matrix products; auto is bf16 where the hardware has it. Trained weights are always float32."""
    fast: bool = True
    """False takes the plain path: padded rows through the model's own forward pass."""
    gradient_checkpointing: bool = False
    head_chunk_mb: float = option(16.0, above=0)
    """The size of the logits that exist at a time on the fast path."""

    @cached_property
    def engine(self) -> Any:
        if missing := [name for name in self.requires if find_spec(name) is None]:
            raise RlplugError(
                f"backend={self.framework} needs {' and '.join(missing)}. "
                f"In rlplug's folder, run: pip install '.[{self.framework}]'"
            )
        return import_module(f"rlplug.backends.{self.framework}.engine").Engine(self)

    @property
    def xp(self) -> Namespace:
        xp: Namespace = self.engine.xp
        return xp

    def seed(self, seed: int) -> None:
        self.engine.seed(seed)

    def score(self, network: Network, turns: Sequence[Turn]) -> dict[str, Floats]:
        return dict(self.engine.score(network, turns))

    def optimizer(self, network: Network, settings: AdamW) -> Optimizer:
        optimizer: Optimizer = self.engine.optimizer(network, settings)
        return optimizer

    def hardware(self) -> dict[str, Any]:
        return {"backend": self.framework, **self.engine.hardware()}

    def metrics(self) -> dict[str, float]:
        return dict(self.engine.metrics())


@dataclass(kw_only=True)
class Torch(Framework):
    """PyTorch, on the device cuda, cuda:N, mps or cpu."""

    framework = "torch"
    requires = ("torch",)
