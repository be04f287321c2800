"""Translates a model's config.json, so that mlx-lm builds from it the model that transformers would."""

import json
import math
from pathlib import Path
from typing import Any

from rlplug.backends.hf.model_files import with_transformers4_keys
from rlplug.runs.safetensors_bytes import stored_tensors

MODEL_TYPES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
"""Both tables go from transformers' name to mlx-lm's."""


def config_for_mlx_lm(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes(), object_hook=_decode_float)
    if not config.get("text_config"):
        model_type = config.get("model_type")
        return _translated(config) | {"model_type": MODEL_TYPES.get(model_type, model_type)}
    text = _translated(config["text_config"])
    # transformers takes `tie_word_embeddings` from the outer config, and mlx-lm from the inner.
    if not any("lm_head." in name for name in stored_tensors(folder.glob("model*.safetensors"))):
        text["tie_word_embeddings"] = True
    elif config.get("tie_word_embeddings") is False:
        text["tie_word_embeddings"] = False
    config["text_config"] = text
    if "vocab_size" in text:  # For Gemma, mlx-lm takes this from the outer config alone.
        config["vocab_size"] = text["vocab_size"]
    return config


def _decode_float(entries: dict[str, Any]) -> Any:
    """Turns {"__float__": "Infinity"}, which transformers writes because JSON has no infinity, back into a float."""
    return float(entries["__float__"]) if entries.keys() == {"__float__"} else entries


def _translated(config: dict[str, Any]) -> dict[str, Any]:
    """A language model's config, with the keys that mlx-lm's architecture reads."""
    config = with_transformers4_keys(config)
    model_type = config.get("model_type", "")
    layer_types = config.get("layer_types") or []
    if "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])
    if "rope_parameters" in config:
        config.setdefault("rope_scaling", None)
    scaling = config.get("rope_scaling") or {}
    if "rope_type" in scaling:
        config["rope_scaling"] = {"type": scaling["rope_type"]} | scaling
    if "full_attention" in layer_types and model_type.startswith(("gemma3_text", "qwen3_5", "qwen3_next")):
        period = layer_types.index("full_attention") + 1
        key = "sliding_window_pattern" if model_type == "gemma3_text" else "full_attention_interval"
        config[key] = period
    if model_type.startswith("gemma4") and config.get("per_layer_config") is not None:
        # Only the global layers have entries, and all of those are equal.
        of_global_layers: dict[str, Any] = next(iter(config["per_layer_config"].values()), {})
        config["global_head_dim"] = of_global_layers.get("head_dim", config["head_dim"])
        config["num_global_key_value_heads"] = of_global_layers.get("num_key_value_heads")
    if model_type == "qwen3_vl_moe_text":
        config["norm_topk_prob"] = True  # transformers always normalises, and no longer saves the key.
    if model_type == "lfm2":
        config.setdefault("block_dim", config["hidden_size"])
    if model_type == "granitemoehybrid":
        config["layer_types"] = [GRANITE_LAYERS.get(kind, kind) for kind in layer_types]
        config["time_step_limit"] = config.get("time_step_limit") or (0.0, math.inf)
        config["position_embedding_type"] = config.get("position_embedding_type") or "nope"  # No positional embedding.
    return config
