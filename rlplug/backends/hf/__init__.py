"""Hugging Face's files: the hub, model configs, tokenizers and PEFT adapters."""
