"""Tiny models and a toy task, built on the spot."""

import json
import random
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>", "<eot>"]
VOCABULARY = SPECIAL + list(string.digits + string.ascii_lowercase + " +-=?:.\n")
BOS, EOS, EOT = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}{{ opening | default('a:') }}{% endif %}"
)
WINDOWED = {"sliding_window": 4}
MIXED = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "llama_untied": ("llama", {"attention_bias": True, "attention_dropout": 0.1}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen2_windowed": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "qwen3_windowed": ("qwen3", MIXED | {"head_dim": 8, "use_sliding_window": True}),
    "gemma": ("gemma", {"head_dim": 8}),
    "gemma2": ("gemma2", MIXED | {"head_dim": 8, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.5}),
    # mlx-lm rounds the square root of Gemma 3's width to bfloat16, so this width is a square.
    "gemma3": ("gemma3_text", MIXED | {"head_dim": 8, "hidden_size": 64}),
    "gemma3_capped": ("gemma3_text", MIXED | {"head_dim": 8, "final_logit_softcapping": 1.5}),
    "gpt2": ("gpt2", {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}),
    "mistral": ("mistral", WINDOWED),
    "mistral_full": ("mistral", {"sliding_window": None}),
    "phi3": ("phi3", WINDOWED),
    "phi3_full": ("phi3", {}),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    "phi": ("phi", {}),  # Its head has a bias.
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.1}),
    "mamba": ("mamba", {"state_size": 4}),
}


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each character. It adds a BOS, and so does its template. Its pad token is its EOS."""
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    inner.decoder = decoders.Fuse()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    inner.add_special_tokens(SPECIAL)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **tokens).save_pretrained(folder)


def save_model(folder, architecture="llama", spread=0.1, seed=0, **changes):
    """All weights are moved off their initial values, so that no bias or norm is trivial."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, options = ARCHITECTURES[architecture]
    sizes = {"vocab_size": len(VOCABULARY), "hidden_size": 32, "num_hidden_layers": 2}
    if model_type != "mamba":
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 256}
    if model_type not in ("mamba", "gpt2", "opt"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | options | changes))
    with torch.no_grad():
        for weight in model.parameters():
            weight += spread * torch.randn_like(weight)
    model.generation_config.eos_token_id = [EOS, EOT]
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_toy_task(file, rows=120):
    """The answer is the prompt's last letter, so no one reply suits all prompts."""
    rng = random.Random(0)
    prompts = [f"{number}{rng.choice('ab')}" for number in rng.sample(range(10_000), rows)]
    file.write_text("".join(json.dumps({"prompt": prompt, "answer": prompt[-1]}) + "\n" for prompt in prompts))
    return file


def encode(text):
    return [VOCABULARY.index(char) for char in text]
