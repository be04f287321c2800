"""A model's weights and dimensions, from its config and the headers of its files. No weight is loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rlplug.backends.hf.model_files import read_config
from rlplug.backends.lora import block_of, is_beside_tower, is_in_tower
from rlplug.interfaces.errors import RlplugError, first_line

PACKED_BITS = {"U8": 8, "U32": 32, "I32": 32}
"""The types in which files pack several quantised weights into one element, each with its size in bits."""
QUANTISATION_DATA = ("scales", "biases", "scale_inv", "absmax", "qzeros", "g_idx")
"""The endings of the names of tensors that describe a quantisation, and are not weights."""
RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    block: int | None
    """The number of its transformer block. None outside the blocks, as for the embedding."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_block_matrix(self) -> bool:
        return self.block is not None and len(self.shape) > 1


@dataclass(frozen=True)
class TowerSize:
    """A vision tower and its projector."""

    weights: tuple[Weight, ...] = ()
    layers: int = 0
    width: int = 0
    mlp_width: int = 0
    outputs: int = 1
    """Its vectors for each of an image's tokens. Qwen3-VL has more than one."""

    @property
    def count(self) -> int:
        return sum(weight.count for weight in self.weights)


@dataclass(frozen=True)
class ModelSize:
    weights: tuple[Weight, ...]
    """The weights that a run loads, with a tied head once. A tower's are among them only if it trains."""
    stored_bits: int
    """Bits for each weight of the blocks' matrices if the files are quantised, and else 0."""
    quant_method: str | None
    vocabulary: int
    layers: int
    recurrent_layers: int
    width: int
    heads: int
    query_width: int
    """The query heads times the size of a head. `key_width` is the same for the key heads."""
    key_width: int
    mlp_width: int
    """In a mixture of experts, the sum over the experts that one token passes."""
    active_experts: int
    """Experts for each token; 0 in a dense model."""
    tower: TowerSize = TowerSize()

    def with_trained_tower(self) -> "ModelSize":
        return replace(self, weights=self.weights + self.tower.weights)

    @property
    def count(self) -> int:
        """The number of parameters."""
        return sum(weight.count for weight in self.weights)

    @property
    def in_blocks(self) -> int:
        """The number of parameters in the transformer blocks' matrices."""
        return sum(weight.count for weight in self.weights if weight.is_block_matrix)


def read_size(folder: Path) -> ModelSize:
    try:
        config = read_config(folder)
        stored = _types_and_shapes(folder)
    except (OSError, ValueError, SafetensorError) as error:
        raise RlplugError(f"Cannot load {folder} as a causal language model ({first_line(error)}).") from error
    config |= config.get("text_config") or {}
    quantisation = config.get("quantization") or config.get("quantization_config") or {}
    method = quantisation.get("quant_method")
    # For methods whose config states no bits: FP8 and bitsandbytes' int8 have 8, and the others, such as MXFP4, 4.
    default_bits = 8 if method == "fp8" or quantisation.get("load_in_8bit") else 4
    bits = quantisation.get("bits", default_bits)
    layers = _first(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    weights = []
    for name in _loaded_names(list(stored), config, layers):
        dtype, shape = stored[name]
        if dtype in PACKED_BITS and quantisation and len(shape) > 1:
            # The shape becomes that of the unpacked weight.
            outer = shape[:2] if len(shape) > 2 else shape[:1]  # Experts have a leading axis.
            shape = (*outer, math.prod(shape[len(outer) :]) * PACKED_BITS[dtype] // bits)
        if len(shape) < 4:  # Skips the causal masks in GPT-2's files, which have four axes.
            weights.append(Weight(name, shape, block_of(name)))

    width = _first(config, "hidden_size", "n_embd", "d_model")
    heads = _first(config, "num_attention_heads", "n_head", "n_heads") or 1
    latent_head = _first(config, "qk_nope_head_dim") + _first(config, "qk_rope_head_dim")  # As in DeepSeek.
    head = latent_head or _first(config, "head_dim") or width // heads
    mlp = _first(config, "intermediate_size", "ffn_dim", "n_inner") or 4 * width  # GPT-2's default.
    experts = _first(config, "num_experts_per_tok", "top_k_experts", "experts_per_token")
    if experts:
        shared = _first(config, "shared_expert_intermediate_size", "shared_intermediate_size")
        passed = experts + _first(config, "n_shared_experts")  # The experts that one token passes.
        mlp = max(mlp, passed * (_first(config, "moe_intermediate_size") or mlp) + shared)
    layer_types = config.get("layer_types") or ()
    return ModelSize(
        weights=tuple(weights),
        stored_bits=bits if quantisation else 0,
        quant_method=method,
        vocabulary=_first(config, "vocab_size"),
        layers=layers or len({weight.block for weight in weights} - {None}),
        recurrent_layers=sum(kind in RECURRENT_LAYERS for kind in layer_types),
        width=width,
        heads=heads,
        query_width=heads * head,
        key_width=(_first(config, "num_key_value_heads") or heads) * head,
        mlp_width=mlp,
        active_experts=experts,
        tower=_tower_size(config.get("vision_config") or {}, stored),
    )


def _tower_size(config: Mapping[str, Any], stored: Mapping[str, tuple[str, tuple[int, ...]]]) -> TowerSize:
    weights = tuple(Weight(name, shape, None) for name, (_, shape) in stored.items() if is_in_tower(name))
    # A config leaves out the sizes that have their default, so they are read from the blocks' matrices.
    sides = [
        side for weight in weights if block_of(weight.name) == 0 and len(weight.shape) == 2 for side in weight.shape
    ]
    layers = len({block_of(weight.name) for weight in weights} - {None})
    outputs = 1 + len(config.get("deepstack_visual_indexes") or ())
    return TowerSize(weights, layers, min(sides, default=0), max(sides, default=0), outputs)


def _types_and_shapes(folder: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "numpy") as file:
            for name in list(file.keys()):
                tensor = file.get_slice(name)
                tensors[name] = tensor.get_dtype(), tuple(tensor.get_shape())
    return tensors


def _loaded_names(names: list[str], config: Mapping[str, Any], layers: int) -> list[str]:
    """Leaves out towers, layers for multi-token prediction, a tied head, and quantisation's scales."""
    has_towers = any(map(is_beside_tower, names))
    loaded = []
    for name in names:
        is_head = "lm_head" in name
        in_tower = is_in_tower(name) or (has_towers and not is_beside_tower(name) and not is_head)
        # A block beyond the config's `layers` is for multi-token prediction.
        is_multi_token = "mtp." in name or 0 < layers <= (block_of(name) or 0)
        is_tied = is_head and config.get("tie_word_embeddings")
        if not (in_tower or is_multi_token or is_tied or name.endswith(QUANTISATION_DATA)):
            loaded.append(name)
    return loaded


def _first(config: Mapping[str, Any], *keys: str) -> int:
    """A size under the first of its names that the config has, or 0. A list by layer gives its largest."""
    for key in keys:
        value = config.get(key)
        if value:
            return int(max(value) if isinstance(value, list) else value)
    return 0
