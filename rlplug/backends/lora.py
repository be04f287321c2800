"""LoRA (Hu et al. 2021, arXiv:2106.09685), apart from any framework: `y = Wx + scale * B A x`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rlplug.backends.rounding import Rounding, rounded_values
from rlplug.interfaces.bounds import option
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.types import Floats
from rlplug.toolkit import unknown

Shapes = Mapping[str, tuple[int, int]]
"""The (inputs, outputs) of each linear layer, by its name in transformers."""


@dataclass(kw_only=True)
class LoRA:
    rank: int = option(0, at_least=0)
    """0 trains all the weights."""
    scale: float = option(20.0, above=0)
    """A direct multiplier: PEFT's alpha is `scale * rank`."""
    targets: list[str] = field(default_factory=list)
    """Layers by the end of their names, such as `q_proj`. By default, each linear layer of a block."""
    layers: int = option(8, at_least=0)
    """How many of the last blocks; 0 for all."""


@dataclass(frozen=True)
class Adapter:
    scale: float
    layers: dict[str, tuple[Floats, Floats]]
    """A [rank, inputs] and B [outputs, rank], by layer name."""

    @property
    def rank(self) -> int:
        return len(next(iter(self.layers.values()))[0])

    def rounded(self, dtype: str, rounding: Rounding) -> "Adapter":
        """With the values that a policy computes with in `dtype`, which any later cast to it leaves as they are."""

        def matrix(name: str, values: Floats) -> Floats:
            return rounded_values(name, values, dtype, rounding)

        layers = {x: (matrix(f"{x}.lora_A", a), matrix(f"{x}.lora_B", b)) for x, (a, b) in self.layers.items()}
        return Adapter(self.scale, layers)

    def check_fits(self, shapes: Shapes) -> None:
        for name, (a, b) in self.layers.items():
            if shapes.get(name) != (a.shape[1], b.shape[0]) or block_of(name) is None:
                raise RlplugError(
                    f"model.adapter adapts {name}, and this model's blocks have no such layer of that size. "
                    "Set model.name to the adapter's base model."
                )


def new_adapter(options: LoRA, shapes: Shapes, seed: int) -> Adapter:
    """B is zero. A comes from NumPy, so that one seed gives one adapter on every back end."""
    blocks = {name: block for name in shapes if (block := block_of(name)) is not None}
    last = sorted(set(blocks.values()))[-options.layers :]
    names = [name for name, block in blocks.items() if block in last]
    for target in options.targets:
        if not any(name.endswith(f".{target}") for name in names):
            raise unknown("layer in model.lora.targets:", target, {name.rpartition(".")[2] for name in names})
    layers: dict[str, tuple[Floats, Floats]] = {}
    for name in names:
        if not options.targets or name.endswith(tuple(f".{target}" for target in options.targets)):
            inputs, outputs = shapes[name]
            a = np.random.default_rng(derive(seed, name)).uniform(-1, 1, (options.rank, inputs)) / np.sqrt(inputs)
            layers[name] = a.astype(np.float32), np.zeros((outputs, options.rank), np.float32)
    if not layers:
        raise RlplugError("This model's blocks have no linear layer to adapt. Set model.lora.rank=0.")
    return Adapter(options.scale, layers)


def block_of(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else None
