"""Loads a model's tokenizer and end tokens from its files, for `tokenizer.py`, and writes those of an export.

An adapter's folder may have such files too, as after TRL's SFT with a new chat template. They take precedence.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from rlplug.backends.hf.model_files import read_config
from rlplug.interfaces.errors import RlplugError, first_line

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
"""Where an older vision-language model may keep its only chat template."""
GENERATION = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
"""The files that some version of transformers reads. A tokenizer's class may name others."""


def has_tokenizer(adapter: Path) -> bool:
    """Whether an adapter's folder holds a tokenizer or a chat template."""
    return any((adapter / name).is_file() for name in (*VOCABULARIES, SETTINGS, TEMPLATE))


def load_tokenizer(folder: Path, trust_remote_code: bool, adapter: Path | None) -> Any:
    """transformers' tokenizer. Whatever the adapter's folder lacks comes from the model's."""
    from transformers import AutoConfig, AutoTokenizer

    source = folder  # The folder that an error names.
    try:
        base = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        base.chat_template = base.chat_template or read_settings(folder / PROCESSOR_TEMPLATE).get("chat_template")
        if adapter is None:
            return base
        source = adapter
        if (adapter / SETTINGS).is_file() and any((adapter / name).is_file() for name in VOCABULARIES):
            # transformers chooses the tokenizer's class by the model's type, which an adapter's folder does not give.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(adapter, config=config, trust_remote_code=trust_remote_code)
            tokenizer.chat_template = tokenizer.chat_template or base.chat_template
            _check_fits(tokenizer, base, folder, adapter)
            return tokenizer
        return _with_settings(base, adapter)
    except (OSError, ValueError) as error:
        raise RlplugError(f"Cannot load the tokenizer in {source} ({first_line(error)}).") from error


def end_ids(tokenizer: Any, folder: Path, adapter: Path | None) -> frozenset[int]:
    """Every end token that any of the files declares."""
    files = [text_config(folder), read_settings(folder / GENERATION)]
    if adapter:
        files.append(read_settings(adapter / GENERATION))
    ids = [tokenizer.eos_token_id]
    for settings in files:
        declared = settings.get("eos_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    return frozenset(token for token in ids if token is not None)


def text_config(folder: Path) -> dict[str, Any]:
    """The model's config, with the settings that a multimodal model nests under `text_config` at the top."""
    config = read_settings(folder / "config.json")
    return config | (config.get("text_config") or {})


def copy_tokenizer(tokenizer: Any, base: Path, folder: Path) -> None:
    """Copies the files that `tokenizer` came from. Saved anew, they might load only in this version of transformers."""
    patterns = [*TOKENIZER_FILES, *tokenizer.vocab_files_names.values()]
    files = {file for pattern in patterns for file in base.glob(pattern) if file.is_file()}
    for file in files:
        copy = folder / file.relative_to(base)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Saves a tokenizer that an adapter has changed, with its settings under names that transformers 4 knows too."""
    tokenizer.save_pretrained(folder)
    settings = read_settings(folder / SETTINGS)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def write_generation_config(base: Path, folder: Path, ids: frozenset[int]) -> None:
    """Writes the base model's generation config with `ids` as its end tokens. transformers, vLLM and mlx-lm obey it."""
    if (base / GENERATION).is_file():
        settings = read_settings(base / GENERATION)
    else:
        from transformers import GenerationConfig

        settings = GenerationConfig.from_model_config(text_config(base)).to_diff_dict()
    settings.pop("_from_model_config", None)  # With it, transformers 4 may go back to config.json's end tokens.
    settings["eos_token_id"] = sorted(ids) or None
    (folder / GENERATION).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def read_settings(file: Path) -> dict[str, Any]:
    """A JSON file's contents. A missing file counts as empty."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except ValueError as error:
        raise RlplugError(f"{file} is not valid JSON ({error}). Save or download it again.") from error


def _with_settings(tokenizer: Any, adapter: Path) -> Any:
    """Gives the model's tokenizer the chat template, BOS and EOS of an adapter that has no vocabulary of its own."""
    settings = read_settings(adapter / SETTINGS)
    from_file = (adapter / TEMPLATE).read_text(encoding="utf-8") if (adapter / TEMPLATE).is_file() else None
    template = from_file or settings.get("chat_template") or tokenizer.chat_template
    if isinstance(template, list):  # That is how the settings store several named templates.
        template = {entry["name"]: entry["template"] for entry in template}
    tokenizer.chat_template = template
    for name in ("bos_token", "eos_token"):
        token = settings.get(name)
        if isinstance(token, dict):
            token = token["content"]
        if not token:
            continue
        if token not in tokenizer.get_vocab():
            raise RlplugError(
                f"model.adapter: its {name} {token!r} is not in the model's vocabulary. Save its tokenizer with it."
            )
        setattr(tokenizer, name, token)
    return tokenizer


def _check_fits(adapter_tokenizer: Any, base: Any, folder: Path, adapter: Path) -> None:
    """Refuses an adapter's tokenizer with tokens that the model has no embedding for."""
    config = read_config(folder)
    config = config.get("text_config") or config
    size = max(config.get("vocab_size") or 0, len(base))
    # A pad token that was added for training is harmless, since no prompt holds it.
    ids = adapter_tokenizer.get_vocab()
    unknown = [token for token, token_id in ids.items() if token_id >= size and token != adapter_tokenizer.pad_token]
    if unknown:
        raise RlplugError(
            f"model.adapter: the tokenizer in {adapter} has tokens that the model lacks, such as {min(unknown)!r}. "
            "Merge the adapter with PEFT and give the result as model.name, or remove the tokenizer's files there."
        )
