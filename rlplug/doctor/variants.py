"""Rebuilds the doctor's tiny Llama as a mixture of experts, as a hybrid with linear attention, and with a tower."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from rlplug.backends.rounding import rounded_values
from rlplug.backends.tiny_llama import write_model
from rlplug.interfaces.types import Floats

EXPERTS = 4
HEAD_SIZE = 64
"""In the Llama's attention, and in linear attention."""
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
PATCH_SIZE = 4


def mixture(llama: Path, folder: Path, chosen: int = EXPERTS) -> Path:
    """Writes a Qwen3 MoE into `folder`. By default a token goes to every expert, so that rounding changes no route."""
    config, weights = _read(llama)
    width = config["hidden_size"]
    rng = np.random.default_rng(1)
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        weights[f"{block}.self_attn.q_norm.weight"] = np.ones(HEAD_SIZE)
        weights[f"{block}.self_attn.k_norm.weight"] = np.ones(HEAD_SIZE)
        weights[f"{block}.mlp.gate.weight"] = rng.normal(0, 0.05, (EXPERTS, width))
        for name in ("gate_proj", "up_proj", "down_proj"):
            dense = weights.pop(f"{block}.mlp.{name}.weight")
            for expert in range(EXPERTS):
                weights[f"{block}.mlp.experts.{expert}.{name}.weight"] = rng.permutation(dense)
    config |= {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": EXPERTS,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "head_dim": HEAD_SIZE,
        "rope_theta": 1e4,
    }
    return _write(llama, folder, config, weights)


def hybrid(llama: Path, folder: Path) -> Path:
    """Writes a Qwen3.5 of two blocks into `folder`. The first has a gated delta rule in place of attention."""
    config, llama_weights = _read(llama)
    width = config["hidden_size"]
    rng = np.random.default_rng(2)
    weights = {}
    for name, weight in llama_weights.items():
        if not name.startswith("model.layers.0.self_attn"):
            weights[name] = weight - 1 if "norm" in name else weight  # Qwen3.5's norms scale by 1 + weight.
    linear_attention = {
        "in_proj_qkv.weight": rng.normal(0, 0.05, (3 * HEAD_SIZE, width)),
        "in_proj_z.weight": rng.normal(0, 0.05, (HEAD_SIZE, width)),
        "in_proj_a.weight": rng.normal(0, 0.05, (1, width)),
        "in_proj_b.weight": rng.normal(0, 0.05, (1, width)),
        "out_proj.weight": rng.normal(0, 0.05, (width, HEAD_SIZE)),
        "conv1d.weight": rng.normal(0, 0.5, (3 * HEAD_SIZE, 1, 4)),
        "norm.weight": np.ones(HEAD_SIZE),
        "A_log": np.full(1, -3.0),
        "dt_bias": np.zeros(1),
    }
    for name, weight in linear_attention.items():
        weights[f"model.layers.0.linear_attn.{name}"] = weight
    weights["model.layers.1.self_attn.q_norm.weight"] = np.zeros(HEAD_SIZE)
    weights["model.layers.1.self_attn.k_norm.weight"] = np.zeros(HEAD_SIZE)
    weights["model.layers.1.self_attn.q_proj.weight"] = rng.normal(0, 0.05, (2 * width, width))  # Half is a gate.
    config |= {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "head_dim": HEAD_SIZE,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": HEAD_SIZE,
        "linear_value_head_dim": HEAD_SIZE,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
        },
    }
    return _write(llama, folder, config, weights)


def with_tower(llama: Path, folder: Path) -> Path:
    """Writes a Qwen3-VL into `folder`, with its processor. An image has a token for each 8x8 pixels."""
    from tokenizers import Tokenizer

    text, llama_weights = _read(llama)
    width = text["hidden_size"]
    weights = _tower_weights(width)
    for name, weight in llama_weights.items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            weight = np.concatenate([weight, weight[-len(VISION_TOKENS) :]])
        weights[name.replace("model.", "model.language_model.", 1)] = weight
    for layer in range(text["num_hidden_layers"]):
        weights[f"model.language_model.layers.{layer}.self_attn.q_norm.weight"] = np.ones(HEAD_SIZE)
        weights[f"model.language_model.layers.{layer}.self_attn.k_norm.weight"] = np.ones(HEAD_SIZE)
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    tokenizer.add_special_tokens(list(VISION_TOKENS.values()))
    text |= {
        "model_type": "qwen3_vl_text",
        "vocab_size": tokenizer.get_vocab_size(),
        "head_dim": HEAD_SIZE,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]},
    }
    patches = {"patch_size": PATCH_SIZE, "temporal_patch_size": 2}
    vision: dict[str, Any] = patches | {
        "depth": 1,
        "num_heads": 1,
        "hidden_size": HEAD_SIZE,
        "intermediate_size": HEAD_SIZE,
    }
    vision |= {"out_hidden_size": width, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config: dict[str, Any] = {key: tokenizer.token_to_id(token) for key, token in VISION_TOKENS.items()}
    config |= {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": False,
    }
    _write(llama, folder, config, weights)
    tokenizer.save(str(folder / "tokenizer.json"))
    processor = patches | {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 64, "max_pixels": 4096}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    return folder


def _tower_weights(width: int) -> dict[str, Floats]:
    """A tower of one block, whose features have this width."""
    size = HEAD_SIZE
    merged = 4 * size  # A token is made of 2x2 patches.
    shapes = {
        "patch_embed.proj": (size, 3, 2, PATCH_SIZE, PATCH_SIZE),
        "blocks.0.norm1": (size,),
        "blocks.0.norm2": (size,),
        "blocks.0.attn.qkv": (3 * size, size),
        "blocks.0.attn.proj": (size, size),
        "blocks.0.mlp.linear_fc1": (size, size),
        "blocks.0.mlp.linear_fc2": (size, size),
        "merger.norm": (size,),
        "deepstack_merger_list.0.norm": (merged,),
    }
    for merger in ("merger", "deepstack_merger_list.0"):
        shapes |= {f"{merger}.linear_fc1": (merged, merged), f"{merger}.linear_fc2": (width, merged)}
    rng = np.random.default_rng(3)
    weights: dict[str, Floats] = {"model.visual.pos_embed.weight": rng.normal(0, 0.5, (16, size))}
    for name, shape in shapes.items():
        weights[f"model.visual.{name}.weight"] = np.ones(shape) if "norm" in name else rng.normal(0, 0.1, shape)
        weights[f"model.visual.{name}.bias"] = np.zeros(shape[0])
    return weights


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Floats]]:
    config = json.loads((folder / "config.json").read_bytes())
    return config, dict(load_file(folder / "model.safetensors"))


def _write(llama: Path, folder: Path, config: dict[str, Any], weights: dict[str, Floats]) -> Path:
    """Writes the model into `folder`, with the Llama's tokenizer and with weights that bfloat16 holds exactly."""
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    rounded = {name: rounded_values(name, weight, "bfloat16", "nearest") for name, weight in weights.items()}
    write_model(folder, config, rounded)
    return folder
