"""Estimates a run's memory from its model's files, so that it can be told also of a model that would not fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.model_files import read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import block_of


@dataclass(frozen=True)
class Workload:
    precision: str
    on_cpu: bool
    shares_prefixes: bool
    reference: bool
    critics: int
    max_tokens: int
    prompt_tokens: int
    new_tokens: int
    completions: int
    """Decoded at a time."""
    group_size: int


def estimate_gb(model: Pretrained, backend: Framework, work: Workload) -> dict[str, float]:
    """For one process. Sampling and the update take turns, so the total has the larger of the two."""
    config = read_config(model.folder)
    config |= config.get("text_config") or {}
    size = 4 if work.precision == "fp32" else 2
    frozen, trained, in_blocks = _weights(model, size)
    working_copy = 2 * trained * (size == 2)
    own = frozen + 12 * trained + working_copy  # The masters, and AdamW's two moments.
    reference = work.reference * (4 * trained if model.has_adapter else 4 * trained + working_copy)
    packed = size * in_blocks * (work.on_cpu and backend.framework == "torch" and work.shares_prefixes)
    parts = {
        "weights": own * (1 + work.critics) + reference,
        "update": 4 * trained + _activations(config, backend, work, size),
        "sampling": packed + _kv_cache(config, backend, work, size),
    }
    parts["total"] = parts["weights"] + max(parts["update"], parts["sampling"])
    return {name: round(amount / 1e9, 2) for name, amount in parts.items()}


def _weights(model: Pretrained, size: int) -> tuple[float, int, int]:
    """The bytes of frozen weights, the number of trained ones, and the number in the blocks' matrices."""
    shapes = _shapes(model.folder)
    matrices = {name: shape for name, shape in shapes.items() if block_of(name) is not None and len(shape) > 1}
    total, in_blocks = (sum(map(math.prod, each.values())) for each in (shapes, matrices))
    if not model.has_adapter:
        return 0, total, in_blocks
    blocks = sorted({block_of(name) or 0 for name in matrices})[-model.lora.layers :]
    adapted = (shape for name, shape in matrices.items() if block_of(name) in blocks)
    per_weight = (model.quantize + 0.5) / 8 if model.quantize else size  # Half a bit for the scales.
    return (
        per_weight * in_blocks + 4 * (total - in_blocks),
        sum((model.lora.rank or 16) * sum(x) for x in adapted),
        in_blocks,
    )


def _shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    return shapes


def _dimensions(config: Mapping[str, Any]) -> tuple[int, int, int, int]:
    """Layers, width, the MLP's width, and that of a token's keys."""
    layers, width = config.get("num_hidden_layers") or config["n_layer"], config.get("hidden_size") or config["n_embd"]
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    keys = (config.get("num_key_value_heads") or heads) * (config.get("head_dim") or width // heads)
    return layers, width, config.get("intermediate_size") or 4 * width, keys


def _activations(config: Mapping[str, Any], backend: Framework, work: Workload, size: int) -> float:
    layers, width, mlp, keys = _dimensions(config)
    if work.shares_prefixes and backend.framework == "torch":  # It recomputes the norms and the gating.
        layer = 8 * width + size * (5 * width + 4 * keys + 2 * mlp)
    else:
        layer = 16 * width + size * (6 * width + 4 * keys + 4 * mlp)
    kept = 4 * width * layers + layer if backend.gradient_checkpointing else layer * layers
    tokens = max(work.max_tokens, work.prompt_tokens + work.new_tokens)
    logits = backend.head_chunk_bytes(work.on_cpu) if backend.fast else 4 * tokens * config["vocab_size"]
    return float(tokens * kept + 4 * logits)


def _kv_cache(config: Mapping[str, Any], backend: Framework, work: Workload, size: int) -> float:
    layers, _, _, keys = _dimensions(config)
    sharing = work.group_size if work.shares_prefixes else 1
    cache = 2 * layers * keys * size * work.completions * (work.prompt_tokens / sharing + work.new_tokens)
    kept = work.shares_prefixes * min(cache, backend.kept_kv_bytes(None))
    return float(cache + kept + 3 * 4 * work.completions * config["vocab_size"])
