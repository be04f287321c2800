"""A small random Llama that reads bytes, written without any framework."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlplug.interfaces.types import Floats

END = "<end>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Shape:
    width: int = 32
    layers: int = 1
    heads: int = 2
    kv_heads: int = 2
    in_16_bits: bool = False
    """Whether the weights are numbers that 16 bits hold, as a published model's are."""


def save_model(folder: Path, classifier: bool = False, shape: Shape = Shape()) -> Path:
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
        "hidden_size": shape.width,
        "intermediate_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 0,
        "num_labels": 1,
    }
    for name, content in {"tokenizer_config.json": text, "config.json": config}.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")

    tensors = {f"{x}.weight": w.astype(np.float32) for x, w in _weights(shape, len(vocabulary), classifier).items()}
    if shape.in_16_bits:
        tensors = {name: (x.view(np.int32) & ~0xFFFF).view(np.float32) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _weights(shape: Shape, tokens: int, classifier: bool) -> dict[str, Floats]:
    rng, width, weights = np.random.default_rng(0), shape.width, {"model.norm": np.ones(shape.width)}
    keys, deviation = width * shape.kv_heads // shape.heads, 0.1 * (32 / width) ** 0.5
    linear = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    for block in (f"model.layers.{number}" for number in range(shape.layers)):
        for name in linear:
            outputs = keys if name in ("self_attn.k", "self_attn.v") else width
            weights[f"{block}.{name}_proj"] = rng.normal(0, deviation, (outputs, width))
        weights |= {f"{block}.{name}_layernorm": np.ones(width) for name in ("input", "post_attention")}
    embedding, head = rng.normal(0, 1, (tokens, width)), rng.normal(0, deviation, (tokens, width))
    embedding[:, 0], head[0, 0] = 3, 1.4  # So that completions often end, at various lengths.
    return {**weights, "model.embed_tokens": embedding, **({"score": head[1:2]} if classifier else {"lm_head": head})}
