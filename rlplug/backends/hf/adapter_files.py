"""Adapters on disk, in PEFT's format."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rlplug.backends.lora import Adapter, block_of
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Floats

logger = logging.getLogger(__name__)
TensorReader = Callable[[Path], dict[str, Floats]]
"""Reads a safetensors file as float32. The framework supplies it, since NumPy has no bfloat16."""
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
# These starts also change the base weights, so the adapter alone does not describe the model.
_MOVES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def read_adapter(folder: Path, base: str, read_tensors: TensorReader) -> Adapter:
    if not ((folder / CONFIG).is_file() and (folder / WEIGHTS).is_file()):
        raise RlplugError(
            f"model.adapter: {folder} lacks {CONFIG} or {WEIGHTS}. For a run, first do: rlplug export RUN OUT --adapter"
        )
    config, tensors = json.loads((folder / CONFIG).read_bytes()), read_tensors(folder / WEIGHTS)
    beyond = [name for name in UNSUPPORTED if config.get(name)] + [key for key in tensors if not _KEY.fullmatch(key)]
    if str(config.get("init_lora_weights")).startswith(_MOVES_BASE):
        beyond.append(f"init_lora_weights={config['init_lora_weights']}")
    if config.get("peft_type") != "LORA" or beyond:
        raise RlplugError(
            f"model.adapter: {folder} is more than plain LoRA ({beyond[0] if beyond else config.get('peft_type')}). "
            "Merge it with PEFT, and give the result as model.name."
        )
    if Path(trained_on := config.get("base_model_name_or_path") or base).name != Path(base).name:
        logger.warning("model.adapter was trained on %s, but model.name is %s.", trained_on, base)
    names = dict.fromkeys(_KEY.sub(r"\1", key) for key in tensors)
    targets, layers = config.get("target_parameters") or (), {}
    for name in names:
        a, b = tensors[_key(name, "A")], tensors[_key(name, "B")]
        layer = _layer_of(name, targets)
        layers[layer] = _by_expert(a, b, config["r"]) if layer.split(".")[-2] == "experts" and targets else (a, b)
    return Adapter(config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1), layers)


def write_adapter(adapter: Adapter, folder: Path, base: str, revision: str | None) -> None:
    names = sorted(adapter.layers, key=lambda name: (block_of(name), name))
    bare = [name for name in names if name.endswith(".weight") or adapter.layers[name][0].ndim == 3]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank,
        "lora_dropout": 0.0,
        "target_modules": [name for name in names if name not in bare],
    } | ({"target_parameters": bare} if bare else {})
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    tensors: dict[str, Floats] = {}
    for name, (a, b) in adapter.layers.items():
        if a.ndim == 3:
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        module = _wrapper_of(name, bare) if name in bare else name
        tensors |= {_key(module, "A"): np.ascontiguousarray(a), _key(module, "B"): np.ascontiguousarray(b)}
    save_file(tensors, folder / WEIGHTS)


def _adapted_weights(module: str, targets: Sequence[str]) -> list[str]:
    """PEFT wraps a module once for each of its bare weights that it adapts. The outermost wrapper's comes first."""
    weights = (f"{module}.{weight}" for weight in ("down_proj", "gate_up_proj", "up_proj", "weight"))
    return [name for name in weights if any(f".{name}".endswith(f".{target}") for target in targets)]


def _wrapper_of(weight: str, targets: Sequence[str]) -> str:
    module = weight.rpartition(".")[0]
    return module + ".base_layer" * _adapted_weights(module, targets).index(weight)


def _layer_of(wrapper: str, targets: Sequence[str]) -> str:
    weights, depth = _adapted_weights(wrapper.replace(".base_layer", ""), targets), wrapper.count(".base_layer")
    return weights[depth] if depth < len(weights) else wrapper


def _by_expert(a: Floats, b: Floats, rank: int) -> tuple[Floats, Floats]:
    """PEFT has A as [experts * rank, inputs], and B as [outputs, rank * experts]."""
    return a.reshape(-1, rank, a.shape[1]), np.ascontiguousarray(b.reshape(len(b), rank, -1).transpose(2, 0, 1))


def _key(name: str, part: str) -> str:
    return f"base_model.model.{name}.lora_{part}.weight"
