"""Loads a transformers model as it is."""

from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlplug import RlplugError
from rlplug.backends.causal_lm import CausalLM
from rlplug.errors import first_line


def load_model(spec: CausalLM, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    auto: Any = transformers.AutoModelForCausalLM
    try:
        model, report = auto.from_pretrained(
            spec.folder, dtype=torch.float32, trust_remote_code=spec.trust_remote_code, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise RlplugError(f"Cannot load '{spec.name}' as a causal language model ({first_line(error)}).") from error
    if missing := sorted(report["missing_keys"]):
        raise RlplugError(f"'{spec.name}' lacks weights such as {missing[0]}. Give a whole causal language model.")
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Fused attention has no cap.
    model.generation_config = transformers.GenerationConfig()  # Only the generator's options may shape sampling.
    # It stays in evaluation mode for good: dropout would make the trained policy differ from the sampled one.
    return model.to(device).eval()


def recompute_layers(model: Any) -> None:
    """Gradient checkpointing. transformers' own acts only in training mode, which also turns dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise RlplugError(
            f"{type(model).__name__} has no layers to recompute. Set backend.gradient_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
