"""LoRA (Hu et al. 2021, arXiv:2106.09685): `y = Wx + scale * B A x`.

This module has the options, and an adapter's weights in NumPy. Each framework's `lora.py` attaches those to a model.
"""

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
"""The shape of each layer that can be adapted, by its name in the checkpoint's own transformers class.

- A linear layer has (inputs, outputs).
- A *bare* router, which holds its weight without an `nn.Linear`, has the same. Its name ends in `.weight`.
- A block's experts are one fused weight, such as `model.layers.0.mlp.experts.gate_up_proj`: (inputs, outputs, experts).
"""
LANGUAGE_MODELS = ("language_model", "text_model")
"""What transformers calls the language model where it stands beside a tower."""
_VISION_PART = re.compile(r"(^|\.)(visual|\w*vision\w*|\w*connector|\w*projector)\.")
DEFAULT_ALPHA = 64.0
"""With a fixed alpha, the best learning rate hardly depends on the rank."""
FULL_TRAINING_LR = 1e-5
"""The highest learning rate that is typical of full training. An adapter needs about ten times as much."""


@dataclass(kw_only=True)
class LoRA:
    rank: int = option(0, at_least=0)
    """0 trains all the weights."""
    alpha: float | None = option(None, above=0, finite=True)
    """As in PEFT: the multiplier is `alpha / rank`. 64 unless `scale` is given."""
    scale: float | None = option(None, above=0, finite=True)
    """The multiplier itself, as in mlx-lm, in place of `alpha`."""
    targets: list[str] = field(default_factory=list)
    """Layers by the end of their names, such as `q_proj`. By default, each linear layer of a block, and its experts."""
    layers: int = option(0, at_least=0)
    """How many of the last blocks are adapted; 0 for all."""

    @property
    def multiplier(self) -> float:
        return self.scale or (self.alpha or DEFAULT_ALPHA) / self.rank

    def check(self) -> None:
        if not self.rank and (self.targets or self.alpha):
            given = "targets" if self.targets else "alpha"
            raise RlplugError(f"model.lora.{given} needs a model.lora.rank. Without one, all the weights train.")
        if self.alpha and self.scale and self.alpha != self.scale * self.rank:
            raise RlplugError("model.lora.alpha and model.lora.scale both set the multiplier. Give only one.")


@dataclass(frozen=True)
class Adapter:
    """An adapter's weights, in the form that both back ends and PEFT's files convert to and from."""

    scale: float
    layers: dict[str, tuple[Floats, Floats]]
    """A [rank, inputs] and B [outputs, rank], by the names of `Shapes`. For experts, both have a leading axis."""

    @property
    def rank(self) -> int:
        first_a, _ = next(iter(self.layers.values()))
        return int(first_a.shape[-2])

    def rounded(self, dtype: str, rounding: Rounding) -> "Adapter":
        """A copy with the values that a policy computes with in `dtype`. A later cast to `dtype` changes nothing."""
        layers = {}
        for name, (a, b) in self.layers.items():
            rounded_a = rounded_values(f"{name}.lora_A", a, dtype, rounding)
            rounded_b = rounded_values(f"{name}.lora_B", b, dtype, rounding)
            layers[name] = rounded_a, rounded_b
        return Adapter(self.scale, layers)

    def fitted_to(self, shapes: Shapes) -> "Adapter":
        """A copy under the model's names, without the layers of towers that it lacks. Refuses any other misfit."""
        layers = {_name_in_model(name, shapes): pair for name, pair in self.layers.items()}
        model_has_tower = any(is_beside_tower(name) and name in shapes for name in layers)
        if model_has_tower:
            in_tower = [name for name in layers if name not in shapes and not is_beside_tower(name)]
            if in_tower:
                logger.info("model.adapter also adapts a tower (%s, …), which text never reaches.", in_tower[0])
            for name in in_tower:
                del layers[name]
        for name, (a, b) in layers.items():
            *experts, _, inputs = a.shape
            outputs = b.shape[-2]
            if shapes.get(name) != (inputs, outputs, *experts) or (block_of(name) is None and not is_in_tower(name)):
                raise RlplugError(
                    f"model.adapter adapts {name}, and this model's blocks have no such layer of that size. "
                    "Set model.name to the adapter's base model."
                )
        return Adapter(self.scale, layers)

    def summary(self, blocks: int) -> str:
        """One sentence for the log. `blocks` is the number of the model's blocks."""
        in_blocks = [name for name in self.layers if not is_in_tower(name)]
        adapted_blocks = len({block_of(name) for name in in_blocks})
        kinds = dict.fromkeys(_kind(name) for name in in_blocks)
        weights = sum(a.size + b.size for a, b in self.layers.values())
        where = f"all {blocks} blocks" if adapted_blocks >= blocks else f"{adapted_blocks} of {blocks} blocks"
        if len(in_blocks) < len(self.layers):
            where = f"the vision tower and {where}"
        return (
            f"LoRA of rank {self.rank} and alpha {self.scale * self.rank:g} trains {weights:,} weights in {where}: "
            f"{', '.join(kinds)}."
        )


def _name_in_model(name: str, shapes: Shapes) -> str:
    """The key in `shapes` for an adapter's layer `name`, or `name` itself if there is none.

    They differ if the adapter was saved from a language model without its vision tower, or with mlx-lm's names.
    """
    in_blocks = re.compile(r"^(language_model\.)?model\.(?=layers\.)")
    beside_tower = [in_blocks.sub(f"model.{part}.", name) for part in LANGUAGE_MODELS]
    # Earlier versions of transformers had a tower at the top of the model, and SigLIP's layers one module deeper.
    in_base_model = f"model.{name.removeprefix('model.')}"
    in_tower = in_base_model, in_base_model.replace(".vision_tower.vision_model.", ".vision_tower.")
    as_loaded = name.replace(".block_sparse_moe.", ".mlp.")  # transformers renames that part of Mixtral's files.
    for candidate in (name, *beside_tower, as_loaded, *in_tower):
        if candidate in shapes:
            return candidate
        as_bare_router = f"{candidate.removesuffix('.layer')}.weight"
        if as_bare_router in shapes:
            return as_bare_router
    return name


def new_adapter(options: LoRA, shapes: Shapes, seed: int) -> Adapter:
    """An adapter whose B is zero. A is drawn with NumPy, so that one seed gives one adapter on every back end."""
    layers: dict[str, tuple[Floats, Floats]] = {}
    for name in _layers_to_adapt(options, shapes):
        inputs, outputs, *experts = shapes[name]
        a = np.random.default_rng(derive(seed, name)).uniform(-1, 1, (*experts, options.rank, inputs))
        b = np.zeros((*experts, outputs, options.rank), np.float32)
        layers[name] = (a / np.sqrt(inputs)).astype(np.float32), b
    if not layers:
        raise RlplugError("This model's blocks have no linear layer to adapt. Set model.lora.rank=0.")
    return Adapter(options.multiplier, layers)


def _layers_to_adapt(options: LoRA, shapes: Shapes) -> list[str]:
    """`shapes` has a vision tower's layers only if it is to train. `targets` and `layers` do not narrow those."""
    in_tower = [name for name in shapes if is_in_tower(name)]
    language_shapes = {name: shape for name, shape in shapes.items() if not is_in_tower(name)}
    return _language_layers(options, language_shapes) + in_tower


def _language_layers(options: LoRA, shapes: Shapes) -> list[str]:
    numbers = [block_of(name) for name in shapes]
    blocks = sorted({number for number in numbers if number is not None})
    if options.layers:
        blocks = blocks[-options.layers :]
    names = [name for name in shapes if block_of(name) in blocks]
    if not options.targets:
        return names
    for target in options.targets:
        if not any(_matches(name, target) for name in names):
            raise unknown("layer in model.lora.targets:", target, {_kind(name) for name in names})
    chosen = []
    for name in names:
        # `shapes` lists a router only if `model.router` trains it, so a bare router needs no entry in `targets`.
        is_bare_router = name.endswith(".weight")
        if is_bare_router or any(_matches(name, target) for target in options.targets):
            chosen.append(name)
    return chosen


def _matches(name: str, target: str) -> bool:
    """Whether an entry of `model.lora.targets` chooses this layer."""
    # Experts' gate and up projections are one weight, which either name chooses.
    if name.endswith(".experts.gate_up_proj") and target.removeprefix("experts.") in ("gate_proj", "up_proj"):
        return True
    return name.endswith(f".{target}")


def _kind(name: str) -> str:
    """A layer's name as `model.lora.targets` would give it, such as `q_proj` or `experts.down_proj`."""
    *_, parent, last = name.split(".")
    if parent == "experts" or last == "weight":
        return f"{parent}.{last}"
    return last


def is_beside_tower(name: str) -> bool:
    """Whether a weight or layer is in the language model of a checkpoint that also has a tower."""
    return any(part in LANGUAGE_MODELS for part in name.split("."))


def is_in_tower(name: str) -> bool:
    """Whether a weight or layer is in a vision tower or its projector."""
    return not is_beside_tower(name) and _VISION_PART.search(name) is not None


def block_of(name: str) -> int | None:
    """The number of the block that a weight or layer is in: 3 for `model.layers.3.mlp`. None outside the blocks."""
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else None
