"""Loads an mlx-lm model, so that it computes what transformers does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm import utils

from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.model_files import read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.hf.unused_weights import stored_tensors
from rlplug.backends.lora import block_of
from rlplug.backends.mlx import corrections, lora
from rlplug.backends.mlx.arrays import Arrays, flat, is_float, read
from rlplug.backends.mlx.configs import config_for_mlx_lm, text_config
from rlplug.backends.mlx.experts import compute_experts_in_float32, router_parts, routers
from rlplug.backends.mlx.modules import mixed, set_training
from rlplug.backends.mlx.names import Names
from rlplug.backends.mlx.rounding import rounded
from rlplug.backends.mlx.source import Source
from rlplug.backends.rounding import Rounding
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats

BUFFERS = ["e_score_correction_bias", "expert_bias", "layer_scalar"]
"""Parameters in mlx-lm that transformers never trains."""


def load_model(spec: Pretrained, backend: Framework, dtype: mx.Dtype) -> tuple[Any, Source]:
    """Trained weights are float32, and frozen ones `dtype`. The model is in training mode, without dropout.

    With `layout_version` 1 the model is as mlx-lm alone makes it, which is what stored runs trained.
    """
    is_current = spec.layout_version > 1
    config = config_for_mlx_lm(spec.folder) if is_current else read_config(spec.folder)
    model, names = _read_model(spec, config), Names.of(config, spec.layout_version)
    exempt = _exempt_from_casts(model) if is_current else set()
    source = Source(spec.folder, text_config(config), names, exempt, _sanitizer(model))

    was_quantised = any("scales" in layer for layer in model.modules())
    if was_quantised and not (spec.has_adapter or spec.quantize or spec.frozen):
        if (config.get("quantization_config") or {}).get("quant_method") != "mxfp4":
            raise RlplugError(f"'{spec.name}' is quantised. Add model.lora.rank=8 to train an adapter on it.")
        utils.dequantize_model(model)  # gpt-oss is published in no other form.
    targets = _targets(model, spec, names) if spec.has_adapter else {}
    adapter = spec.starting_adapter({name: x.shape for name, x in targets.items()}, backend.last_seed, read_tensors)
    if spec.quantize and not was_quantised:
        _quantise(model, spec.quantize, router_parts(model) if is_current else set())

    if adapter or spec.frozen:
        model.freeze()
    elif is_current:
        model.freeze(keys=BUFFERS)
        for router in () if spec.trains_router else routers(model).values():
            router.freeze()
    _convert(model, source, dtype, backend.rounding)
    if is_current:
        corrections.correct(model, source.config)
    else:
        corrections.warn_of_ignored_window(model, config)
    if adapter:
        lora.attach(model, adapter, targets)
    if dtype != mx.float32 and mx.default_device() == mx.cpu:
        compute_experts_in_float32(model)
    set_training(model, True)
    mx.eval(model.parameters())
    return model, source


def _read_model(spec: Pretrained, config: dict[str, Any]) -> Any:
    def classes(config: dict[str, Any]) -> tuple[type, type]:
        model_class, args_class = utils._get_classes(config)
        return mixed(_Reading, model_class), args_class

    options: dict[str, Any] = {"trust_remote_code": True} if spec.trust_remote_code else {}
    try:
        return utils.load_model(spec.folder, lazy=True, model_config=config, get_model_classes=classes, **options)[0]
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise RlplugError(f"mlx-lm cannot load '{spec.name}' ({first_line(error)}). Try backend=torch.") from error


class _Reading(nn.Module):
    """Reads weights as transformers saves them, where mlx-lm expects only the publisher's files."""

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.built_from = args

    def sanitize(self, weights: Arrays) -> Any:
        prepared, model_type = {}, getattr(self.built_from, "model_type", None)
        for name, weight in weights.items():
            if model_type == "gpt2":
                name = name.removeprefix("transformer.")
            elif model_type == "gpt_oss" and name.endswith((".gate_up_proj", ".down_proj")):
                name, weight = f"{name}.weight", weight.swapaxes(1, 2)
            elif weight.ndim == 1 and weight.dtype in (mx.bfloat16, mx.float16):
                weight = weight.astype(mx.float32)  # Some norms have 1 added to them, which would round in 16 bits.
            prepared[name] = weight
        if model_type == "qwen3_5_moe":
            _fuse_experts(prepared)
        return super().sanitize(prepared) if hasattr(super(), "sanitize") else prepared


def _fuse_experts(weights: Arrays) -> None:
    first = ".0.up_proj.weight"
    for layer in [name.removesuffix(first) for name in weights if name.endswith(f".experts{first}")]:
        experts = range(sum(name.startswith(f"{layer}.") and name.endswith(".up_proj.weight") for name in weights))
        gate, up, down = (
            mx.stack([weights.pop(f"{layer}.{expert}.{part}_proj.weight") for expert in experts])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{layer}.gate_up_proj": mx.concatenate([gate, up], 1), f"{layer}.down_proj": down}


def _sanitizer(model: Any) -> Callable[[Arrays], Arrays]:
    """`sanitize` may change its model, so each call gets a new one, whose own weights are never evaluated."""
    model_class, args = type(model), getattr(model, "built_from", None) or getattr(model, "args", None)
    return lambda tensors: model_class(args).sanitize(tensors) if hasattr(model_class, "sanitize") else tensors


def _exempt_from_casts(model: Any) -> set[str]:
    may_cast = getattr(model, "cast_predicate", None)
    return {name for name in flat(model.parameters()) if not may_cast(name)} if may_cast else set()


def _targets(model: Any, spec: Pretrained, names: Names) -> dict[str, lora.Target]:
    if spec.layout_version == 1:
        return lora.linear_targets(model, names)
    targets = lora.all_targets(model, names)
    if spec.adapter:  # One from a stored run has Mixtral's routers under mlx-lm's name.
        return targets | {x.path: x for name, x in targets.items() if x.path.endswith("_moe.gate") and ".mlp." in name}
    chosen = {name: target for name, target in targets.items() if spec.trains_router or not target.is_router}
    return lora.within_reach(model, chosen, stored_tensors(spec.folder.glob("model*.safetensors")))


def _convert(model: Any, source: Source, dtype: mx.Dtype, rounding: Rounding) -> None:
    """An adapter's base may be a float32 export, whose learning a plain cast would round away."""
    in_float32, converted = flat(model.trainable_parameters()).keys() | source.exempt, []
    for name, weight in flat(model.parameters()).items():
        if is_float(weight):
            own_dtype = mx.float32 if name in in_float32 else dtype
            converted.append((name, rounded(source.names(name), weight, own_dtype, rounding, model.model_type)))
    model.update(tree_unflatten(converted))


def _quantise(model: Any, bits: int, kept: set[str]) -> None:
    """The blocks' linear layers and experts. Embeddings and the head stay as they are, as under bitsandbytes."""
    layers = []
    for name, layer in model.named_modules():
        is_linear = hasattr(layer, "to_quantized") and not isinstance(layer, nn.Embedding)
        if block_of(name) is not None and is_linear and name not in kept:
            if (inputs := layer.weight.shape[-1]) % 32:
                if layer.weight.ndim == 3 and not hasattr(layer, "num_experts"):
                    continue  # Latent attention's small matrices for each head.
                raise RlplugError(
                    f"MLX cannot quantise {name}: {inputs} inputs are no multiple of 32. Set model.quantize=0."
                )
            layer.set_dtype(mx.float32)  # So that the result does not depend on the stored precision.
            layers.append((name, layer.to_quantized(group_size=32 if inputs % 64 else 64, bits=bits)))
    model.update_modules(tree_unflatten(layers))


def read_tensors(file: Path) -> dict[str, Floats]:
    return {name: np.array(tensor.astype(mx.float32)) for name, tensor in read(file)[0].items()}
