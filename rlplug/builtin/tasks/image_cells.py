"""Replaces the pictures in rows by `Image`s as the rows are read, for `task=file`. So no row keeps a picture's bytes.

A picture that is embedded as bytes or as a PIL image is replaced in any column. Text is taken for a path, a URL or
base64 only where an image is expected: in an image column, and in a message's image part.
"""

import filecmp
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rlplug import Image, RlplugError
from rlplug.builtin.tasks.cells import lookup, parse_literal
from rlplug.builtin.tasks.table import folded, is_blank
from rlplug.toolkit import (
    HttpError,
    Row,
    Unavailable,
    equal_parts,
    image_source,
    in_threads,
    is_conversation,
    is_image_part,
    read_image,
    request_bytes,
    with_retries,
)

PLACEHOLDER = "<image>"
ROWS_AT_A_TIME = 64
THREADS = 8
"""Reading, hashing, decoding and fetching all release the GIL."""
FETCH_SECONDS = 60
MAX_FETCHED_BYTES = 100_000_000
_NUMBERED_COLUMN = re.compile(r"image(\d{1,2})")
_PART_LISTS = ("content", "parts", "value", "output")


@lru_cache(maxsize=64)
def image_columns(names: tuple[str, ...], key: str | None, skipped: frozenset[str]) -> tuple[str, ...]:
    """The user's `key`, or those of the names that are `images`, `image`, and `image_1` and so on, in that order."""
    if key:
        return (key,)
    by_folded = {folded(name): name for name in names if folded(name) not in skipped}
    usual = [by_folded[name] for name in ("images", "image") if name in by_folded]
    numbered = [name for name in by_folded if _NUMBERED_COLUMN.fullmatch(name)]
    numbered.sort(key=lambda name: int(name.removeprefix("image")))
    return (*usual, *(by_folded[name] for name in numbered))


def columns_of_row(row: Row, keys: Collection[str]) -> list[str]:
    """Of the `image_columns`, those that hold this row's images. As in TRL, `images` displaces `image`."""
    numbered = [key for key in keys if _NUMBERED_COLUMN.fullmatch(folded(key))]
    for key in keys:
        if key not in numbered and not holds_nothing(lookup(row.columns, key)):
            return [key]
    return numbered


def holds_nothing(cell: Any) -> bool:
    return is_blank(cell) or isinstance(cell, int | float)  # A number is an image's id.


@dataclass(frozen=True)
class ImageCells:
    section: str
    """The source's key in the config, for messages: "task"."""
    key: str | None
    folder: Path | None
    fetch_urls: bool
    ignored: list[str]
    skipped: frozenset[str]
    """The folded names of the columns that have another use, and so are no image columns."""
    _found: dict[tuple[Path | None, str], Image] = field(default_factory=dict)
    """By path or URL, since many questions may be about one picture."""

    def convert(self, rows: Iterable[Row]) -> Iterator[Row]:
        remaining = iter(rows)
        while True:
            batch = list(islice(remaining, ROWS_AT_A_TIME))
            if not batch:
                return
            indices = [index for index, row in enumerate(batch) if self._may_have_images(row)]
            if indices:
                in_threads(partial(self._convert_at, batch), equal_parts(indices, THREADS))
            yield from batch

    def _convert_at(self, rows: list[Row], indices: Sequence[int]) -> None:
        for index in indices:
            rows[index] = self._converted(rows[index])

    def _keys(self, row: Row) -> tuple[str, ...]:
        return image_columns(tuple(row.columns), self.key, self.skipped)

    def _may_have_images(self, row: Row) -> bool:
        """A quick test, which rows of text fail."""
        return self._has_images(row, self._keys(row)) or any(map(_may_hold_image, row.columns.values()))

    def _has_images(self, row: Row, keys: Collection[str]) -> bool:
        return any(not holds_nothing(lookup(row.columns, key)) for key in keys)

    def _converted(self, row: Row) -> Row:
        keys = columns_of_row(row, self._keys(row))
        has_images = self._has_images(row, keys)
        columns = {}
        for name, cell in row.columns.items():
            try:
                if folded(name) not in map(folded, self.ignored):
                    cell = self._with_parts_read(_parsed_if_messages(cell), row, has_images)
                columns[name] = _with_embedded_read(self._with_keys_read(cell, name, keys, row))
            except RlplugError as error:
                raise RlplugError(f"{row.place}, in '{name}': {error}{self._how_to_ignore(name, keys)}") from error
        return replace(row, columns=columns)

    def _how_to_ignore(self, name: str, keys: list[str]) -> str:
        if self.key or name not in keys:
            return ""
        names = ",".join([*self.ignored, name])
        return f" If the column is not meant for the model, set '{self.section}.ignore_columns=[{names}]'."

    def _with_keys_read(self, cell: Any, name: str, keys: list[str], row: Row) -> Any:
        """Reads the cell if it is an image column. A key with dots names a field of an object."""
        if folded(name) in map(folded, keys):
            return self._images_of(cell, row)
        if isinstance(cell, dict) and any(folded(key).startswith(f"{folded(name)}.") for key in keys):
            return {inner: self._with_keys_read(item, f"{name}.{inner}", keys, row) for inner, item in cell.items()}
        return cell

    def _images_of(self, cell: Any, row: Row) -> Any:
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):  # A table writes a list as text.
            parsed = parse_literal(cell)
            cell = cell if parsed is None else parsed
        if holds_nothing(cell):
            return cell
        if isinstance(cell, dict) and isinstance(cell.get("bytes"), list):  # `datasets.Sequence`, an object of lists.
            cell = [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
        if isinstance(cell, list):
            return [self._image(item, row) for item in cell]
        return self._image(cell, row)

    def _with_parts_read(self, value: Any, row: Row, has_images: bool) -> Any:
        """Finds the messages in a value, and reads their image parts."""
        if isinstance(value, list):
            return [self._with_parts_read(item, row, has_images) for item in value]
        if not isinstance(value, dict):
            return value
        if is_conversation([value]) or value.get("type") == "function_call_output":
            return self._with_own_parts_read(value, row, has_images)
        return {name: self._with_parts_read(item, row, has_images) for name, item in value.items()}

    def _with_own_parts_read(self, holder: dict[str, Any], row: Row, has_images: bool) -> dict[str, Any]:
        """`holder` is a message, or a part that is a tool's result."""
        is_users = holder.get("role") in ("user", "human") or holder.get("from") in ("user", "human")

        def read(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            if is_image_part(part) and (is_users or part.get("type")):  # A tool's JSON may have any field.
                return self._image_part(part, row, has_images)
            return self._with_own_parts_read(part, row, has_images) if part.get("type") == "tool_result" else part

        return holder | {name: list(map(read, holder[name])) for name in _PART_LISTS if _is_list(holder.get(name))}

    def _image_part(self, part: dict[str, Any], row: Row, has_images: bool) -> dict[str, Any]:
        if image_source(part) is not None:
            return {"type": "image", "image": self._image(part, row)}
        if not has_images:
            raise RlplugError(
                f"A part of type {part.get('type')!r} is empty, and the row has no image for it. "
                f"Give it one in the column 'images', or name its column in {self.section}.image_key."
            )
        index = part.get("index")
        return {"type": "text", "text": f"<image {index + 1}>" if isinstance(index, int) else PLACEHOLDER}

    def _image(self, value: Any, row: Row) -> Image:
        return read_image(value, follow=partial(self._follow, row.folder))

    def _follow(self, beside: Path | None, reference: str) -> Image:
        if (beside, reference) not in self._found:
            is_url = reference.lower().startswith(("http://", "https://"))
            self._found[beside, reference] = self._fetch(reference) if is_url else self._read(beside, reference)
        return self._found[beside, reference]

    def _fetch(self, url: str) -> Image:
        if not self.fetch_urls:
            raise RlplugError(f"The image is a URL. To download such images, set {self.section}.fetch_urls=true.")
        try:
            data, _ = with_retries(lambda _: request_bytes(url, FETCH_SECONDS, MAX_FETCHED_BYTES), retries=2, wait=1)
        except (HttpError, Unavailable) as error:
            raise RlplugError(f"Cannot download the image: {error}.") from error
        return Image.of(data)

    def _read(self, beside: Path | None, reference: str) -> Image:
        if reference.startswith("file://"):
            reference = unquote(urlsplit(reference).path)
        elif "://" in reference:
            raise RlplugError(f"Only local files and HTTP can be read, and not {reference.partition(':')[0]!r:.40}.")
        path = self._locate(beside, reference)
        try:
            return Image.in_file(path)
        except RlplugError as error:
            raise RlplugError(f"{path}: {error}") from error

    def _locate(self, beside: Path | None, reference: str) -> Path:
        """A relative path starts beside the rows' file, or as in other trainers, in the working folder."""
        roots = [self.folder.expanduser()] if self.folder else [root for root in (beside, Path()) if root]
        for spelling in _spellings(os.path.expanduser(reference)):
            paths = dict.fromkeys(os.path.join(root, spelling) for root in roots)
            found = [Path(path).absolute() for path in paths if os.path.isfile(path)]
            if found:
                break
        option = f"{self.section}.image_folder"
        if not found:
            expected = (roots[0] / reference).absolute()
            raise RlplugError(f"There is no file {expected!s:.300}. If its path starts elsewhere, set {option}.")
        if len(found) > 1 and not filecmp.cmp(found[0], found[1], shallow=False):
            raise RlplugError(f"The image may be {found[0]} or {found[1]}. Set {option} to the folder that is meant.")
        return found[0]


def _spellings(path: str) -> Iterator[str]:
    """The path as it is, and as it would be here if it was written on Windows or on a Mac."""
    yield path
    for form in ("NFC", "NFD"):
        yield unicodedata.normalize(form, path.replace("\\", "/"))


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _may_hold_image(value: Any) -> bool:
    """Whether a value has bytes, an image, an image part, or text that may spell one."""
    if isinstance(value, dict):
        return is_image_part(value) or any(map(_may_hold_image, value.values()))
    if isinstance(value, list):
        return any(map(_may_hold_image, value))
    if isinstance(value, str):
        return value.startswith("[") and "image" in value
    return isinstance(value, bytes) or is_image_part(value)


def _parsed_if_messages(cell: Any) -> Any:
    """Messages that are written as text, if they have image parts. Any other cell stays as it is."""
    parsed: Any = parse_literal(cell) if isinstance(cell, str) and _may_hold_image(cell) else None
    if not is_conversation(parsed):
        return cell
    parts = [part for message in parsed if _is_list(message.get("content")) for part in message["content"]]
    return parsed if any(map(is_image_part, parts)) else cell


def _with_embedded_read(value: Any) -> Any:
    """What turns out to be no image stays as it is. `row_checks.py` refuses it if it seems meant for the model."""
    if isinstance(value, list):
        return [_with_embedded_read(item) for item in value]
    is_encoded = isinstance(value, dict) and value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes)
    if isinstance(value, dict) and not is_encoded:
        return {name: _with_embedded_read(item) for name, item in value.items()}
    if is_encoded or isinstance(value, bytes) or is_image_part(value):
        with suppress(RlplugError):
            return read_image(value)
    return value
