"""A tiny random model of each current family, with the tokenizer of `tiny.py`."""

import json

import tiny

PAD = 63
"""Ids from 48 up are not the tokenizer's. Some stand for images and sound."""
TEXT = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": PAD,
}
HEADS = TEXT | {"head_dim": 16}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 28, "patch_size": 14}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
LINEAR = {"rope_type": "linear", "factor": 8.0}


def numbered(*names):
    return dict(zip(names, range(54, PAD), strict=False))


QWEN3_5 = TEXT | {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
GEMMA4 = HEADS | {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": WINDOWS["layer_types"] * 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 30.0,
}
FAMILIES = {
    "qwen3": HEADS | {"tie_word_embeddings": True},
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": numbered("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    | {
        "text_config": QWEN3_5,
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        | {"out_hidden_size": 64, "num_position_embeddings": 16},
    },
    "gemma2": HEADS | WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    # Its sixth layer is global, with scaled positions. Its tower has as many blocks, which LoRA must not take.
    "gemma3": numbered("boi_token_index", "eoi_token_index", "image_token_index")
    | {
        "text_config": HEADS
        | {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16, "rope_scaling": LINEAR},
        "vision_config": TOWER | PATCHES | {"num_hidden_layers": 6},
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": GEMMA4,
    "gemma4": numbered(*(f"{x}_token_id" for x in ("boi", "eoi", "image", "video", "boa", "audio")), "eoa_token_index")
    | {
        "text_config": GEMMA4,
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    },
    "gpt_oss": HEADS
    | WINDOWS
    | {"num_local_experts": 4, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": False}},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "olmo3": TEXT | WINDOWS | {"rope_theta": 500000.0, "rope_scaling": YARN},
    "smollm3": TEXT | {"no_rope_layers": [1, 0]},
    "phi3": TEXT | {"original_max_position_embeddings": 512},
    "granitemoehybrid": TEXT
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64}
    | {"mamba_n_heads": 4, "mamba_d_state": 32, "mamba_chunk_size": 16, "position_embedding_type": "nope"}
    | {"logits_scaling": 2.0, "attention_multiplier": 0.25, "tie_word_embeddings": True},
    "deepseek_v3": TEXT
    | EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "mistral3": numbered("image_token_index")
    | {
        "text_config": HEADS | {"model_type": "mistral", "sliding_window": None},
        "vision_config": TOWER | PATCHES | {"model_type": "pixtral", "head_dim": 16},
        "tie_word_embeddings": False,
    },
}
WITH_TOWER = [name for name, options in FAMILIES.items() if "vision_config" in options]
WITH_EXPERTS = ["qwen3_moe", "gpt_oss", "granitemoehybrid", "deepseek_v3"]
HYBRIDS = ["qwen3_5_text", "qwen3_5", "lfm2", "granitemoehybrid"]
AS_PUBLISHED = {
    "qwen3_moe": {"num_experts": 4, "num_local_experts": None},
    "gemma3": {"rope_scaling": LINEAR, "rope_parameters": None},
    "gemma4": {"global_head_dim": 32, "per_layer_config": None},
    "gemma4_text": {"global_head_dim": 32, "per_layer_config": None},
    "lfm2": {"block_dim": 64},
    "olmo3": {"rope_theta": 500000.0, "rope_scaling": YARN, "rope_parameters": None},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "time_step_limit": None},
}
"""Where the publishers' configs differ from what transformers now saves. None stands for a missing key."""


def auto_class(family):
    import transformers

    return transformers.AutoModelForImageTextToText if family in WITH_TOWER else transformers.AutoModelForCausalLM


def save_family(folder, family, published=True, **changes):
    """Without `published`, it is as transformers saves it. With it, gpt-oss's experts are in MXFP4."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    options = json.loads(json.dumps(FAMILIES[family] | changes))  # transformers changes nested settings in place.
    model = auto_class(family).from_config(AutoConfig.for_model(family, **options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "embed_tokens" in name or not weight.any():  # No norm or bias stays trivial.
                weight += 0.1 * torch.randn_like(weight)
            if name.endswith("A_log"):  # As initialised, a recurrent state forgets within a token or two.
                weight -= 4
    model.generation_config.eos_token_id = [tiny.EOS, tiny.EOT]
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    if family in WITH_TOWER:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    if published:
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        for key, value in AS_PUBLISHED.get(family, {}).items():
            text.pop(key, None) if value is None else text.update({key: value})
        if family == "gpt_oss":
            config["quantization_config"] = _with_mxfp4_experts(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _with_mxfp4_experts(file):
    """Each 32 weights are 16 random bytes, with a scale of 2**-5."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(file)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full(groups, 127 - 5, dtype=torch.uint8)
    save_file(tensors, file, {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept}
