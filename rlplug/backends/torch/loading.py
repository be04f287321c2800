"""Loads a transformers model: quantises it, freezes what must not train, places it and attaches the adapter.

*Unbiased rounding* rounds a weight up or down by a fixed random threshold, so that small updates survive on average.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from rlplug.backends.frameworks import Framework, require
from rlplug.backends.hf.model_files import has_experts, read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import LANGUAGE_MODELS
from rlplug.backends.rounding import Rounding
from rlplug.backends.torch import lora
from rlplug.backends.torch.experts import Experts, GroupedLinear, fused_experts, routers
from rlplug.backends.torch.mapped_weights import leaving_matrices_mapped, matrix_holders, upcast
from rlplug.backends.torch.placement import place_weights
from rlplug.backends.torch.rounding import rounded
from rlplug.backends.torch.towers import audio_towers, towers_of
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats

logger = logging.getLogger(__name__)
DEQUANTISED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
"""Formats in which models are published, but whose kernels have no gradient. They are dequantised at load."""


def from_folder(
    auto: Any, folder: Path, what: str, trust_remote_code: bool, unused: Sequence[str] = (), **options: Any
) -> Any:
    """`auto.from_pretrained`, with short errors. `what` names the model in them, as "sequence classifier".

    The model stays in evaluation mode, without dropout, so that the trained policy equals the sampled one. The `unused`
    parts of its base model, such as a vision tower, are dropped, and may lack their weights.
    """
    transformers.logging.disable_progress_bar()
    options.setdefault("dtype", torch.float32)
    try:
        model, report = auto.from_pretrained(
            folder, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise RlplugError(f"Cannot load {folder} as a {what} ({first_line(error)}).") from error
    for name in unused:
        setattr(model.base_model, name, None)
    missing = [key for key in report["missing_keys"] if set(key.split(".")).isdisjoint(unused)]
    missing += [key for key, *_ in report["mismatched_keys"] if set(key.split(".")).isdisjoint(unused)]
    if missing:
        raise RlplugError(f"{folder} lacks weights such as {min(missing)}. Give a trained {what}.")
    return model.eval()


def load_model(
    spec: Pretrained, backend: Framework, device: torch.device, dtype: torch.dtype, to_shard: bool = False
) -> Any:
    """The model on `device`. With `to_shard`, its matrices stay in the files until each rank takes its rows."""
    model = _read_model(spec, device, dtype)
    _override_defaults(model)

    adapts_routers = spec.trains_router or bool(spec.adapter)  # A loaded adapter may include routers.
    shapes = lora.with_routers(lora.linear_shapes(model), routers(model), adapts_routers)
    adapter = spec.starting_adapter(shapes, backend.last_seed, read_tensors)
    is_frozen = adapter is not None or spec.frozen
    if is_frozen:
        model.requires_grad_(False)
    elif getattr(model, "is_quantized", False) and not spec.quantize:
        raise RlplugError(f"'{spec.name}' is quantised. Add model.lora.rank=8 to train an adapter on it.")
    elif not spec.trains_router:
        for router in routers(model).values():
            router.requires_grad_(False)

    # Trained weights stay float32 here, and only their 16-bit copy is rounded (`working_copy.py`).
    rounding: Rounding = backend.rounding if is_frozen else "nearest"
    if to_shard:
        upcast(model, except_matrices_of=matrix_holders(model))
        _round_base(model, dtype, rounding)
    else:
        place_weights(model, device, dtype, rounding)
    if adapter:
        lora.attach(model, adapter)
    return model


def _read_model(spec: Pretrained, device: torch.device, dtype: torch.dtype) -> Any:
    towers = towers_of(spec.folder)
    auto = transformers.AutoModelForImageTextToText if towers else transformers.AutoModelForCausalLM
    if spec.train_vision and towers == audio_towers(towers):
        raise RlplugError(f"'{spec.name}' has no vision tower to train. Set model.train_vision=false.")
    unused = audio_towers(towers) if spec.train_vision else towers
    frozen_experts = bool(spec.has_adapter or spec.quantize or spec.frozen) and has_experts(spec.folder)
    options = _loading_options(spec, device, dtype, frozen_experts)
    # Only an unquantised model stays memory-mapped (`mapped_weights.py`). bitsandbytes moves each weight to the device
    # as it loads, and later dequantises to the dtype in which the weight arrived.
    mapped = not spec.quantize and not published_quantisation(spec.folder)
    with leaving_matrices_mapped() if mapped else nullcontext():
        model = from_folder(auto, spec.folder, "causal language model", spec.trust_remote_code, unused, **options)
    if frozen_experts:
        _replace_experts(model, quantise_on=device if spec.quantize else None)
    return model


def load_tower(folder: Path, device: torch.device, dtype: torch.dtype, rounding: Rounding) -> Any:
    """The base model with only its vision tower and projector, frozen. They are rounded as in a whole frozen model."""
    towers = towers_of(folder)
    if not towers:
        raise RlplugError(f"rlplug finds no vision tower in {folder}. Use another model, or data without images.")
    auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.from_pretrained(folder)
    # Without its blocks, nothing of the language model is read: what remains of it stays mapped, and is dropped.
    config.get_text_config().num_hidden_layers = 0
    options: dict[str, Any] = {"config": config, "ignore_mismatched_sizes": True}
    method = published_quantisation(folder)
    if method:
        options["quantization_config"] = DEQUANTISED[method](dequantize=True)
    unused = [*audio_towers(towers), *LANGUAGE_MODELS]
    with leaving_matrices_mapped(), _without_load_report():
        model = from_folder(auto, folder, "vision-language model", False, unused, **options)
    model.set_output_embeddings(None)
    model.requires_grad_(False)
    place_weights(model, device, dtype, rounding, has_embedding=False)
    return model.base_model


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list each weight in the files that the model has no place for, and torch each empty one."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _override_defaults(model: Any) -> None:
    """Changes the settings of transformers and bitsandbytes that would give wrong samples or gradients."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Fused attention has no cap.
    model.generation_config = transformers.GenerationConfig()  # Only the generator's options may shape sampling.
    # Clearing `padding_idx` lets the pad token's embedding train, since many models use that token in real text too.
    model.get_input_embeddings().padding_idx = None
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Otherwise bitsandbytes repacks the weights when it samples, and later gradients are wrong.
            layer.support_avx512bf16_for_cpu = False


def published_quantisation(folder: Path) -> str | None:
    """The format of the model's files, if it is one of `DEQUANTISED`."""
    method = (read_config(folder).get("quantization_config") or {}).get("quant_method")
    return method if method in DEQUANTISED else None


def _loading_options(
    spec: Pretrained, device: torch.device, dtype: torch.dtype, frozen_experts: bool
) -> dict[str, Any]:
    """The arguments of `from_pretrained` that choose the type and the quantisation."""
    options: dict[str, Any] = {}
    if frozen_experts and (dtype != torch.float32 or spec.quantize):
        options["dtype"] = "auto"  # The experts are nearly all of the model, and must never be float32 all at once.
    if spec.quantize:
        require("model.quantize", "quantize", "bitsandbytes", "accelerate")
    method = published_quantisation(spec.folder)
    if method:
        if spec.quantize and not frozen_experts:
            raise RlplugError(f"'{spec.name}' is in {method}, which cannot be quantised again. Set model.quantize=0.")
        options["quantization_config"] = DEQUANTISED[method](dequantize=True)
    elif spec.quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options["device_map"] = {"": "cpu" if frozen_experts else str(device)}  # Experts move once quantised.
    return options


def _replace_experts(model: Any, quantise_on: torch.device | None) -> None:
    """Replaces transformers' fused experts with `Experts`, which can be adapted and quantised."""
    for name, original in fused_experts(model).items():
        experts = Experts.replacing(original)
        if experts is None:
            logger.warning("%s computes in a way of its own, so it is neither adapted nor quantised.", name)
            continue
        model.set_submodule(name, experts)
        for layer in experts.children():
            if quantise_on and isinstance(layer, GroupedLinear):
                layer.quantise(quantise_on)


def _round_base(model: Any, dtype: torch.dtype, rounding: Rounding) -> None:
    """Applies unbiased rounding (`backends/rounding.py`) to frozen weights, in place.

    They may be a float32 export of a trained model, whose small updates are lost under autocast's nearest rounding.
    """
    if dtype != torch.float32 and rounding == "unbiased":
        for name, weight in model.named_parameters():
            if weight.dtype == torch.float32:
                rounded(name, weight, dtype, rounding, out=weight.detach())


def read_tensors(file: Path) -> dict[str, Floats]:
    return {name: tensor.float().numpy() for name, tensor in load_file(file).items()}
