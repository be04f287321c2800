"""Decodes recorded token ids, with a tokenizer that has been checked against the run's stored text.

Only a `tokenizer.json` on this machine is read. Nothing is downloaded or executed.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from rlplug.config.stored import origin_of
from rlplug.interfaces.errors import first_line
from rlplug.interfaces.images import hash_of_token

FILE = "tokenizer.json"
CHECKED_TURNS = 8
_INCOMPLETE = "\ufffd"
"""What a decoder writes for bytes that are not a whole character."""
_MOST_TOKENS_IN_A_CHARACTER = 8


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token: each.content for token, each in added.items() if each.special}
        self._special_ids = frozenset(self._special)

    def exact(self, ids: Sequence[int]) -> str:
        """The text with its special tokens. An image stands as its tag, and the number of its tokens."""
        parts = []
        previous_image = None
        for image, members in groupby(ids, key=lambda token: min(token, 0)):
            tokens = list(members)
            if not image:
                parts.append(self._decode(tokens))
                continue
            if image != previous_image:  # A family's own tokens may lie between the rows of one image.
                parts.append(f"<image:{hash_of_token(image)}>")
            parts.append(f"[{len(tokens)} image tokens]")
            previous_image = image
        return "".join(parts)

    def fits(self, text: str, ids: Sequence[int]) -> bool:
        """Whether the ids spell a turn's stored text, which may have been cut at a stop string."""
        return text.strip() in self._tokenizer.decode(ids, skip_special_tokens=True)

    def may_hold_special_token(self, text: str) -> bool:
        """Whether a text has a character that begins or ends one, such as "<"."""
        return any(tag[0] in text or tag[-1] in text for tag in self._special.values())

    def with_special_tokens(self, text: str, ids: Sequence[int], stop: str) -> str:
        """A turn's stored text, which lacks special tokens, with those put back: all but the one that ended it."""
        written = ids[:-1] if stop == "end" and ids and ids[-1] in self._special else ids
        if self._special_ids.isdisjoint(written):
            return text
        whole = self._decode(written)
        tags = sorted((self._special[token] for token in self._special_ids.intersection(written)), key=len)
        without_tags = re.sub("|".join(map(re.escape, reversed(tags))), "", whole)
        # The first test saves decoding twice. If both fail, a generator has rewritten the text, and that stands.
        return whole if without_tags == text or (text and self.fits(text, ids)) else text

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character that spans several tokens goes with the last."""
        texts = []
        context = 0  # The piece before is decoded too, since a decoder may drop the space that starts a text.
        start = 0
        for end in range(1, len(ids) + 1):
            window = self._decode(ids[context:end])
            may_go_on = end < len(ids) and end - start < _MOST_TOKENS_IN_A_CHARACTER
            if window.endswith(_INCOMPLETE) and may_go_on and not self._is_whole(ids[start:end]):
                texts.append("")
                continue
            before = self._decode(ids[context:start])
            # With byte fallback, one stray byte turns the whole characters beside it into stray bytes too.
            is_kept = window.startswith(before) and _INCOMPLETE not in window
            texts.append(window[len(before) :] if is_kept else self._decode(ids[start:end]))
            context, start = start, end
        return texts

    def _is_whole(self, ids: Sequence[int]) -> bool:
        return not self._decode(ids).endswith(_INCOMPLETE)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


@dataclass(frozen=True)
class FoundDecoder:
    decoder: Decoder | None
    why_missing: str = ""


def find_decoder(
    run_dir: Path,
    info: Mapping[str, Any],
    config: Mapping[str, Any],
    rollouts: Iterable[Path],
    given: str | None = None,
) -> FoundDecoder:
    """The tokenizer of the run's model, or else of the model `given`, if it spells the first texts in `rollouts`."""
    candidates = {}
    model = config["model"].get("name")
    if model:
        commit = info["sources"].get("model.name", {}).get("commit")
        candidates["The model's tokenizer"] = tokenizer_file(model, origin_of(run_dir, config), commit)
    if given:
        candidates["The tokenizer of --tokenizer"] = tokenizer_file(given, Path())
    why_missing = "The model's tokenizer is not on this machine."
    turns = None
    for name, file in candidates.items():
        if file is None:
            continue
        try:
            decoder = _load(file, file.stat().st_mtime_ns)
        except Exception as error:  # The library raises no narrower one.
            why_missing = f"{name} cannot be read ({first_line(error)})."
            continue
        turns = turns or _first_texts(rollouts)
        if 2 * sum(decoder.fits(text, ids) for text, ids in turns) > len(turns) or not turns:
            return FoundDecoder(decoder)
        why_missing = f"{name} does not give this run's stored text, so it is not used."
    return FoundDecoder(None, why_missing)


def tokenizer_file(name: str, origin: Path, commit: str | None = None) -> Path | None:
    """Looks in the folder `name`, relative to `origin`, and then under that name in the hub's cache."""
    with suppress(OSError, RuntimeError):  # The run may be another user's, whose home is closed or not on this machine.
        file = origin / Path(name).expanduser() / FILE
        if file.is_file():
            return file
    try:
        cached = try_to_load_from_cache(name, FILE, revision=commit)
    except ValueError:  # The name is not a valid repository id.
        return None
    return Path(cached) if isinstance(cached, str) else None


@lru_cache(16)
def _load(file: Path, _modified: int) -> Decoder:
    return Decoder(Tokenizer.from_file(str(file)))


def _first_texts(rollouts: Iterable[Path]) -> list[tuple[str, list[int]]]:
    """The text and the ids of a few turns that have text. A damaged line is named by the page that shows its file."""
    turns = []
    for file in islice(rollouts, 4):
        with file.open("rb") as lines:
            for line in islice(lines, 8 * CHECKED_TURNS):
                try:
                    record = json.loads(line)
                    text = record["text"].strip()
                    text.encode()  # A lone surrogate is no tokenizer's.
                except (ValueError, LookupError, TypeError):
                    continue
                if text:
                    turns.append((text, record["ids"]))
                if len(turns) == CHECKED_TURNS:
                    return turns
    return turns
