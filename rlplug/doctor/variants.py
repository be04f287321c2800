"""The tiny Llama, rebuilt as a mixture of experts and as a hybrid with linear attention."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from rlplug.backends.rounding import rounded_values
from rlplug.interfaces.types import Floats

EXPERTS = 4
HEAD = 64
"""The size of a head, in the Llama and in linear attention."""


def mixture(llama: Path, folder: Path) -> Path:
    """A Qwen3 MoE. Each token goes to every expert, so that rounding cannot change a route."""
    config, weights = _read(llama)
    width, rng = config["hidden_size"], np.random.default_rng(1)
    for block in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        weights |= {f"{block}.self_attn.{name}_norm.weight": np.ones(HEAD) for name in "qk"}
        weights[f"{block}.mlp.gate.weight"] = rng.normal(0, 0.05, (EXPERTS, width))
        for name in ("gate_proj", "up_proj", "down_proj"):
            dense = weights.pop(f"{block}.mlp.{name}.weight")
            weights |= {f"{block}.mlp.experts.{n}.{name}.weight": rng.permutation(dense) for n in range(EXPERTS)}
    config |= {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": EXPERTS}
    config |= {"moe_intermediate_size": width, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    return _write(llama, folder, config | {"head_dim": HEAD, "rope_theta": 1e4}, weights)


def hybrid(llama: Path, folder: Path) -> Path:
    """A Qwen3.5 of two blocks, of which the first has a gated delta rule in place of attention."""
    config, weights = _read(llama)
    width, rng = config["hidden_size"], np.random.default_rng(2)
    weights = {name: x for name, x in weights.items() if not name.startswith("model.layers.0.self_attn")}
    weights |= {name: x - 1 for name, x in weights.items() if "norm" in name}  # Its norms add the 1 themselves.
    outputs = {"in_proj_qkv": 3 * HEAD, "in_proj_z": HEAD, "in_proj_a": 1, "in_proj_b": 1}
    own = {f"{name}.weight": rng.normal(0, 0.05, (size, width)) for name, size in outputs.items()}
    own |= {
        "out_proj.weight": rng.normal(0, 0.05, (width, HEAD)),
        "conv1d.weight": rng.normal(0, 0.5, (3 * HEAD, 1, 4)),
    }
    own |= {"norm.weight": np.ones(HEAD), "A_log": np.full(1, -3.0), "dt_bias": np.zeros(1)}
    weights |= {f"model.layers.0.linear_attn.{name}": x for name, x in own.items()}
    weights |= {f"model.layers.1.self_attn.{name}_norm.weight": np.zeros(HEAD) for name in "qk"}
    weights["model.layers.1.self_attn.q_proj.weight"] = rng.normal(0, 0.05, (2 * width, width))  # Half is a gate.
    config |= {"model_type": "qwen3_5_text", "head_dim": HEAD, "layer_types": ["linear_attention", "full_attention"]}
    config |= {f"linear_num_{part}_heads": 1 for part in ("key", "value")}
    config |= {f"linear_{part}_head_dim": HEAD for part in ("key", "value")}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    return _write(llama, folder, config | {"linear_conv_kernel_dim": 4, "rope_parameters": rope}, weights)


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Floats]]:
    return json.loads((folder / "config.json").read_bytes()), dict(load_file(folder / "model.safetensors"))


def _write(llama: Path, folder: Path, config: dict[str, Any], weights: dict[str, Floats]) -> Path:
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tensors = {name: rounded_values(name, x.astype(np.float32), "bfloat16", "nearest") for name, x in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
