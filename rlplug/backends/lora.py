"""LoRA (Hu et al. 2021, arXiv:2106.09685), apart from any framework: `y = Wx + scale * B A x`."""

import logging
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

logger = logging.getLogger(__name__)
Shapes = Mapping[str, tuple[int, ...]]
"""What can be adapted, by its name in the checkpoint's own transformers class.

A linear layer has (inputs, outputs). So has a router that is no `nn.Linear`, whose name ends in `.weight`. A layer's
experts are one fused weight, such as `model.layers.0.mlp.experts.gate_up_proj`, with (inputs, outputs, experts).
"""
DEFAULT_SCALE = 20.0
FULL_TRAINING_LR = 1e-5
"""An adapter learns about as fast at ten times the learning rate of full training."""


@dataclass(kw_only=True)
class LoRA:
    rank: int = option(0, at_least=0)
    """0 trains all the weights."""
    scale: float = option(DEFAULT_SCALE, above=0)
    """A direct multiplier: PEFT's alpha is `scale * rank`."""
    targets: list[str] = field(default_factory=list)
    """Layers by the end of their names, such as `q_proj`. By default, each linear layer of a block, and its experts."""
    layers: int = option(8, at_least=0)
    """How many of the last blocks; 0 for all."""
    alpha: float | None = option(None, above=0)
    """As in PEFT, in place of `scale`."""

    @property
    def multiplier(self) -> float:
        return self.scale if self.alpha is None else self.alpha / self.rank

    def check(self) -> None:
        if not self.rank and (given := "targets" if self.targets else "alpha" if self.alpha else None):
            raise RlplugError(f"model.lora.{given} needs a model.lora.rank. Without one, all the weights train.")
        if self.scale not in (DEFAULT_SCALE, self.multiplier):
            raise RlplugError("model.lora.alpha and model.lora.scale both set the multiplier. Give only one.")


@dataclass(frozen=True)
class Adapter:
    scale: float
    layers: dict[str, tuple[Floats, Floats]]
    """A [rank, inputs] and B [outputs, rank], by the names of `Shapes`. For experts, each has a first axis more."""

    @property
    def rank(self) -> int:
        return int(next(iter(self.layers.values()))[0].shape[-2])

    def rounded(self, dtype: str, rounding: Rounding) -> "Adapter":
        """With the values that a policy computes with in `dtype`, which any later cast to it leaves as they are."""

        def matrix(name: str, values: Floats) -> Floats:
            return rounded_values(name, values, dtype, rounding)

        layers = {x: (matrix(f"{x}.lora_A", a), matrix(f"{x}.lora_B", b)) for x, (a, b) in self.layers.items()}
        return Adapter(self.scale, layers)

    def fitted_to(self, shapes: Shapes) -> "Adapter":
        """Under the names of `shapes`, and without the layers of a tower that the model has left out."""
        layers = {_present_name(name, shapes): pair for name, pair in self.layers.items()}
        if any(".language_model." in name for name in shapes.keys() & layers.keys()):
            for name in (in_tower := [name for name in layers if name not in shapes and "language_model" not in name]):
                del layers[name]
            if in_tower:
                logger.warning("model.adapter also adapts a tower (%s, …). That part is left out.", in_tower[0])
        for name, (a, b) in layers.items():
            if shapes.get(name) != (a.shape[-1], b.shape[-2], *a.shape[:-2]) or block_of(name) is None:
                raise RlplugError(
                    f"model.adapter adapts {name}, and this model's blocks have no such layer of that size. "
                    "Set model.name to the adapter's base model."
                )
        return Adapter(self.scale, layers)

    def summary(self, blocks: int) -> str:
        adapted, kinds = {block_of(name) for name in self.layers}, dict.fromkeys(map(_kind, self.layers))
        weights = sum(a.size + b.size for a, b in self.layers.values())
        where = f"all {blocks} blocks" if len(adapted) >= blocks else f"{len(adapted)} of {blocks} blocks"
        return (
            f"LoRA of rank {self.rank} and alpha {self.scale * self.rank:g} trains {weights:,} weights in {where}: "
            f"{', '.join(kinds)}."
        )


def _present_name(name: str, shapes: Shapes) -> str:
    """An adapter may have been saved from a language model apart from its tower, or with mlx-lm's names."""
    nested = re.sub(r"^(language_model\.)?model\.(?=layers\.)", "model.language_model.", name)
    spellings = (x for each in (name, nested) for x in (each, f"{each.removesuffix('.layer')}.weight"))
    return next((spelling for spelling in spellings if spelling in shapes), name)


def new_adapter(options: LoRA, shapes: Shapes, seed: int) -> Adapter:
    """B is zero. A comes from NumPy, so that one seed gives one adapter on every back end."""
    blocks = {name: block for name in shapes if (block := block_of(name)) is not None}
    last = sorted(set(blocks.values()))[-options.layers :]
    names = [name for name, block in blocks.items() if block in last]
    for target in options.targets:
        if not any(_is_named(name, target) for name in names):
            raise unknown("layer in model.lora.targets:", target, set(map(_kind, names)))
    layers: dict[str, tuple[Floats, Floats]] = {}
    for name in names:
        # A router is among the shapes only if it is to train.
        if not options.targets or name.endswith(".weight") or any(_is_named(name, x) for x in options.targets):
            inputs, outputs, *experts = shapes[name]
            a = np.random.default_rng(derive(seed, name)).uniform(-1, 1, (*experts, options.rank, inputs))
            b = np.zeros((*experts, outputs, options.rank), np.float32)
            layers[name] = (a / np.sqrt(inputs)).astype(np.float32), b
    if not layers:
        raise RlplugError("This model's blocks have no linear layer to adapt. Set model.lora.rank=0.")
    return Adapter(options.multiplier, layers)


def _is_named(name: str, target: str) -> bool:
    """Experts' gate and up projections are one weight, which either name chooses."""
    fused = name.endswith(".experts.gate_up_proj") and target.removeprefix("experts.") in ("gate_proj", "up_proj")
    return fused or name.endswith(f".{target}")


def _kind(name: str) -> str:
    *_, parent, last = name.split(".")
    return f"{parent}.{last}" if parent == "experts" or last == "weight" else last


def block_of(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else None
