"""Tells the language model from the towers, in a checkpoint that also has some for vision or audio.

A *tower* here is any module beside the language model, and so includes a projector. `vision.py` runs them.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from rlplug.backends.hf.model_files import read_config
from rlplug.backends.lora import LANGUAGE_MODELS


def towers_of(folder: Path) -> list[str]:
    """The towers' names in the base model. Empty for a model that has none."""
    config = read_config(folder)
    if "text_config" not in config or config.get("model_type") not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return []
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    return list(_towers(model))


def audio_towers(towers: list[str]) -> list[str]:
    """Those that no run loads."""
    return [name for name in towers if "audio" in name]


def tower_modules(model: Any) -> list[Any]:
    """The towers that a loaded model has kept, which it does only to train them."""
    return list(_towers(model).values())


def decoder_of(model: Any) -> Any:
    """The language model without its head."""
    base_model = model.base_model
    for name in LANGUAGE_MODELS:
        if hasattr(base_model, name):
            return getattr(base_model, name)
    return base_model


def _towers(model: Any) -> dict[str, Any]:
    decoder = decoder_of(model)
    if model.base_model in (model, decoder):
        return {}
    return {name: part for name, part in model.base_model.named_children() if part is not decoder}
