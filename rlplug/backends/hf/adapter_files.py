"""Reads `model.adapter`, and writes `rlplug export --adapter`, in PEFT's format.

A *bare* weight is one that is not in a linear layer: a block's fused experts, or some routers. PEFT lists those under
`target_parameters`, and wraps their module once for each, so that the inner wrappers are named `.base_layer`.
"""

import filecmp
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from rlplug.backends.lora import Adapter, block_of
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Floats

TensorReader = Callable[[Path], dict[str, Floats]]
"""Reads a safetensors file as float32. The framework supplies it, since NumPy has no bfloat16."""
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
"""Matches the name of a tensor in PEFT's file. Group 1 is the adapted module."""
UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
# These initialisations also change the base weights, so the adapter alone does not describe the model.
_MOVES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def read_adapter(folder: Path, read_tensors: TensorReader) -> Adapter:
    if not ((folder / CONFIG).is_file() and (folder / WEIGHTS).is_file()):
        raise RlplugError(
            f"model.adapter: {folder} lacks {CONFIG} or {WEIGHTS}. For a run, first do: rlplug export RUN OUT --adapter"
        )
    config = json.loads((folder / CONFIG).read_bytes())
    tensors = read_tensors(folder / WEIGHTS)
    _check_is_plain_lora(folder, config, list(tensors))

    bare = config.get("target_parameters") or ()
    modules = dict.fromkeys(_KEY.sub(r"\1", key) for key in tensors)
    layers = {}
    for module in modules:
        a = tensors[_key(module, "A")]
        b = tensors[_key(module, "B")]
        name = _layer_of(module, bare)
        # Experts are adapted together, in one pair of matrices.
        if bare and name.split(".")[-2] == "experts":
            a, b = _by_expert(a, b, config["r"])
        layers[name] = a, b
    divisor = config["r"] ** 0.5 if config.get("use_rslora") else config["r"]
    return Adapter(config["lora_alpha"] / divisor, layers)


def check_base(folder: Path, name: str, model_folder: Path) -> None:
    """Refuses an adapter whose config names another base model than `name`, whose files are in `model_folder`."""
    trained_on = json.loads((folder / CONFIG).read_bytes()).get("base_model_name_or_path")
    if trained_on and not _is_same_model(trained_on, name, model_folder):
        raise RlplugError(
            f"model.adapter was trained on {trained_on}, but model.name is {name}. Set model.name to the former, "
            "or model.adapter_fits=true if the two have the same weights."
        )


def _is_same_model(trained_on: str, name: str, model_folder: Path) -> bool:
    """By the weights if the adapter's base is a folder here. Otherwise by the name, whoever hosts a copy of it."""
    files = list(Path(trained_on).glob("*.safetensors"))
    if not files:
        return _short_name(trained_on) == _short_name(name)
    for file in files:
        ours = model_folder / file.name
        if not ours.is_file() or not (ours.samefile(file) or filecmp.cmp(ours, file, shallow=False)):
            return False
    return True


def _short_name(model: str) -> str:
    """`qwen3-4b` for `Qwen/Qwen3-4B`, for a folder of that name, and for its snapshot in the hub's cache."""
    in_cache = re.search(r"models--[^/]+?--([^/]+)/snapshots/", model)
    return (in_cache[1] if in_cache else Path(model).name).lower()


def _check_is_plain_lora(folder: Path, config: dict[str, Any], keys: list[str]) -> None:
    extras = [name for name in UNSUPPORTED if config.get(name)]
    extras += [key for key in keys if not _KEY.fullmatch(key)]
    if str(config.get("init_lora_weights")).startswith(_MOVES_BASE):
        extras.append(f"init_lora_weights={config['init_lora_weights']}")
    if config.get("peft_type") != "LORA":
        extras.append(config.get("peft_type", "no peft_type"))
    if extras:
        raise RlplugError(
            f"model.adapter: {folder} is more than plain LoRA ({extras[0]}). "
            "Merge it with PEFT, and give the result as model.name."
        )


def write_adapter(adapter: Adapter, folder: Path, base: str, revision: str | None) -> None:
    """Writes a PEFT folder. Layers whose B is still zero change nothing, and are left out unless all are so."""
    moved = {name: (a, b) for name, (a, b) in adapter.layers.items() if b.any()}
    adapter = Adapter(adapter.scale, moved or adapter.layers)
    names = sorted(adapter.layers, key=lambda name: (block_of(name) or 0, name))
    # A bare weight is a router's, whose name ends in ".weight", or the experts', whose A has a third axis.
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
    }
    if bare:
        config["target_parameters"] = bare
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    tensors: dict[str, Floats] = {}
    for name, (a, b) in adapter.layers.items():
        if a.ndim == 3:  # The inverse of `_by_expert`.
            a = a.reshape(-1, a.shape[-1])
            b = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        module = _wrapper_of(name, bare) if name in bare else name
        tensors[_key(module, "A")] = np.ascontiguousarray(a)
        tensors[_key(module, "B")] = np.ascontiguousarray(b)
    save_file(tensors, folder / WEIGHTS)


def _adapted_weights(module: str, targets: Sequence[str]) -> list[str]:
    """A module's bare weights that `targets` name, in the order of PEFT's wrappers, the outermost first."""
    weights = []
    for weight in ("down_proj", "gate_up_proj", "up_proj", "weight"):
        name = f"{module}.{weight}"
        if any(f".{name}".endswith(f".{target}") for target in targets):
            weights.append(name)
    return weights


def _wrapper_of(weight: str, targets: Sequence[str]) -> str:
    """The name of PEFT's wrapper for a bare weight."""
    module = weight.rpartition(".")[0]
    depth = _adapted_weights(module, targets).index(weight)
    return module + ".base_layer" * depth


def _layer_of(wrapper: str, targets: Sequence[str]) -> str:
    """The inverse of `_wrapper_of`. A linear layer keeps its name."""
    weights = _adapted_weights(wrapper.replace(".base_layer", ""), targets)
    depth = wrapper.count(".base_layer")
    return weights[depth] if depth < len(weights) else wrapper


def _by_expert(a: Floats, b: Floats, rank: int) -> tuple[Floats, Floats]:
    """From PEFT's A [experts * rank, inputs] and B [outputs, rank * experts] to a leading axis of experts."""
    a = a.reshape(-1, rank, a.shape[1])
    b = b.reshape(len(b), rank, -1).transpose(2, 0, 1)
    return a, np.ascontiguousarray(b)


def _key(name: str, part: str) -> str:
    return f"base_model.model.{name}.lora_{part}.weight"
