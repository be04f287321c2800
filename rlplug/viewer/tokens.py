"""From recorded ids to text. Only a `tokenizer.json` on this machine is read: nothing is downloaded or executed."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rlplug.comparison.runs import Run
from rlplug.config.stored import origin_of
from rlplug.interfaces.errors import RlplugError, first_line

FILE = "tokenizer.json"


def tokenizer_of(run: Run, given: str | None) -> Any:
    """That of `given`, or else of the run's model. None if this machine lacks it."""
    if not (name := given or run.config.get("model.name")):
        return None
    origin = Path() if given else origin_of(run.path, run.sections)
    commit = None if given else run.info["sources"].get("model.name", {}).get("commit")
    file = tokenizer_file(name, origin, commit)
    return file and _load(file)


def tokenizer_file(name: str, origin: Path, commit: str | None = None) -> Path | None:
    if (file := origin / Path(name).expanduser() / FILE).is_file():
        return file
    try:
        cached = try_to_load_from_cache(name, FILE, revision=commit)
    except ValueError:  # It is no name on the hub.
        return None
    return Path(cached) if isinstance(cached, str) else None


@lru_cache(4)
def _load(file: Path) -> Any:
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises no narrower one.
        raise RlplugError(f"Cannot read {file} ({first_line(error)}). Name another model with --tokenizer.") from error


def pieces(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """Each token's text. A character that spans several tokens goes with the last."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token) or "" for token in ids]
