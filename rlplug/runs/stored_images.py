"""A run's folder `images`. It holds once, as `HASH.EXTENSION`, each image whose tag is in the run's other files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import TAG, find_image, hash_of_token, image_file, token_of_hash
from rlplug.interfaces.types import Task

IMAGES = "images"


def stored_image(run_dir: Path, digest: str) -> Path | None:
    """The file of the image with that hash, if this run stores it."""
    return image_file(run_dir / IMAGES, digest) if TAG.fullmatch(f"<image:{digest}>") else None


def storing_images(run_dir: Path, texts: Iterable[str]) -> Iterator[str]:
    """Yields the texts that are being written to a run, each once its images are stored."""
    seen = set()
    for text in texts:
        for digest in TAG.findall(text):
            if digest not in seen:
                seen.add(digest)
                _store(run_dir, digest)
        yield text


def _store(run_dir: Path, digest: str) -> None:
    image = None if stored_image(run_dir, digest) else find_image(digest)  # A model may make up a tag.
    if image is None:
        return
    file = run_dir / IMAGES / f"{digest}.{image.extension}"
    draft = file.with_name(".draft")
    try:
        file.parent.mkdir(exist_ok=True)
        with draft.open("wb") as out:
            out.write(image.read())
            out.flush()
            os.fsync(out.fileno())
        draft.replace(file)
    except OSError as error:
        raise RlplugError(f"Cannot write in {file.parent} ({error.strerror}). Free some space, and resume.") from error


def hashes_in_ids(ids: Sequence[int]) -> list[str]:
    """The hashes of a context's distinct images, in order."""
    if min(ids, default=0) >= 0:
        return []
    return [hash_of_token(token) for token in dict.fromkeys(ids) if token < 0]


def packed_ids(ids: Sequence[int]) -> Sequence[Any]:
    """A context as it is stored: with `[TAG, COUNT]` in place of each run of an image's tokens."""
    if min(ids, default=0) >= 0:
        return ids
    packed: list[Any] = []
    for token, run in groupby(ids):
        if token < 0:
            packed.append([f"<image:{hash_of_token(token)}>", len(list(run))])
        else:
            packed += run
    return packed


def unpacked_ids(packed: Sequence[Any]) -> list[int]:
    ids = []
    for item in packed:
        if isinstance(item, list):
            tag, count = item
            ids += [token_of_hash(TAG.sub(r"\1", tag))] * count
        else:
            ids.append(item)
    return ids


def stored_task(fields: dict[str, Any]) -> Task:
    """The task with these fields from JSON, whose columns hold a tag for each `Image`."""
    return Task(**fields | {"data": _with_images(fields.get("data", {}))})


def _with_images(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_images(item) for item in value]
    if isinstance(value, dict):
        return {name: _with_images(item) for name, item in value.items()}
    tag = TAG.fullmatch(value) if isinstance(value, str) else None
    return (find_image(tag[1]) or value) if tag else value
