"""A model's tokenizer on disk, and what an adapter that was saved with its own changes of it."""

import json
from pathlib import Path
from typing import Any

from rlplug.backends.hf.model_files import read_config
from rlplug.interfaces.errors import RlplugError, first_line

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SETTINGS, TEMPLATE, GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"


def has_tokenizer(adapter: Path) -> bool:
    """Whether the folder holds any of a tokenizer, a chat template and end tokens."""
    return any((adapter / name).is_file() for name in (*VOCABULARIES, SETTINGS, TEMPLATE, GENERATION))


def load_tokenizer(folder: Path, trust_remote_code: bool, adapter: Path | None) -> Any:
    """What the adapter's folder lacks comes from the model's."""
    from transformers import AutoConfig, AutoTokenizer

    source = folder
    try:
        base = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if adapter is None:
            return base
        source = adapter
        if (adapter / SETTINGS).is_file() and any((adapter / name).is_file() for name in VOCABULARIES):
            # transformers chooses the tokenizer's class by the model's type, which an adapter's folder does not give.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            own = AutoTokenizer.from_pretrained(adapter, config=config, trust_remote_code=trust_remote_code)
            own.chat_template = own.chat_template or base.chat_template
            _check_fits(own, base, folder, adapter)
            return own
        return _with_settings(base, adapter)
    except (OSError, ValueError) as error:
        raise RlplugError(f"Cannot load the tokenizer in {source} ({first_line(error)}).") from error


def end_ids(tokenizer: Any, folder: Path, adapter: Path | None) -> frozenset[int]:
    """Every end token that any of the files declares."""
    config = read_settings(folder / "config.json")
    files = [
        config | (config.get("text_config") or {}),
        *(read_settings(x / GENERATION) for x in (folder, adapter) if x),
    ]
    declared = [tokenizer.eos_token_id, *(settings.get("eos_token_id") for settings in files)]
    listed = (ids if isinstance(ids, list) else [ids] for ids in declared)
    return frozenset(token for ids in listed for token in ids if token is not None)


def write_end_ids(folder: Path, ids: frozenset[int]) -> None:
    """transformers, vLLM and mlx-lm all stop at those of the generation config."""
    settings = read_settings(folder / GENERATION) | {"eos_token_id": sorted(ids)}
    (folder / GENERATION).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except ValueError as error:
        raise RlplugError(f"{file} is not valid JSON ({error}). Save or download it again.") from error


def _with_settings(tokenizer: Any, adapter: Path) -> Any:
    settings = read_settings(adapter / SETTINGS)
    template = (adapter / TEMPLATE).read_text(encoding="utf-8") if (adapter / TEMPLATE).is_file() else None
    named = template or settings.get("chat_template") or tokenizer.chat_template
    tokenizer.chat_template = {each["name"]: each["template"] for each in named} if isinstance(named, list) else named
    for name in ("bos_token", "eos_token"):
        token = settings[name]["content"] if isinstance(settings.get(name), dict) else settings.get(name)
        if token and token not in tokenizer.get_vocab():
            raise RlplugError(
                f"model.adapter: its {name} {token!r} is not in the model's vocabulary. Save its tokenizer with it."
            )
        if token:
            setattr(tokenizer, name, token)
    return tokenizer


def _check_fits(own: Any, base: Any, folder: Path, adapter: Path) -> None:
    """A pad token that was added for training is harmless, since no prompt holds it."""
    config = read_config(folder)
    size = max((config.get("text_config") or config).get("vocab_size") or 0, len(base))
    if beyond := [token for token, index in own.get_vocab().items() if index >= size and token != own.pad_token]:
        raise RlplugError(
            f"model.adapter: the tokenizer in {adapter} has tokens that the model lacks, such as {min(beyond)!r}. "
            "Merge the adapter with PEFT and give the result as model.name, or set model.adapter_tokenizer=false."
        )
