"""Reads and writes a model's config.json, in a form that both transformers and mlx-lm understand."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError

READ_BOTH_FORMS = ("gemma3_text", "olmo3")
"""Architectures whose export gets transformers 4's rope keys too, although each kind of layer has its own rope."""
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def read_config(folder: Path) -> dict[str, Any]:
    return with_transformers4_keys(json.loads((folder / "config.json").read_bytes()))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, which is nested in that of a model with a vision or audio tower."""
    return config.get("text_config") or config


def has_experts(folder: Path) -> bool:
    config = text_config(read_config(folder))
    return any(config.get(key) for key in EXPERT_COUNT_KEYS)


def with_transformers4_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that also has the keys which transformers 5 replaced. Without them, mlx-lm silently takes defaults."""
    config = dict(config)
    rope = config.get("rope_parameters") or {}
    if "sliding_attention" in rope and "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        if "full_attention" in config.get("layer_types", ()):
            config["sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
        rope = rope["full_attention"]
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope[key]
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    if config.get("model_type") == "gpt2":
        config.setdefault("n_ctx", config["n_positions"])
    return config


def write_config(base: Path, folder: Path, dtype: str) -> None:
    """Gives merged weights their base model's config and code."""
    config = _for_export(json.loads((base / "config.json").read_bytes()), dtype)
    if config.get("text_config"):
        config["text_config"] = _for_export(config["text_config"], dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    for file in base.glob("*.py"):
        shutil.copyfile(file, folder / file.name)


def _for_export(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config for unquantised weights in `dtype`."""
    rope = config.get("rope_parameters") or {}
    has_rope_by_layer = any(isinstance(value, dict) for value in rope.values())
    # With a rope for each kind of layer, transformers 4's keys are usually left out: they override all those ropes.
    if not has_rope_by_layer or config.get("model_type") in READ_BOTH_FORMS:
        config = with_transformers4_keys(config)
    dropped = ("quantization", "quantization_config", "torch_dtype")
    exported = {key: value for key, value in config.items() if key not in dropped}
    exported["dtype"] = dtype
    return exported


def check_shapes(folder: Path, saved: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a checkpoint unless its weights have exactly the names and shapes that the model trains."""
    differing = set(saved.items()) ^ set(wanted.items())
    if differing:
        name, _ = min(differing)
        raise RlplugError(
            f"The weights in {folder} do not fit this model (see {name}). "
            "Use the model, adapter settings and back end of the run that saved them."
        )
