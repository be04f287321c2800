"""Vision towers on MLX: mlx-vlm's modules, corrected where they compute differently from transformers'.

The language model stays mlx-lm's, and `images.py` puts a tower's *features*, one vector for each of an image's tokens,
into it. A `Tower` holds its parts under transformers' names, so both back ends call a weight by the same name.
"""

import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends.frameworks import require
from rlplug.backends.hf.model_files import read_config
from rlplug.backends.mlx.arrays import Arrays, flat
from rlplug.backends.mlx.modules import extend
from rlplug.backends.prefix_tree import Bidirectional, Ints
from rlplug.interfaces.errors import RlplugError, first_line

Inputs = Mapping[str, np.ndarray]
"""The processor's outputs for one image."""
ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "quick_gelu": nn.gelu_fast_approx,
    "silu": nn.silu,
}
"""By transformers' names. mlx-vlm has one for each family, whatever the config says."""
BUFFERS = ["input_min", "input_max", "output_min", "output_max", "std_bias", "std_scale"]
"""Parameters in mlx-vlm that transformers never trains."""


class Tower(nn.Module):
    """The base of each family's tower and projector. `config` is transformers', with its defaults filled in."""

    rope_style: ClassVar[str | None] = None
    """In a family whose tokens have three rotary positions, how mlx-vlm calls the way that they share a head."""
    default_rope_sections: ClassVar[tuple[int, int, int]]
    bidirectional: Bidirectional = "none"
    stand_in_token = 0
    """The id that the language model gets at an image's positions, beside the features."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.__dict__["config"] = config  # Plain assignment registers a dictionary as a child.

    def __call__(self, inputs: Inputs) -> mx.array:
        """[kinds, tokens, width]: first the features that replace embeddings, and then any to add after each block."""
        raise NotImplementedError

    @property
    def blocks(self) -> list[Any]:
        return [module for name, module in self.named_modules() if re.search(r"\.(layers|blocks)\.\d+$", name)]

    def sanitize(self, tensors: Arrays) -> Arrays:
        """The tower's weights among the files' tensors. It only renames and transposes, so an export can undo it."""
        wanted = flat(self.parameters())
        weights = {}
        for stored, tensor in tensors.items():
            name = self.name_of(stored)
            if name not in wanted:
                continue
            # A convolution's input channels come second in transformers, and last in MLX and in files converted for it.
            if tensor.ndim >= 4 and tensor.moveaxis(1, -1).shape == wanted[name].shape:
                tensor = tensor.moveaxis(1, -1)
            weights[name] = tensor
        return weights

    def name_of(self, stored: str) -> str:
        """The tower's name for a tensor of the files."""
        return stored.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")

    def grid_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """With a `rope_style`: the number of an image's tokens in time, height and width."""
        frames, height, width = inputs["image_grid_thw"][0].tolist()
        merged = self.config["vision_config"]["spatial_merge_size"]
        return frames, height // merged, width // merged

    def rope_axes(self, pairs: int) -> Ints:
        """For each rotated pair of a head's dimensions, which of a token's three positions turns it."""
        rope = self.config["text_config"]["rope_parameters"]
        sections = rope.get("mrope_section", self.default_rope_sections)
        return np.array(_imported("rope_utils").mrope_position_selector(self.rope_style, sections, pairs), np.int64)


class Idefics3(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        family = _imported("idefics3")
        vision = config["vision_config"]
        self.vision_model = family.VisionModel(family.VisionConfig.from_dict(vision | {"model_type": "idefics3"}))
        self.connector = family.idefics3.Idefics3Connector(_with_attributes(config))
        _correct_siglip(self.vision_model, vision)

    def __call__(self, inputs: Inputs) -> mx.array:
        if not np.all(inputs.get("pixel_attention_mask", True)):
            raise RlplugError("mlx-vlm lets Idefics3 attend to the padding of an image. Set backend=torch.")
        model = self.vision_model
        embeddings = model.embeddings
        patches = embeddings.patch_embedding(_channels_last(inputs["pixel_values"][0], embeddings.patch_embedding))
        side = embeddings.num_patches_per_side
        rows, columns = (_buckets(count, side) for count in patches.shape[1:3])
        patches = patches + embeddings.position_embedding(mx.array(rows[:, None] * side + columns))
        hidden, _ = model.encoder(patches.flatten(1, 2))
        return self.connector(model.post_layernorm(hidden)).flatten(0, 1)[None]


class Qwen25(Tower):
    rope_style = "chunked"
    default_rope_sections = (16, 24, 24)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        family = _imported("qwen2_5_vl")
        vision = config["vision_config"]
        self.visual = family.VisionModel(family.VisionConfig.from_dict(vision | {"model_type": "qwen2_5_vl"}))
        self.visual.rotary_pos_emb.theta = _rope_base(vision)
        for block in self.visual.blocks:
            extend(block.mlp, _GatedMlp, activation=_Activation(vision["hidden_act"]))

    def __call__(self, inputs: Inputs) -> mx.array:
        return self._read(inputs)[None]

    def _read(self, inputs: Inputs) -> Any:
        pixels = mx.array(inputs["pixel_values"]).astype(self.visual.patch_embed.proj.weight.dtype)
        return self.visual(pixels, mx.array(inputs["image_grid_thw"], mx.int32))

    def name_of(self, stored: str) -> str:
        return super().name_of(stored).replace("vision_tower.", "visual.")  # In files that mlx-vlm has converted.


class Qwen3(Qwen25):
    rope_style = "interleaved"
    default_rope_sections = (24, 20, 20)

    def __init__(self, config: dict[str, Any]) -> None:
        Tower.__init__(self, config)
        family = _imported("qwen3_vl")
        vision = config["vision_config"]
        self.visual = family.VisionModel(family.VisionConfig.from_dict(vision | {"model_type": "qwen3_vl"}))
        self.visual.rotary_pos_emb.theta = _rope_base(vision)
        for block in self.visual.blocks:
            block.mlp["act_fn"] = _Activation(vision["hidden_act"])

    def __call__(self, inputs: Inputs) -> mx.array:
        features, deepstack = self._read(inputs)
        return mx.stack([features, *deepstack])


class Qwen35(Qwen3):
    default_rope_sections = (11, 11, 10)

    def __init__(self, config: dict[str, Any]) -> None:
        # Its config may list blocks for deepstack features, which transformers ignores.
        super().__init__(config | {"vision_config": config["vision_config"] | {"deepstack_visual_indexes": []}})


class Gemma3(Tower):
    bidirectional = "all"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        family = _imported("gemma3")
        vision = config["vision_config"]
        self.vision_tower = family.vision.SigLipVisionModel(family.VisionConfig.from_dict(vision))
        text = config["text_config"] | {"mm_tokens_per_image": config["mm_tokens_per_image"]}
        self.multi_modal_projector = family.gemma3.Gemma3MultiModalProjector(
            _with_attributes(config | {"text_config": text})
        )
        _correct_siglip(self.vision_tower, vision)

    def __call__(self, inputs: Inputs) -> mx.array:
        pixels = _channels_last(inputs["pixel_values"], self.vision_tower.embeddings.patch_embedding)
        hidden, *_ = self.vision_tower(pixels)
        return self.multi_modal_projector(hidden).flatten(0, 1)[None]


class Gemma4(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        family = _imported("gemma4")
        vision = config["vision_config"]
        eps = vision["rms_norm_eps"]
        self.vision_tower = family.VisionModel(family.VisionConfig.from_dict(vision))
        self.embed_vision = family.gemma4.MultimodalEmbedder(
            vision["hidden_size"], config["text_config"]["hidden_size"], eps
        )
        self.stand_in_token = config["text_config"]["pad_token_id"]  # It selects the embeddings for each block.
        if config["text_config"].get("use_bidirectional_attention") == "vision":
            self.bidirectional = "sliding"
        extend(self.vision_tower.pooler, _Float32Pooler)
        for block in self.vision_tower.encoder.layers:
            extend(block.mlp, _GatedMlp, activation=_Activation(vision["hidden_activation"]))
            for norm in ("q_norm", "k_norm", "_v_norm"):
                block.self_attn[norm].eps = eps

    def __call__(self, inputs: Inputs) -> mx.array:
        hidden = self.vision_tower(mx.array(inputs["pixel_values"]), mx.array(inputs["image_position_ids"], mx.int32))
        dtype = self.vision_tower.patch_embedder.position_embedding_table.dtype
        return self.embed_vision(hidden.astype(dtype)).flatten(0, 1)[None]


class Mistral3(Tower):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        pixtral = _imported("pixtral")
        vision = config["vision_config"]
        head = {"rope_theta": _rope_base(vision), "head_dim": vision["hidden_size"] // vision["num_attention_heads"]}
        self.vision_tower = pixtral.vision.PixtralVisionModel(pixtral.VisionConfig.from_dict(vision | head))
        self.multi_modal_projector = _imported("mistral3.mistral3").Mistral3MultiModalProjector(
            _with_attributes(config)
        )
        self.multi_modal_projector["gelu"] = _Activation(config["projector_hidden_act"])
        for block in self.vision_tower.transformer.layers:
            extend(block.feed_forward, _GatedMlp, activation=_Activation(vision["hidden_act"]))

    def __call__(self, inputs: Inputs) -> mx.array:
        sizes = np.asarray(inputs["image_sizes"]).tolist()
        pixels = _channels_last(inputs["pixel_values"], self.vision_tower.patch_conv)
        _, by_block = self.vision_tower(pixels, output_hidden_states=True, image_sizes=sizes)
        return self.multi_modal_projector(by_block[self.config["vision_feature_layer"]], sizes)[None]


TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen2_5_vl": Qwen25,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "smolvlm": Idefics3,
}
"""By `model_type`. A family is listed only if a test holds it to transformers."""


def check_tower(folder: Path) -> None:
    """Refuses images unless MLX can run this model's tower."""
    config = read_config(folder)
    model_type = config.get("model_type")
    if "vision_config" not in config:
        raise RlplugError(f"This {model_type} model has no vision tower to train. Set model.train_vision=false.")
    if model_type not in TOWERS:
        raise RlplugError(f"MLX takes images for {', '.join(TOWERS)}, and not for {model_type}. Set backend=torch.")
    require("An image on backend=mlx", "mlx-vlm", "mlx_vlm")


def load_tower(folder: Path) -> Tower:
    """The tower with the files' weights, as they are stored. They are read only when they are first evaluated."""
    check_tower(folder)
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder).to_dict()
    tensors: Arrays = {}
    for file in folder.glob("model*.safetensors"):
        tensors |= mx.load(str(file))
    try:
        tower = TOWERS[config["model_type"]](config)
        tower.load_weights(list(tower.sanitize(_dequantised(tower, tensors)).items()))
    except (ValueError, TypeError, KeyError) as error:
        raise RlplugError(f"mlx-vlm cannot load this vision tower ({first_line(error)}). Try backend=torch.") from error
    tower.freeze(keys=BUFFERS)
    return tower


def _dequantised(tower: Tower, tensors: Arrays) -> Arrays:
    """The tensors, with those of the tower as floats. Files that mlx-vlm has quantised may have them packed."""
    wanted = flat(tower.parameters())
    mode = (tower.config.get("quantization") or {}).get("mode", "affine")
    floats = dict(tensors)
    for stored, packed in tensors.items():
        layer = stored.removesuffix(".weight")
        scales = tensors.get(f"{layer}.scales")
        if scales is None or tower.name_of(stored) not in wanted:
            continue
        inputs = wanted[tower.name_of(stored)].shape[-1]
        group_size = inputs // scales.shape[-1]
        bits = 32 * packed.shape[-1] // inputs
        floats[stored] = mx.dequantize(packed, scales, tensors.get(f"{layer}.biases"), group_size, bits, mode)
    return floats


def _imported(name: str) -> ModuleType:
    """A module of `mlx_vlm.models`, without what importing it does to the rest of the process.

    It would silence transformers, and make `AutoProcessor` return mlx-vlm's own processors, which trust remote code.
    """
    from transformers import AutoProcessor

    from_pretrained = vars(AutoProcessor)["from_pretrained"]
    variables = {key: os.environ.get(key) for key in ("TRANSFORMERS_NO_ADVISORY_WARNINGS", "TRANSFORMERS_VERBOSITY")}
    try:
        return importlib.import_module(f"mlx_vlm.models.{name}")
    finally:
        AutoProcessor.from_pretrained = from_pretrained  # type: ignore[method-assign]
        for key, value in variables.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


def _with_attributes(config: dict[str, Any]) -> SimpleNamespace:
    """The config as mlx-vlm's projectors read it. Its own classes would also parse the language model's."""
    parts = {key: SimpleNamespace(**config[key]) for key in ("text_config", "vision_config")}
    return SimpleNamespace(**config | parts)


def _rope_base(vision: dict[str, Any]) -> float:
    return float((vision.get("rope_parameters") or vision).get("rope_theta", 10000))


def _channels_last(pixels: np.ndarray, convolution: Any) -> mx.array:
    return mx.array(pixels).moveaxis(1, -1).astype(convolution.weight.dtype)


def _buckets(count: int, side: int) -> Ints:
    """Which of Idefics3's `side` positions each of `count` patches takes, rounded as in transformers.

    Patches lie on the very edges of the buckets, so the rounding decides. mlx-vlm puts many into the bucket before.
    """
    edges = (1 / side + np.arange(side - 1) * (1 / side)).astype(np.float32)
    starts = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
    return np.searchsorted(edges, starts, side="right")


def _correct_siglip(model: Any, vision: dict[str, Any]) -> None:
    model.post_layernorm.eps = vision["layer_norm_eps"]
    for block in model.encoder.layers:
        block.mlp["activation_fn"] = _Activation(vision["hidden_act"])


@dataclass(frozen=True)
class _Activation:
    """One of `ACTIVATIONS`. It holds the name, since a compiled function cannot be copied with its network."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(f"it lacks the activation {self.name}")

    def __call__(self, x: mx.array) -> Any:
        return ACTIVATIONS[self.name](x)


class _GatedMlp(nn.Module):
    """A mixin for an MLP, which takes the config's `activation`."""

    def __call__(self, x: mx.array) -> Any:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class _Float32Pooler(nn.Module):
    """A mixin for Gemma 4's pooler, whose scaled output overflows float16, and is then centred on a large bias."""

    def __call__(self, hidden: mx.array, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(hidden.astype(mx.float32), *args, **kwargs)
