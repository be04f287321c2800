"""Loads an mlx-lm model: quantises it, freezes what must not train, corrects it and attaches the adapter."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm import utils

from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.image_processor import ImageProcessor
from rlplug.backends.hf.model_files import text_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import block_of, is_in_tower
from rlplug.backends.mlx import corrections, lora
from rlplug.backends.mlx.arrays import Arrays, flat, is_float, read
from rlplug.backends.mlx.configs import config_for_mlx_lm
from rlplug.backends.mlx.experts import compute_experts_in_float32, router_parts, routers
from rlplug.backends.mlx.gradients import use_float32_scores_in_training
from rlplug.backends.mlx.images import FrozenTower
from rlplug.backends.mlx.modules import mixed, set_training
from rlplug.backends.mlx.names import WITH_TEXT_MODEL, Names
from rlplug.backends.mlx.rounding import rounded
from rlplug.backends.mlx.source import Source
from rlplug.backends.mlx.towers import load_tower
from rlplug.backends.rounding import Rounding
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats
from rlplug.runs.safetensors_bytes import stored_tensors

BUFFERS = ["e_score_correction_bias", "expert_bias", "layer_scalar"]
"""Parameters in mlx-lm that transformers never trains."""


def load_model(spec: Pretrained, backend: Framework, dtype: mx.Dtype) -> tuple[Any, Source]:
    """Returns the mlx-lm model, and the record of its files that an export needs.

    Trained weights are float32, and frozen ones `dtype`. The model is in training mode, without dropout.
    """
    config = config_for_mlx_lm(spec.folder)
    model = _read_model(spec, config)
    if spec.train_vision and not spec.frozen:
        model.tower = load_tower(spec.folder)
    names = Names.of(config)
    source = Source(spec.folder, text_config(config), names, _exempt_from_casts(model), _sanitizer(model))
    use_float32_scores_in_training(model)

    was_quantised = any("scales" in layer for layer in model.modules())
    if was_quantised and not (spec.has_adapter or spec.quantize or spec.frozen):
        if (config.get("quantization_config") or {}).get("quant_method") != "mxfp4":
            raise RlplugError(f"'{spec.name}' is quantised. Add model.lora.rank=8 to train an adapter on it.")
        utils.dequantize_model(model)  # For full training of gpt-oss, which is published only in MXFP4.
    targets = _targets(model, spec, names) if spec.has_adapter else {}
    shapes = {name: target.shape for name, target in targets.items()}
    adapter = spec.starting_adapter(shapes, backend.last_seed, read_tensors)
    if spec.quantize and not was_quantised:
        _quantise(model, spec.quantize)

    if adapter or spec.frozen:
        model.freeze()
    else:
        model.freeze(keys=BUFFERS)
        if not spec.trains_router:
            for router in routers(model).values():
                router.freeze()
    _cast_weights(model, source.names, source.exempt, dtype, backend.rounding)
    corrections.correct(model, source.config)
    if adapter:
        lora.attach(model, adapter, targets)
    if dtype != mx.float32 and mx.default_device() == mx.cpu:
        compute_experts_in_float32(model)
    set_training(model, True)
    mx.eval(model.parameters())
    return model, source


def frozen_tower(source: Source, processor: ImageProcessor, backend: Framework, dtype: mx.Dtype) -> FrozenTower:
    """The tower of a model that does not train it. A policy, its reference and its critic get the same one."""
    loaded = backend.frozen_towers
    key = source.folder.resolve(), processor
    if key not in loaded:
        holder = nn.Module()  # So that the weights have the names of a tower that trains.
        holder.tower = load_tower(source.folder)
        holder.model_type = ""
        holder.freeze()
        _cast_weights(holder, source.names, set(), dtype, backend.rounding)
        mx.eval(holder.parameters())
        loaded[key] = FrozenTower(holder.tower, FeatureCache())
        backend.feature_caches.add(loaded[key].cache)
    return loaded[key]


def _read_model(spec: Pretrained, config: dict[str, Any]) -> Any:
    def classes(config: dict[str, Any]) -> tuple[type, type]:
        if config["model_type"] in WITH_TEXT_MODEL:  # mlx-lm lacks these. Its Mistral 3 wraps a Llama as they do.
            config = config | {"model_type": "mistral3"}
        model_class, args_class = utils._get_classes(config)
        return mixed(_TransformersWeights, model_class), args_class

    options: dict[str, Any] = {"trust_remote_code": True} if spec.trust_remote_code else {}
    try:
        return utils.load_model(spec.folder, lazy=True, model_config=config, get_model_classes=classes, **options)[0]
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise RlplugError(f"mlx-lm cannot load '{spec.name}' ({first_line(error)}). Try backend=torch.") from error


class _TransformersWeights(nn.Module):
    """A mixin that lets a model load weights as transformers saves them, where mlx-lm expects the publisher's files."""

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.built_from = args

    def sanitize(self, weights: Arrays) -> Any:
        """mlx-lm calls this to convert the files' tensors to the model's weights."""
        model_type = getattr(self.built_from, "model_type", None)
        prepared = {}
        for name, weight in weights.items():
            if model_type in WITH_TEXT_MODEL:
                if name.removeprefix("model.").startswith(("vision_model.", "connector.")):
                    continue
                # mlx-vlm's converted files have the body's weights directly under `language_model`.
                name = re.sub(r"^(model\.text_model|language_model)\.(?!lm_head)", "model.language_model.", name)
            if model_type == "gpt2":
                name = name.removeprefix("transformer.")
            elif model_type == "gpt_oss" and name.endswith((".gate_up_proj", ".down_proj")):
                name = f"{name}.weight"
                weight = weight.swapaxes(1, 2)
            elif weight.ndim == 1 and weight.dtype in (mx.bfloat16, mx.float16):
                weight = weight.astype(mx.float32)  # mlx-lm adds 1 to some norms, which loses digits in 16 bits.
            prepared[name] = weight
        if model_type == "qwen3_5_moe":
            _fuse_experts(prepared)
        return super().sanitize(prepared) if hasattr(super(), "sanitize") else prepared


def _fuse_experts(weights: Arrays) -> None:
    """Replaces each expert's own matrices with the stacked `gate_up_proj` and `down_proj` of its block."""
    layers = [name.removesuffix(".0.up_proj.weight") for name in weights if name.endswith(".experts.0.up_proj.weight")]
    for layer in layers:
        count = sum(name.startswith(f"{layer}.") and name.endswith(".up_proj.weight") for name in weights)
        stacked = {}
        for part in ("gate", "up", "down"):
            stacked[part] = mx.stack([weights.pop(f"{layer}.{expert}.{part}_proj.weight") for expert in range(count)])
        weights[f"{layer}.gate_up_proj"] = mx.concatenate([stacked["gate"], stacked["up"]], 1)
        weights[f"{layer}.down_proj"] = stacked["down"]


def _sanitizer(model: Any) -> Callable[[Arrays], Arrays]:
    """The model's `sanitize` as a pure function: mlx-lm's conversion from the files' weights to the model's."""
    model_class = type(model)
    args = getattr(model, "built_from", None) or getattr(model, "args", None)  # Remote code has no `built_from`.
    tower = type(model.tower)(model.tower.config) if "tower" in model else None  # Its weights are never evaluated.

    def sanitize(tensors: Arrays) -> Arrays:
        if not hasattr(model_class, "sanitize"):
            return tensors
        of_tower = flat({"tower": tower.sanitize(tensors)}) if tower else {}
        # `sanitize` may change its model, so each call gets a new one, whose own weights are never evaluated.
        return model_class(args).sanitize(tensors) | of_tower

    return sanitize


def _exempt_from_casts(model: Any) -> set[str]:
    """The weights that the architecture wants in float32 in every precision."""
    may_cast = getattr(model, "cast_predicate", None)
    if not may_cast:
        return set()
    return {name for name in flat(model.parameters()) if not may_cast(name)}


def _targets(model: Any, spec: Pretrained, names: Names) -> dict[str, lora.Target]:
    """What the adapter may adapt."""
    targets = lora.all_targets(model, names)
    if spec.adapter:  # The files of `model.adapter` decide which layers are adapted.
        return targets
    if not spec.trains_router:
        targets = {name: target for name, target in targets.items() if not target.is_router}
    return lora.known_to_transformers(model, targets, stored_tensors(spec.folder.glob("model*.safetensors")))


def _cast_weights(model: Any, names: Names, exempt: set[str], dtype: mx.Dtype, rounding: Rounding) -> None:
    """Casts trained weights to float32, and frozen ones to `dtype`.

    Frozen weights are rounded by `rounding`. They may come from a float32 export, whose small updates a cast loses.
    """
    in_float32 = flat(model.trainable_parameters()).keys() | exempt
    cast = []
    for name, weight in flat(model.parameters()).items():
        if is_float(weight):
            weight_dtype = mx.float32 if name in in_float32 else dtype
            cast.append((name, rounded(names(name), weight, weight_dtype, rounding, model.model_type)))
    model.update(tree_unflatten(cast))


def _quantise(model: Any, bits: int) -> None:
    """Quantises the blocks' linear layers and experts, and not routers, embeddings or the head."""
    in_routers = router_parts(model)
    layers = []
    for name, layer in model.named_modules():
        is_linear = hasattr(layer, "to_quantized") and not isinstance(layer, nn.Embedding)
        if not is_linear or block_of(name) is None or name in in_routers or is_in_tower(name):
            continue
        inputs = layer.weight.shape[-1]
        if inputs % 32:  # MLX quantises in groups of at least 32 inputs.
            if layer.weight.ndim == 3 and not hasattr(layer, "num_experts"):
                continue  # Latent attention's small matrices for each head stay unquantised.
            raise RlplugError(
                f"MLX cannot quantise {name}: {inputs} inputs are no multiple of 32. Set model.quantize=0."
            )
        layer.set_dtype(mx.float32)  # So that the result does not depend on the stored precision.
        group_size = 64 if inputs % 64 == 0 else 32
        layers.append((name, layer.to_quantized(group_size=group_size, bits=bits)))
    model.update_modules(tree_unflatten(layers))


def read_tensors(file: Path) -> dict[str, Floats]:
    tensors, _ = read(file)
    return {name: np.array(tensor.astype(mx.float32)) for name, tensor in tensors.items()}
