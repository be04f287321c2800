"""Checkpoints with a real model's shape and no content. The weights file is one hole, and takes no disk."""

import json
import struct

import tiny

QWEN3 = {  # Layers, hidden size, MLP size, heads.
    "2 layers": (2, 1024, 3072, 16),
    "0.6B": (28, 1024, 3072, 16),
    "4B": (36, 2560, 9728, 32),
    "8B": (36, 4096, 12288, 32),
}


def save_hollow_model(folder, size):
    import torch
    import transformers

    layers, hidden, mlp, heads = QWEN3[size]
    config = transformers.Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        tie_word_embeddings=size != "8B",
        eos_token_id=tiny.EOS,
        dtype="bfloat16",
        architectures=["Qwen3ForCausalLM"],
    )
    config.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    with torch.device("meta"):
        return _save_hole(transformers.Qwen3ForCausalLM(config), folder)


def save_hollow_vision_model(folder):
    """Qwen3-VL-4B, with its processor's settings."""
    import torch
    import transformers
    import vision_families

    layers, hidden, mlp, heads = QWEN3["4B"]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    text |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 262144}
    text |= {"rope_parameters": rope, "eos_token_id": tiny.EOS, "tie_word_embeddings": True}
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": hidden}
    tower |= {"patch_size": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": [5, 11, 17]}
    family = vision_families.FAMILIES["qwen3_vl"]
    tokens = dict(zip(family["keys"], vision_families.save_tokenizer(folder, "qwen3_vl"), strict=True))
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower, tie_word_embeddings=True, dtype="bfloat16", **tokens
    )
    config.save_pretrained(folder)
    pixels = family["pixels"] | {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    with torch.device("meta"):
        return _save_hole(transformers.Qwen3VLForConditionalGeneration(config), folder)


def _save_hole(model, folder):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder
