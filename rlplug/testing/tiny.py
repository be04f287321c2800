"""A random Llama of one small block that reads bytes, written without any framework."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, END = 32, "<end>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_model(folder: Path, classifier: bool = False) -> Path:
    folder.mkdir()
    vocabulary = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 0,
        "num_labels": 1,
    }
    for name, content in {"tokenizer_config.json": text, "config.json": config}.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")

    rng, block = np.random.default_rng(0), "model.layers.0"
    linear = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    weights = {f"{block}.{name}_proj": rng.normal(0, 0.1, (WIDTH, WIDTH)) for name in linear}
    weights |= {
        name: np.ones(WIDTH) for name in (f"{block}.input_layernorm", f"{block}.post_attention_layernorm", "model.norm")
    }
    embedding, head = rng.normal(0, 1, (len(vocabulary), WIDTH)), rng.normal(0, 0.1, (len(vocabulary), WIDTH))
    embedding[:, 0], head[0, 0] = 3, 1.4  # So that replies often end, at various lengths.
    weights |= {"model.embed_tokens": embedding} | ({"score": head[1:2]} if classifier else {"lm_head": head})
    tensors = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
