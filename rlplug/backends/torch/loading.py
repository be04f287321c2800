"""Loads a transformers model as it is."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from rlplug.backends.frameworks import Framework, require
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.rounding import Rounding
from rlplug.backends.torch import lora
from rlplug.backends.torch.rounding import rounded
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats


def from_folder(auto: Any, folder: Path, what: str, trust_remote_code: bool, **options: Any) -> Any:
    """In evaluation mode for good: dropout would make the trained policy differ from the sampled one."""
    transformers.logging.disable_progress_bar()
    try:
        model, report = auto.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise RlplugError(f"Cannot load {folder} as a {what} ({first_line(error)}).") from error
    if missing := sorted(report["missing_keys"]):
        raise RlplugError(f"{folder} lacks weights such as {missing[0]}. Give a trained {what}.")
    return model.eval()


def load_model(spec: Pretrained, backend: Framework, device: torch.device, dtype: torch.dtype) -> Any:
    options = _quantisation(device, dtype) if spec.quantize else {}
    auto = transformers.AutoModelForCausalLM
    model = from_folder(auto, spec.folder, "causal language model", spec.trust_remote_code, **options)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Fused attention has no cap.
    model.generation_config = transformers.GenerationConfig()  # Only the generator's options may shape sampling.
    # torch would give the pad token's embedding no gradient, but many models use that token in real text too.
    model.get_input_embeddings().padding_idx = None
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Otherwise bitsandbytes repacks the weights when it samples, and later gradients are wrong.
            layer.support_avx512bf16_for_cpu = False
    if adapter := spec.starting_adapter(lora.linear_shapes(model), backend.last_seed, read_tensors):
        _round_base(model, dtype, backend.rounding)
        lora.attach(model, adapter)
    elif getattr(model, "is_quantized", False) and not spec.quantize:
        raise RlplugError(f"'{spec.name}' is quantised. Add model.lora.rank=8 to train an adapter on it.")
    return model


def _round_base(model: Any, dtype: torch.dtype, rounding: Rounding) -> None:
    """An adapter's base may be a float32 export, whose learning autocast would round away."""
    if dtype != torch.float32 and rounding == "unbiased":
        for name, weight in model.named_parameters():
            if weight.dtype == torch.float32:
                rounded(name, weight, dtype, rounding, out=weight.detach())


def shrink_frozen(model: Any, dtype: torch.dtype) -> None:
    """Stores the blocks' frozen matrices as autocast would pass them on, which changes no result."""
    for layer in model.base_model.modules():
        if type(layer) is torch.nn.Linear and not layer.weight.requires_grad:
            layer.to(dtype)


def _quantisation(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    require("model.quantize", "quantize", "bitsandbytes", "accelerate")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config, "device_map": {"": str(device)}}


def read_tensors(file: Path) -> dict[str, Floats]:
    return {name: tensor.float().numpy() for name, tensor in load_file(file).items()}
