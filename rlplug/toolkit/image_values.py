"""Reads the values that stand for an image in messages and in rows, whichever library or API wrote them."""

import base64
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import TAG, Image, is_pil_image

_PART_TYPES = ("image", "image_url", "input_image")
_PART_FIELDS = ("image", "image_url", "inlineData", "inline_data")
"""A part without a type is an image if it has one of these."""
_SOURCE_FIELDS = (
    *("bytes", "data", "base64", *_PART_FIELDS, "source"),
    *("url", "src", "path", "image_path", "file_id", "content", "value"),
)
"""Where an object has its image. The content comes before the path, which beside it is only the file's former name."""
_RESIZING_FIELDS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_DATA_URI = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_BASE64_FILE = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/\s]{16,}[=\s]*")
"""JPEG, PNG, GIF and WebP, by their first bytes."""


def read_image(value: Any, follow: Callable[[str], Image] | None = None) -> Image:
    """The image in a PIL image, a file's bytes, a data URI, base64 text, or a dictionary or content part that has one.

    A path or a URL is passed to `follow`. Without it they are refused, since a model may have written them.
    """
    source = image_source(value)
    if isinstance(source, Image | bytes) or is_pil_image(source):
        return Image.of(source)
    if source is None:
        raise RlplugError("The image is empty.")
    if not isinstance(source, str | PurePath):
        raise RlplugError(f"{source!r:.60} is not an image. Give a PIL image, a file's bytes or a data URI.")
    text = str(source).strip()
    tag = TAG.fullmatch(text)
    if tag:
        return Image.with_hash(tag[1])
    prefix = _DATA_URI.match(text)
    if prefix:
        return Image.of(_from_base64(text[prefix.end() :]))
    if _BASE64_FILE.fullmatch(text):
        return Image.of(_from_base64(text))
    if follow is None:
        raise RlplugError("A path or a URL is read only in a data set's row. Give the image itself, or a data URI.")
    return follow(text)


def image_source(value: Any) -> Any:
    """What a dictionary or a content part holds as its image, or None. Any other value is returned as it is."""
    if not isinstance(value, Mapping):
        return value
    for name in _RESIZING_FIELDS:
        if value.get(name) is not None:
            raise RlplugError(f"One image cannot have its own {name}. Resize it, or set model.processor_kwargs.")
    for name in _SOURCE_FIELDS:
        inner = value.get(name)
        if name in ("data", "base64") and isinstance(inner, str) and inner and not _DATA_URI.match(inner):
            return _from_base64(inner)
        source = image_source(inner)
        if source is not None and not (isinstance(source, str | bytes) and not source):
            return source
    return None


def is_image(value: Any) -> bool:
    """Whether a value is an image object. Bytes and text are images only where one is expected."""
    return isinstance(value, Image) or is_pil_image(value)


def is_image_part(part: Any) -> bool:
    """Whether a part of a message's content is an image, or the place of one."""
    if not isinstance(part, Mapping):
        return is_image(part)
    if part.get("type") is not None:
        return part["type"] in _PART_TYPES
    return not part.get("text") and any(part.get(name) is not None for name in _PART_FIELDS)


def _from_base64(text: str) -> bytes:
    try:
        # Encoders differ in their alphabets, and some leave out the padding.
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError as error:
        raise RlplugError("The image is not valid base64.") from error
